"""What filters and boosts have worked out from a layer of a column, kept while that layer lives."""

from collections.abc import Callable, Hashable
from typing import TypeVar
from weakref import WeakKeyDictionary

from nearkin_server import memory, workers
from nearkin_server.lazy import Slot, slots
from nearkin_server.segment.columns import Layer

T = TypeVar("T")

_KEPT_FOR_EACH_LAYER = 16
# A pass over no more rows than this is quick enough for the event loop.
_FEW_ROWS = 4096

_slots = WeakKeyDictionary[Layer, Callable[[Hashable], Slot]]()


def derived(
    layer: Layer, key: Hashable, compute: Callable[[], T], grows_with_rows: bool = False
) -> T:
    """The result must not refer to the layer, which would then never be freed.

    One that `grows_with_rows` is kept only while the memory budget allows.
    """
    slot = (_slots.get(layer) or _slots.setdefault(layer, slots(_KEPT_FOR_EACH_LAYER)))(key)
    value: T | None = slot.value
    if value is None:
        is_large = layer.size > _FEW_ROWS
        if is_large:
            workers.leave_event_loop()
        value = compute()
        if not (is_large and grows_with_rows) or memory.may_keep():
            slot.value = value
    return value

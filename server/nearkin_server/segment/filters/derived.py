"""What filters and boosts have worked out from a layer of a column, kept while that layer lives."""

from collections.abc import Callable, Hashable
from typing import TypeVar
from weakref import WeakKeyDictionary

from nearkin_server import workers
from nearkin_server.lazy import Slot, slots
from nearkin_server.segment.columns import Layer

T = TypeVar("T")

_KEPT_FOR_EACH_LAYER = 16
# A pass over no more rows than this is quick enough for the event loop.
_FEW_ROWS = 4096

_slots = WeakKeyDictionary[Layer, Callable[[Hashable], Slot]]()


def derived(layer: Layer, key: Hashable, compute: Callable[[], T]) -> T:
    """The result must not refer to the layer, which would then never be freed."""
    slot = (_slots.get(layer) or _slots.setdefault(layer, slots(_KEPT_FOR_EACH_LAYER)))(key)
    if slot.value is None:
        if layer.size > _FEW_ROWS:
            workers.leave_event_loop()
        slot.value = compute()
    value: T = slot.value
    return value

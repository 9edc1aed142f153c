"""Reads that are prepared once for each shape of request, and then only run.

A service sends the same request all day, with other queries. A request is therefore split into its
inputs, which are the queries, ids, examples and excluded ids, and its shape, which is all the rest.
The shape's options are parsed once, and checked and planned once for each snapshot. Names are
resolved on every call, and a plan is kept by the snapshot that it was made from, so no plan can
outlive a write, a drop, a change of schema or the move of an alias.

The values in a filter or a boost often differ on every call. Shapes that differ only in those have
one form. They share its timing, so that a new tenant runs on the event loop at once, and a search
among them starts from the plan of the plain shape, which has no filter or boost.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from nearkin.core import limits
from nearkin.core.wire.expressions import VALUE_FIELDS, clear_fields
from nearkin_server.collection.collection import Collection
from nearkin_server.collection.engine import Engine
from nearkin_server.lazy import Slot
from nearkin_server.service.placement import Timing
from nearkin_server.shard.protocol import Reader

_SHAPES_KEPT = 512
# A form names its collection, so each collection needs a few. Long ones would take much memory.
_SHORT_FORMS_KEPT = 4 * limits.COLLECTIONS
_SHORT_FORM_BYTES = 1 << 10
_EXPRESSIONS = ("where", "boost")
# Longer options, such as a filter with very many values, are prepared for each call.
_LONGEST_KEPT = 64 << 10


class Inputs(Protocol):
    """The part of a request that changes from call to call."""

    @property
    def size(self) -> int:
        """The number of queries, ids or examples, which the time of a call grows with."""

    @property
    def batch_key(self) -> Hashable:
        """Equal for inputs that can be searched together; None if these must be alone."""


class Target(NamedTuple):
    """What the names in a request stand for at one moment."""

    collection: Collection
    reader: Reader
    #: The other collection that ids are looked up in, if there is one.
    origin: Reader | None
    #: Where the reader keeps the plan for this shape.
    plan: Slot


I = TypeVar("I", bound=Inputs)  # noqa: E741
Plan = TypeVar("Plan")


class Shape(ABC, Generic[I, Plan]):
    """A request without its inputs. Each RPC that is prepared has a subclass as its handler.

    `split` makes it and keeps it. It knows nothing of any engine, and any thread may use it.
    """

    #: Whether a call reads for so long that a cluster must keep its position for it.
    is_pinned = False

    def __init__(self, request: Any, is_kept: bool) -> None:
        self.request = request
        self.timing = Timing()
        #: The same request without its filter and boost, if it has either and is kept.
        self.plain: Self | None = None
        self._is_kept = is_kept
        self._names = [request.collection]
        if source := getattr(request, "source", None):
            self._names.append(source)

    @staticmethod
    @abstractmethod
    def take_inputs(request: Any) -> I:
        """Read the inputs of a request, and clear them from it."""

    @abstractmethod
    def prepare(self, target: Target) -> Plan:
        """Do the work that needs no inputs. The plan must not refer to the reader."""

    @abstractmethod
    def respond(self, plan: Plan, target: Target, calls: Sequence[I]) -> list[Any]:
        """A response for each call. There are several only if they have one `batch_key`."""

    @classmethod
    def split(cls, request: Any) -> tuple["Shape[I, Plan]", I]:
        """The shape and the inputs of a request, which is used up.

        The key is what protobuf writes for the rest, so it is the same for any encoding.
        """
        inputs = cls.take_inputs(request)
        options = request.SerializeToString()
        if len(options) > _LONGEST_KEPT:
            return cls(request, is_kept=False), inputs
        return _kept_shape(cls, request.__class__, options), inputs

    def answer_one(self, engine: Engine, inputs: I) -> Any:
        return self.answer(self.resolve(engine), (inputs,))[0]

    def resolve(self, engine: Engine) -> Target:
        """A collection and its source are resolved together, so that they come from one model."""
        collections = engine.resolve(*self._names)
        own, source = collections[0], collections[-1]
        reader = own.reader(self.is_pinned)
        origin = None if source is own else source.reader()
        # The move of an alias can change whether there is an origin, and leave the reader as it is.
        key = self, origin is None
        plan = reader.prepared(key, self.plain is not None) if self._is_kept else Slot()
        return Target(own, reader, origin, plan)

    def answer(self, target: Target, calls: Sequence[I]) -> list[Any]:
        slot = target.plan
        if slot.value is None:
            slot.value = self.prepare(target)
        return self.respond(slot.value, target, calls)

    def plain_plan(self, target: Target, prepare: Callable[[Target], Plan]) -> Plan:
        """The plan of the plain shape, which `prepare` makes if the reader lacks it."""
        if self.plain is None:
            return prepare(target)
        slot = target.reader.prepared((self.plain, target.origin is None))
        if slot.value is None:
            slot.value = self.plain.prepare(target)
        plan: Plan = slot.value
        return plan


@functools.lru_cache(_SHAPES_KEPT)
def _kept_shape(handler: Any, request_type: Any, options: bytes) -> Shape[Any, Any]:
    # It is parsed anew, since a message keeps the memory of fields that were cleared.
    request = request_type.FromString(options)
    if not (names := _expressions_of(request)):
        return _kept_form(handler, request_type, options)
    blank = request_type.FromString(options)
    if "where" in names:
        clear_fields(blank.where, VALUE_FIELDS)
    if "boost" in names:  # What a boost costs depends on its size far more than on its terms.
        blank.boost.constant = 0
    form = _kept_form(handler, request_type, blank.SerializeToString())
    shape: Shape[Any, Any] = handler(request, is_kept=True)
    shape.timing, shape.plain = form.timing, form.plain
    return shape


def _kept_form(handler: Any, request_type: Any, options: bytes) -> Shape[Any, Any]:
    """The shape of options that have no values in a filter or a boost. There are few of these,
    so a stream of new values pushes none of them out."""
    kept = _short_forms if len(options) <= _SHORT_FORM_BYTES else _long_forms
    return kept(handler, request_type, options)


def _new_form(handler: Any, request_type: Any, options: bytes) -> Shape[Any, Any]:
    form: Shape[Any, Any] = handler(request_type.FromString(options), is_kept=True)
    if names := _expressions_of(form.request):
        plain = request_type.FromString(options)
        for name in names:
            plain.ClearField(name)
        form.plain = _kept_form(handler, request_type, plain.SerializeToString())
    return form


_short_forms = functools.lru_cache(_SHORT_FORMS_KEPT)(_new_form)
_long_forms = functools.lru_cache(_SHAPES_KEPT)(_new_form)


def _expressions_of(request: Any) -> list[str]:
    return [name for name in _EXPRESSIONS if hasattr(request, name) and request.HasField(name)]

"""Values that are computed on first use."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Generic, Self, TypeVar, overload

T = TypeVar("T")


class cached_property(Generic[T]):
    """As in `functools`, but without a lock. On Python 3.11 that one holds a single lock for all
    instances, so slow work on one segment would stop lookups in every other collection.

    Threads that race may each compute the value, and all get the one that was stored first.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...

    @overload
    def __get__(self, instance: object, owner: type | None = None) -> T: ...

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return instance.__dict__.setdefault(self._name, self._compute(instance))


class Slot:
    """A place in a cache, which whoever finds it empty fills."""

    __slots__ = ("value",)

    def __init__(self, key: Hashable = None) -> None:
        self.value: Any = None


def slots(kept: int) -> Callable[[Hashable], Slot]:
    """A cache of the slots of the keys that were used last. Any thread may use it.

    Unlike a cached method, it has no reference to its owner, so the owner's memory is freed
    at once and not by the garbage collector.
    """
    return functools.lru_cache(kept)(Slot)

"""Remembers what was computed from a message, for as long as that very object is kept.

A frontend keeps the decoded messages of recent conversations, and the next turn gets the same
objects. Each step that would walk the whole history again calls `derive`, which then returns its
earlier result. Neither a kept message nor a result may ever be modified.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

Result = TypeVar("Result")


class Memo:
    """Keeps one value and the results derived from it, until this object is dropped."""

    __slots__ = ("__weakref__", "results", "value")

    def __init__(self, value: object) -> None:
        self.value = value
        self.results: dict[Hashable, tuple[Any, ...]] = {}
        _MEMOS.setdefault(id(value), self)


_MEMOS: WeakValueDictionary[int, Memo] = WeakValueDictionary()


def derive(key: Hashable, compute: Callable[..., Result], value: object, *args: object) -> Result:
    """Return `compute(value, *args)`. For one value, an equal `key` must mean an equal result.

    The arguments are kept with the result, so a key may be the `id` of one of them.
    """
    memo = _MEMOS.get(id(value))
    if memo is None:
        return compute(value, *args)
    entry = memo.results.get(key)
    if entry is None:
        result = compute(value, *args)
        entry = memo.results[key] = result, Memo(result) if type(result) is dict else None, args
    found: Result = entry[0]
    return found

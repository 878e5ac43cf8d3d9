"""Checks a client's JSON against a record, and screens the fields that the record lacks."""

import logging
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import msgspec

from dyn_cli.core.errors import InvalidRequest

log = logging.getLogger(__name__)

T = TypeVar("T")
Json = dict[str, Any]
Lacking = Mapping[str, tuple[object, ...]]
"""Features that a route lacks, each with the values that ask for nothing."""

_MAX_NOTED_FIELDS = 256
_NOTHING: Mapping[str, Any] = {}


class FieldValidator:
    """Clients' frameworks add fields of their own, so refusing those would break such clients."""

    def __init__(self, *, strict: bool) -> None:
        self._strict = strict
        self._noted: set[str] = set()

    def check(
        self,
        fields: object,
        known: Collection[str],
        lacking: Lacking = _NOTHING,
        *,
        within: str = "",
        instead: Mapping[str, str] = _NOTHING,
    ) -> None:
        """`instead` has fields of other routes, each with what does its job on this one."""
        if not isinstance(fields, dict):  # it is unset, or `convert` will refuse it
            return
        for name in without_nulls(fields).keys() - known:
            path = f"{within}.{name}" if within else name
            if name in instead:
                raise InvalidRequest(f"{path} is not a field here. Use {instead[name]}.", path)
            if name not in lacking:
                self._unknown(path[:64])
            elif not any(_same(fields[name], idle) for idle in lacking[name]):
                raise InvalidRequest(f"{path} is not supported. Leave it out.", path)

    def _unknown(self, name: str) -> None:
        if self._strict:
            raise InvalidRequest(
                f"The field {name!r} is unknown, and dyn runs with --dyn-strict-fields.", name
            )
        if name not in self._noted and len(self._noted) < _MAX_NOTED_FIELDS:
            self._noted.add(name)
            log.warning("A request has the unknown field %r, which has no effect.", name)


def _same(value: object, idle: object) -> bool:
    return value == idle and isinstance(value, bool) == isinstance(idle, bool)


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def picked(fields: Json, names: Collection[str]) -> Json:
    return {name: value for name, value in fields.items() if name in names}


def convert(value: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at ")
        param = place.rpartition("$")[2].strip(".`") or None
        problem = problem.replace("`", "").replace("Object missing", "The request lacks the")
        raise InvalidRequest(f"{param}: {problem}." if param else f"{problem}.", param) from error

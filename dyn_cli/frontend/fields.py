"""Checks a client's JSON against a record."""

from typing import Any, TypeVar

import msgspec

from dyn_cli.core.errors import InvalidRequest

T = TypeVar("T")


def convert(value: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at ")
        param = place.rpartition("$")[2].strip(".`") or None
        problem = problem.replace("`", "").replace("Object missing", "The request lacks the")
        raise InvalidRequest(f"{param}: {problem}." if param else f"{problem}.", param) from error

"""Checks a client's JSON, with errors that name the client's own fields."""

import gc
from typing import Any, TypeVar

import msgspec

from dyn_cli.config.limits import RequestLimits
from dyn_cli.core.errors import InvalidRequest, RequestError

T = TypeVar("T")
Json = dict[str, Any]

_CONTAINERS = frozenset([dict, list])


class FieldNames(dict[str, str]):
    """Maps dyn's name for a request field to the name that the client used.

    dyn's names are those of OpenAI's chat completions, plus `prompt`. A name that has no entry
    maps to itself.
    """

    def __missing__(self, name: str) -> str:
        return name

    def rename_param(self, error: BaseException) -> None:
        """Fix the `param` of an error from a preprocessor or worker, which knows no API."""
        if isinstance(error, RequestError) and error.param:
            error.param = self[error.param]


_SAME_NAMES = FieldNames()


def convert_fields(
    value: Any, kind: type[T], names: FieldNames = _SAME_NAMES, *, within: str = ""
) -> T:
    """Convert JSON to `kind`, or raise an `InvalidRequest` that names the invalid field.

    `within` is the path of `value` in the request body, if `value` is not the whole body.
    """
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        # msgspec reports the path only in its text: "Expected `int` - at `$.stop[0]`".
        problem, _, location = str(error).partition(" - at ")
        path = location.rpartition("$")[2].strip(".`")
        field, bracket, rest = path.partition("[")
        param = ".".join(filter(None, (within, names[field] + bracket + rest))) or None
        problem = problem.replace("`", "").replace("Object missing", "The request lacks the")
        if problem.startswith(("Invalid enum value", "Expected object")):
            problem += _describe_valid_values(kind, path)
        raise InvalidRequest(f"{param}: {problem}." if param else f"{problem}.", param) from error


def _describe_valid_values(kind: type[Any], path: str) -> str:
    """Return a clause that lists the choices or the fields of the value at `path` in `kind`."""
    candidates = _unwrap_types(msgspec.inspect.type_info(kind))
    for name in filter(None, (step.partition("[")[0] for step in path.split("."))):
        candidates = [
            inner
            for struct in candidates
            if isinstance(struct, msgspec.inspect.StructType)
            for field in struct.fields
            if field.encode_name == name
            for inner in _unwrap_types(field.type)
        ]
    match candidates:
        case [msgspec.inspect.LiteralType(values=values)]:
            return f". Use one of {', '.join(map(repr, values))}"
        case [msgspec.inspect.StructType(fields=fields)]:
            return f". The object's fields are {', '.join(f.encode_name for f in fields)}"
    return ""


def _unwrap_types(info: msgspec.inspect.Type) -> list[msgspec.inspect.Type]:
    """Return the types inside lists and unions, without None."""
    match info:
        case msgspec.inspect.UnionType(types=types):
            return [inner for member in types for inner in _unwrap_types(member)]
        case msgspec.inspect.ListType(item_type=item_type):
            return _unwrap_types(item_type)
        case msgspec.inspect.NoneType():
            return []
    return [info]


def drop_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def check_count(count: int, limit: int, things: str, param: str, flag: str) -> None:
    if count > limit:
        raise InvalidRequest(
            f"This request has {count} {things}, and the limit is {limit} ({flag}).", param
        )


def check_list_lengths(body: Json, limits: RequestLimits) -> None:
    """Reject a body of any API whose lists are too long, before anything reads their items."""
    for name, limit, things, flag in (
        ("messages", limits.max_messages, "messages", "--dyn-max-messages"),
        # Several items of the Responses API make one message.
        ("input", 4 * limits.max_messages, "input items", "4 times --dyn-max-messages"),
        ("tools", limits.max_tools, "tools", "--dyn-max-tools"),
        ("functions", limits.max_tools, "tools", "--dyn-max-tools"),
        ("stop", limits.max_stops, "stop strings", "--dyn-max-stops"),
        ("stop_sequences", limits.max_stops, "stop strings", "--dyn-max-stops"),
    ):
        if isinstance(body.get(name), list):
            check_count(len(body[name]), limit, things, name, flag)
    for name in ("prompt", "inputs"):
        match body.get(name):
            case [str() | list(), *_]:  # a list of numbers is one prompt
                check_count(len(body[name]), limits.max_n, "choices", "n", "--dyn-max-n")


def count_values(container: object, max_depth: int) -> int | None:
    """Return the number of values in a list or dict, or None if it is over `max_depth` deep."""
    level: list[Any] = [container]
    num_values = 0
    for _ in range(max_depth):
        # The garbage collector's own traversal lists the values of all containers at once, in C.
        values = gc.get_referents(*level)
        num_values += len(values)
        level = [value for value in values if type(value) in _CONTAINERS]
        if not level:
            return num_values
    return None


def check_integer_sizes(value: object, path: str) -> None:
    """Reject integers over 64 bits, which JSON allows and msgpack cannot send to a worker."""
    try:
        msgspec.msgpack.encode(value)
    except OverflowError:
        raise InvalidRequest(
            f"{path} has an integer of more than 64 bits. Send it as a string.", path
        ) from None

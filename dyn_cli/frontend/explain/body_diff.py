"""Lists the differences between two JSON request bodies, and undoes any number of them.

Unlike in an ordinary JSON diff, the order of keys counts, because it shows in the prompt.
"""

import json
import os.path
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from dyn_cli.frontend.validation import Json

JsonPath = tuple[str | int, ...]
ChangeKind = Literal[
    "text_changed", "value_changed", "added", "removed", "items_reordered", "keys_reordered"
]

CONVERSATION_FIELDS = ("messages", "input")


@dataclass(frozen=True, slots=True)
class BodyChange:
    """One difference between the bodies. `earlier` or `later` is None for what a body lacks."""

    kind: ChangeKind
    path: JsonPath
    earlier: Any
    later: Any
    shifts_items: bool = False
    """Whether the change moves the rest of the list in which it is."""

    @property
    def character(self) -> int | None:
        """The index of the first character that differs, if a text has changed."""
        if self.kind != "text_changed":
            return None
        texts = [_get_first_text(self.earlier) or "", _get_first_text(self.later) or ""]
        return len(os.path.commonprefix(texts))  # noqa: RUF071 (not paths)


def list_changes(earlier: Json, later: Json) -> list[BodyChange]:
    """Return the changes in the order of the body. Messages added at the end are not changes."""
    return list(_compare(earlier, later, ()))


def undo_changes(earlier: Json, later: Json, changes: Iterable[BodyChange]) -> Json:
    """Return a copy of `later` in which the given changes have not happened."""
    body: Json = msgspec.json.decode(msgspec.json.encode(later))
    for change in changes:
        if change.kind == "keys_reordered" and isinstance(change.later, dict):
            _restore_key_order(get_value(body, change.path), change.earlier)
            continue
        *parent_path, last = change.path
        parent, earlier_parent = get_value(body, parent_path), get_value(earlier, parent_path)
        if change.shifts_items:
            parent[last:] = earlier_parent[last:]
        elif change.kind == "added":
            del parent[last]
        else:
            parent[last] = change.earlier
            if change.kind == "removed":
                _restore_key_order(parent, earlier_parent)
    return body


def get_value(body: Any, path: Sequence[str | int]) -> Any:
    for step in path:
        body = body[step]
    return body


def format_path(path: JsonPath) -> str:
    return "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in path).removeprefix(".")


def _compare(earlier: Any, later: Any, path: JsonPath) -> Iterator[BodyChange]:
    if isinstance(earlier, dict) and isinstance(later, dict):
        yield from _compare_objects(earlier, later, path)
    elif isinstance(earlier, list) and isinstance(later, list):
        yield from _compare_lists(earlier, later, path)
    elif isinstance(earlier, str) and isinstance(later, str):
        if earlier != later:
            is_reordered = _is_reordered_json(earlier, later)
            yield BodyChange(
                "keys_reordered" if is_reordered else "text_changed", path, earlier, later
            )
    elif type(earlier) is not type(later) or earlier != later:
        old, new = _get_first_text(earlier), _get_first_text(later)
        is_other_text = old is not None and new is not None and old != new
        yield BodyChange("text_changed" if is_other_text else "value_changed", path, earlier, later)


def _get_first_text(content: object) -> str | None:
    """Return a string, or the string that it becomes in a list of content parts or of messages."""
    match content:
        case str(text) | [{"text": str(text)}, *_]:
            return text
        case [{"content": inner}, *_]:
            return _get_first_text(inner)
    return None


def _compare_objects(earlier: Json, later: Json, path: JsonPath) -> Iterator[BodyChange]:
    # Half of one kind of message or block and half of another would not be a valid request.
    is_item = path and isinstance(path[-1], int)
    if is_item and any(earlier.get(key) != later.get(key) for key in ("role", "type")):
        yield BodyChange("value_changed", path, earlier, later)
        return
    if [key for key in earlier if key in later] != [key for key in later if key in earlier]:
        yield BodyChange("keys_reordered", path, earlier, later)
    for key in earlier | later:
        if key not in later:
            yield BodyChange("removed", (*path, key), earlier[key], None)
        elif key not in earlier:
            yield BodyChange("added", (*path, key), None, later[key])
        else:
            yield from _compare(earlier[key], later[key], (*path, key))


def _compare_lists(earlier: list[Any], later: list[Any], path: JsonPath) -> Iterator[BodyChange]:
    old_keys, new_keys = list(map(_identify, earlier)), list(map(_identify, later))
    last_in_earlier = {key: index for index, key in enumerate(old_keys)}
    last_in_later = {key: index for index, key in enumerate(new_keys)}
    for index, (old, new) in enumerate(zip(earlier, later, strict=False)):
        if old_keys[index] != new_keys[index]:
            old_moved = last_in_later.get(old_keys[index], -1) > index
            new_moved = last_in_earlier.get(new_keys[index], -1) > index
            if old_moved or new_moved:
                kind: ChangeKind = "added" if old_moved else "removed"
                kind = "items_reordered" if old_moved and new_moved else kind
                yield BodyChange(kind, (*path, index), old, new, shifts_items=True)
                return
        yield from _compare(old, new, (*path, index))
    end = min(len(earlier), len(later))
    if len(earlier) > end:
        yield BodyChange("removed", (*path, end), earlier[end], None, shifts_items=True)
    elif len(later) > end and not (len(path) == 1 and path[0] in CONVERSATION_FIELDS):
        yield BodyChange("added", (*path, end), None, later[end], shifts_items=True)


def get_tool_name(item: object) -> str | None:
    """Return the name of a tool in any API's format, or None if `item` is something else."""
    match item:
        case {"role": _} | {"id": _} | {"call_id": _}:
            return None
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    return None


def _identify(item: object) -> str | bytes:
    """Return what tells a list's items apart, so that one can be found at another index."""
    return get_tool_name(item) or msgspec.json.encode(item, order="sorted")


def _is_reordered_json(earlier: str, later: str) -> bool:
    """Return whether two strings, such as a call's arguments, differ in the order of JSON keys."""
    try:
        old, new = json.loads(earlier), json.loads(later)
        return bool(old == new and json.dumps(old) != json.dumps(new))
    except (ValueError, RecursionError):
        return False


def _restore_key_order(target: Json, earlier: Json) -> None:
    ordered = {key: target[key] for key in earlier if key in target} | target
    target.clear()
    target.update(ordered)

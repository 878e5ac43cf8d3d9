"""Finds out why a request cannot reuse all of an earlier request's prefix cache.

Two bodies of an agent differ in many places, most of which never reach the prompt, and a template
writes the others in an order of its own. So the cause is found by experiment: the changes are
undone, by bisection, until the two prompts share more tokens. That works with any preprocessor.
"""

import os.path
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from dyn_cli.core.errors import RequestError
from dyn_cli.core.media import MediaSpan
from dyn_cli.core.request import Request
from dyn_cli.frontend.explain.body_diff import (
    CONVERSATION_FIELDS,
    BodyChange,
    JsonPath,
    format_path,
    get_tool_name,
    get_value,
    list_changes,
    undo_changes,
)
from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.serving.request import RoutingPin
from dyn_cli.frontend.validation import Json

_CONTEXT_CHARS = 40
_MAX_VALUE_CHARS = 60
_SEARCH_WINDOW_CHARS = 2000
_PROMPT_FIELDS = (*CONVERSATION_FIELDS, "system", "instructions", "tools")
_STRUCTURAL_KEYS = ("role", "type", "id", "call_id", "tool_call_id", "tool_use_id", "status")
_FIRST_WORDS = re.compile(r'[^\s"\\][^\n\t"\\]{0,79}')  # what JSON escapes would leave as it is


@dataclass(frozen=True, slots=True)
class TokenizedBody:
    """A request body, with the model that would serve it and the sequence that it would get."""

    body: Json
    api_name: str
    model: ServedModel
    sequence: Request
    pin: RoutingPin
    text: str
    """The sequence's tokens, decoded."""
    media: Sequence[MediaSpan] = ()


class _Cause(NamedTuple):
    """The reason for which the later prompt stops matching the earlier one."""

    name: str
    summary: str
    path: str | None = None
    character: int | None = None


async def compare_requests(
    http: HttpContext,
    earlier: TokenizedBody,
    later: TokenizedBody,
    tokenize: Callable[[Json], Awaitable[list[int]]],
) -> Json:
    """Return the `comparison` of /dyn/explain. `tokenize` takes bodies in the later one's API."""
    old_ids, new_ids = earlier.sequence.token_ids, later.sequence.token_ids
    num_possible = min(len(old_ids), len(new_ids))
    num_shared, excerpt = 0, None
    cause = _find_separate_cache(earlier, later)
    if cause is None:
        num_shared = await http.run_blocking(_count_shared, old_ids, new_ids)
        changed = _find_changed_media(earlier, later, num_shared)
        if changed:
            span, path = changed
            summary = f"The media at {path} differs from that in the earlier request."
            num_shared, cause = span.start, _Cause("media", summary, path)
        elif num_shared == num_possible:
            cause = _describe_full_match(len(old_ids), len(new_ids))
        else:
            offset = await http.run_blocking(_count_shared, earlier.text, later.text)
            excerpt = _build_excerpt(earlier.text, later.text, offset)
            change = await _find_change(http, earlier, later, num_shared, tokenize)
            if change:
                cause = _describe_change(change, earlier.body, later.body)
            else:
                cause = await http.run_blocking(_describe_rendering, earlier, later, offset)
    return {
        "cause": cause.name,
        "summary": cause.summary,
        "path": cause.path,
        "character": cause.character,
        "excerpt": excerpt,
        "earlier_tokens": len(old_ids),
        "later_tokens": len(new_ids),
        "shared_tokens": num_shared,
        "lost_tokens": num_possible - num_shared,
    }


def _count_shared(first: Any, second: Any) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are not paths)


def _find_separate_cache(earlier: TokenizedBody, later: TokenizedBody) -> _Cause | None:
    """Return the reason, if there is one, for which even equal prompts would share nothing."""
    old, new = earlier.sequence, later.sequence
    if earlier.model is not later.model:
        names = f"{earlier.model.card.name} and {later.model.card.name}"
        return _Cause("model", f"The requests are for different models, {names}.", "model")
    if old.adapter != new.adapter:
        names = f"{old.adapter or 'none'} and {new.adapter or 'none'}"
        summary = f"The requests use different LoRA adapters, {names}, and each has its own cache."
        return _Cause("adapter", summary, "model")
    if old.cache_salt != new.cache_salt:
        summary = "The requests have different cache salts, and each salt has its own cache."
        return _Cause("cache_salt", summary, "cache_salt")
    if new.sampling.prompt_logprobs is not None:
        summary = "The later request asks for prompt logprobs, for which engines bypass the cache."
        return _Cause("prompt_logprobs", summary)
    return None


def _find_changed_media(
    earlier: TokenizedBody, later: TokenizedBody, num_shared: int
) -> tuple[MediaSpan, str] | None:
    """Return the first item among the shared tokens that has other content, and its path."""
    paths = {item.digest: item.param for item in reversed(later.sequence.media)}
    for old, new in zip(earlier.media, later.media, strict=False):
        if new.start < num_shared and old.digest != new.digest:
            return new, paths[new.digest]
    return None


def _describe_full_match(earlier_tokens: int, later_tokens: int) -> _Cause:
    if earlier_tokens == later_tokens:
        return _Cause("identical", "The two prompts are identical.")
    if earlier_tokens < later_tokens:
        return _Cause("extension", "The later prompt only adds to the earlier one.")
    return _Cause("shortened", "The later prompt is the beginning of the earlier one.")


async def _find_change(
    http: HttpContext,
    earlier: TokenizedBody,
    later: TokenizedBody,
    num_shared: int,
    tokenize: Callable[[Json], Awaitable[list[int]]],
) -> BodyChange | None:
    """Return the change at which the prompts part, or None if they part without any change."""
    if earlier.api_name != later.api_name:
        return None
    changes = await http.run_blocking(list_changes, earlier.body, later.body)
    old_ids = earlier.sequence.token_ids[: num_shared + 1]

    async def shares_more(num_undone: int) -> bool:
        body = await http.run_blocking(undo_changes, earlier.body, later.body, changes[:num_undone])
        try:
            return (await tokenize(body))[: num_shared + 1] == old_ids
        except RequestError:
            return False

    too_few, enough = 0, len(changes)
    if not (changes and await shares_more(enough)):
        return None
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if await shares_more(middle) else (middle, enough)
    return changes[enough - 1]


def _describe_change(change: BodyChange, earlier_body: Json, later_body: Json) -> _Cause:
    place = _name_place(earlier_body if change.kind == "removed" else later_body, change.path)
    match change.kind:
        case "text_changed" if (
            max(len(str(change.earlier)), len(str(change.later))) > _CONTEXT_CHARS
        ):
            summary = f"{place} changes at character {change.character}."
        case "text_changed" | "value_changed":
            summary = f"{place} changes from {_show(change.earlier)} to {_show(change.later)}."
        case "added":
            summary = f"{place} is new in the later request."
        case "removed":
            summary = f"{place} is missing from the later request."
        case "keys_reordered":
            summary = f"{place} has its JSON keys in another order."
        case "items_reordered":
            before = get_tool_name(change.earlier) or _show(change.earlier)
            summary = f"The order has changed: {place} is where {before} was."
    return _Cause(change.kind, summary, format_path(change.path), change.character)


def _describe_rendering(earlier: TokenizedBody, later: TokenizedBody, offset: int) -> _Cause:
    """Describe prompts that part where the bodies agree, or where they cannot be compared."""
    found = _find_next_text(earlier.body, earlier.text[offset:])
    if found is None and earlier.api_name == later.api_name:
        summary = "The later prompt adds to the earlier one, and changes only its last tokens."
        return _Cause("extension", summary)
    if found is None:
        return _Cause(
            "api", "The requests use different APIs, and their prompts part near the end."
        )
    path, words = found
    place = _name_place(earlier.body, path)
    if earlier.api_name != later.api_name:
        summary = f"The requests use different APIs, and their prompts part in or before {place}."
        return _Cause("api", summary, format_path(path))
    if later.text.count(words, offset) < earlier.text.count(words, offset):
        summary = f"The chat template drops {place} now that the conversation has gone on."
        return _Cause("template_drops", summary, format_path(path))
    summary = f"The chat template moves or rewrites {place} now that the conversation has gone on."
    return _Cause("template_rewrites", summary, format_path(path))


def _find_next_text(body: Json, rest_of_prompt: str) -> tuple[JsonPath, str] | None:
    """Return the path and the first words of the body's text that comes first in the prompt."""
    paths_by_words: dict[str, list[JsonPath]] = {}
    for field in _PROMPT_FIELDS:
        for path, text in _iter_texts(body.get(field), (field,)):
            words = _FIRST_WORDS.search(text)
            if words and any(map(str.isalnum, words[0])):
                paths_by_words.setdefault(words[0].rstrip(), []).append(path)
    window = rest_of_prompt[:_SEARCH_WINDOW_CHARS]
    matches = (_match_whole(words).search(window) for words in paths_by_words if words in window)
    first = min(filter(None, matches), key=lambda m: (m.start(), -m.end()), default=None)
    if first is None:
        return None
    # Of several texts that begin alike, the rest of the prompt has the last ones.
    paths = paths_by_words[first[0]]
    return paths[-len(_match_whole(first[0]).findall(rest_of_prompt)) :][0], first[0]


def _match_whole(words: str) -> re.Pattern[str]:
    """Return a pattern that does not find a short text, such as "a", inside a longer word."""
    return re.compile(
        rf"\b{re.escape(words)}\b" if words.isalnum() and len(words) < 16 else re.escape(words)
    )


def _iter_texts(value: object, path: JsonPath) -> Iterator[tuple[JsonPath, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _iter_texts(item, (*path, index))
    elif isinstance(value, dict):
        for key, item in value.items():
            if key not in _STRUCTURAL_KEYS:
                yield from _iter_texts(item, (*path, key))


def _name_place(body: Json, path: JsonPath) -> str:
    """Return a path with the tool or the role that it is in: `tools[2] (tool run)`."""
    item = get_value(body, path[:2]) if len(path) > 1 and isinstance(path[1], int) else None
    if path[:1] == ("tools",) and get_tool_name(item):
        return f"{format_path(path)} (tool {get_tool_name(item)})"
    if isinstance(item, dict) and path[0] in CONVERSATION_FIELDS:
        label = f"{item['role']} message" if "role" in item else item.get("type")
        return f"{format_path(path)} ({label})"
    return format_path(path)


def _show(value: object) -> str:
    text = msgspec.json.encode(value).decode()
    return text if len(text) <= _MAX_VALUE_CHARS else f"{text[:_MAX_VALUE_CHARS]}…"


def _build_excerpt(earlier_text: str, later_text: str, offset: int) -> Json:
    return {
        "shared": later_text[max(0, offset - _CONTEXT_CHARS) : offset],
        "earlier": earlier_text[offset : offset + _CONTEXT_CHARS],
        "later": later_text[offset : offset + _CONTEXT_CHARS],
    }

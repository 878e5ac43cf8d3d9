"""`truncation: auto`, which drops a conversation's oldest items until its prompt fits.

Dropping only as much as necessary would change the start of the prompt in every turn, and so defeat
the prefix cache. Cuts are therefore spaced out, at places that do not move as the conversation
grows.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import accumulate

from dyn_cli.frontend.protocols.responses.conversation import InputItem

_TEXT_KEYS = {"content", "text", "arguments", "input", "output"}
_CHARS_PER_PART = 8  # for the template's markup


async def truncate_conversation(
    items: Sequence[InputItem],
    fits: Callable[[Sequence[InputItem]], Awaitable[bool]],
    context_length: int,
) -> Sequence[InputItem]:
    """Return the longest shortened conversation that `fits`, or else the shortest one."""
    if await fits(items):
        return items
    # At four characters of text for each token, cuts are an eighth of the context apart.
    cuts = _select_cuts(items, spacing_chars=context_length // 2)
    if not cuts:
        return items
    low, high = 0, len(cuts) - 1
    while low < high:
        middle = (low + high) // 2
        if await fits(_drop_before(items, cuts[middle])):
            high = middle
        else:
            low = middle + 1
    return _drop_before(items, cuts[low])


def _select_cuts(items: Sequence[InputItem], spacing_chars: int) -> list[int]:
    """Return possible cuts that are `spacing_chars` apart, and all those after the last of them."""
    offsets = list(accumulate((_count_text(item.fields) for item in items), initial=0))
    spaced: list[int] = []
    rest: list[int] = []
    next_offset = spacing_chars
    for cut in _find_cuts(items):
        if offsets[cut] >= next_offset:
            spaced.append(cut)
            rest, next_offset = [], offsets[cut] + spacing_chars
        else:
            rest.append(cut)
    return spaced + rest


def _count_text(value: object) -> int:
    """Return about how many characters an item, or a part of one, adds to the prompt."""
    match value:
        case dict():
            return _CHARS_PER_PART + sum(
                _count_text(value[key]) for key in _TEXT_KEYS & value.keys()
            )
        case list():
            return sum(map(_count_text, value))
    return len(value) if isinstance(value, str) else 0


def _find_cuts(items: Sequence[InputItem]) -> Iterator[int]:
    """Yield the index of each item that starts a turn, unless it parts a call from its result."""
    result_indexes = {
        str(item.fields.get("call_id")): n for n, item in enumerate(items) if item.role == "tool"
    }
    last_awaited_result, previous_role = -1, None
    for n, item in enumerate(items):
        role = item.role
        starts_turn = role == "user" or (role == "assistant" and previous_role == "tool")
        if starts_turn and n > last_awaited_result:
            yield n
        if role == "assistant" and "call_id" in item.fields:
            result_index = result_indexes.get(str(item.fields["call_id"]), -1)
            last_awaited_result = max(last_awaited_result, result_index)
        previous_role = role


def _drop_before(items: Sequence[InputItem], cut: int) -> list[InputItem]:
    """Drop the items before `cut`, except for the leading instructions and the current task."""
    num_instructions = next(
        n for n, item in enumerate(items) if item.role not in ("system", "developer")
    )
    task = []
    if items[cut].role != "user":  # the cut is in a loop of tool calls, which a user message began
        task = [item for item in items[:cut] if item.role == "user"][-1:]
    return [*items[:num_instructions], *task, *items[cut:]]

"""Matches a conversation's tool results to its calls. The messages stay in OpenAI's format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from dyn_cli.processing.chat.normalize import Message, extract_text

MISSING_RESULT = "[No result was returned for this call.]"
_ORPHAN_HEADING = "[The result of an earlier tool call:]"


@dataclass(slots=True)
class _Turn:
    """A message with the results that follow it."""

    message: Message
    calls: Sequence[dict[str, Any]]
    results: dict[int, Message] = field(default_factory=dict)
    """The results by the index of their call."""
    unmatched: list[Message] = field(default_factory=list)


def order_results(messages: list[Message]) -> list[Message]:
    """Put each result after its call's message, in the order of the calls.

    Most templates show no ids, so the model pairs calls and results by position. For the same
    reason, a missing result gets a placeholder if a later call of its message has a result.
    """
    ordered = []
    for turn in _group_turns(messages):
        ordered.append(turn.message)
        if turn.results:
            ordered += _list_results(turn, max(turn.results) + 1)
        ordered += turn.unmatched
    return ordered


def pair_results(messages: list[Message]) -> list[Message]:
    """Give every call a unique id and exactly one result. Other results become user messages.

    Calls that end the conversation stay without results.
    """
    paired: list[Message] = []
    used_ids: set[str] = set()
    for turn in _group_turns(messages):
        if turn.message["role"] == "tool":
            paired.append(_convert_to_user_message(turn.message))
        elif turn.calls:
            ids = [_make_unique(call["id"], used_ids) for call in turn.calls]
            calls = [call | {"id": id_} for call, id_ in zip(turn.calls, ids, strict=True)]
            paired.append(turn.message | {"tool_calls": calls})
            if turn.results or turn.message is not messages[-1]:
                results = zip(_list_results(turn, len(calls)), ids, strict=True)
                paired += (result | {"tool_call_id": id_} for result, id_ in results)
        else:
            paired.append(turn.message)
        paired += map(_convert_to_user_message, turn.unmatched)
    return paired


def are_results_paired(messages: list[Message]) -> bool:
    """Return whether every call has a unique id, and is followed by exactly one result with it."""
    used_ids: set[str] = set()
    awaited: list[str] = []
    for message in messages:
        if message["role"] == "tool":
            if not awaited or awaited.pop() != message.get("tool_call_id"):
                return False
        elif awaited:
            return False
        elif message.get("tool_calls"):
            awaited = [call["id"] for call in reversed(message["tool_calls"])]
            num_expected = len(used_ids) + len(awaited)
            used_ids.update(awaited)
            if len(used_ids) < num_expected:
                return False
    return not awaited


def _group_turns(messages: list[Message]) -> list[_Turn]:
    turns: list[_Turn] = []
    open_calls: dict[str | None, list[tuple[_Turn, int]]] = {}
    for message in messages:
        if message["role"] == "tool" and turns:
            candidates = open_calls.get(message.get("tool_call_id"))
            if candidates:
                turn, index = candidates.pop()
                turn.results[index] = message
            else:
                turns[-1].unmatched.append(message)
            continue
        turn = _Turn(message, message.get("tool_calls") or ())
        turns.append(turn)
        if message["role"] == "assistant" and not turn.calls:
            open_calls.clear()  # The model has replied, so a later result is news where it stands.
        for index in reversed(range(len(turn.calls))):
            open_calls.setdefault(turn.calls[index]["id"], []).append((turn, index))
    for turn in turns:
        if turn.calls and turn.unmatched:
            _match_by_position(turn)
    return turns


def _match_by_position(turn: _Turn) -> None:
    """Give results without a known id to the calls that have no result, in order."""
    known_ids = {call["id"] for call in turn.calls}
    free = [n for n in reversed(range(len(turn.calls))) if n not in turn.results]
    unmatched, turn.unmatched = turn.unmatched, []
    for result in unmatched:
        if free and result.get("tool_call_id") not in known_ids:
            turn.results[free.pop()] = result
        else:
            turn.unmatched.append(result)


def _list_results(turn: _Turn, count: int) -> Iterator[Message]:
    for index, call in enumerate(turn.calls[:count]):
        placeholder = {"role": "tool", "content": MISSING_RESULT, "tool_call_id": call["id"]}
        yield turn.results.get(index, placeholder)


def _make_unique(call_id: str, used_ids: set[str]) -> str:
    while call_id in used_ids:
        call_id = f"{call_id}_{len(used_ids)}"
    used_ids.add(call_id)
    return call_id


def _convert_to_user_message(result: Message) -> Message:
    return {"role": "user", "content": f"{_ORPHAN_HEADING}\n{extract_text(result['content'])}"}

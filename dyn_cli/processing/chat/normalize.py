"""Brings checked OpenAI messages into the shape that one template takes."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

from dyn_cli.core.model_card import ContentFormat

Message = dict[str, Any]

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_INSTRUCTING = ("system", "developer")


@dataclass(frozen=True, slots=True, kw_only=True)
class TemplateCapabilities:
    """The defaults leave a message as the client wrote it."""

    system: Literal["anywhere", "first", "folded"] = "anywhere"
    """Where system messages can stand. `folded` puts them into the first user message."""
    system_needs_a_user: bool = False
    system_needs_a_user_last: bool = False
    """Mistral's puts it into the last message, and only if that is a user's."""
    developer: bool = False
    roles_with_parts: frozenset[str] = frozenset()
    tools_always_a_list: bool = False
    whole_tools: bool = False
    arguments_as_object: bool = False
    named_results: bool = False
    short_call_ids: bool = False
    one_call_per_turn: bool = False
    remark_joins_reasoning: bool = False
    tool_turns_as_text: bool = False


def normalize(messages: Sequence[Message], shape: TemplateCapabilities) -> list[Message]:
    shaped = [_message(message, shape) for message in messages]
    if shape.one_call_per_turn:
        shaped = list(_one_call_per_turn(shaped))
    if shape.named_results:
        shaped = list(_named_results(shaped))
    if shape.tool_turns_as_text:
        shaped = _tool_turns_as_text(shaped)
    users = [n for n, message in enumerate(shaped) if message["role"] == "user"]
    if shape.system == "folded" or (shape.system_needs_a_user and not users):
        return _fold_instructions(shaped, last=False)
    if shape.system_needs_a_user_last and shaped[-1]["role"] != "user":
        return _fold_instructions(shaped, last=True)
    return _gather_instructions(shaped) if shape.system == "first" else shaped


def normalize_tools(
    tools: Sequence[dict[str, Any]], shape: TemplateCapabilities
) -> list[dict[str, Any]] | None:
    """Keys stay in the client's order, which shows in the prompt."""
    if not tools:
        return [] if shape.tools_always_a_list else None
    if not shape.whole_tools:
        return list(tools)
    blanks = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return [tool | {"function": _with_defaults(tool["function"], blanks)} for tool in tools]


def apply_content_format(messages: list[Message], content_format: ContentFormat) -> list[Message]:
    """Apply `--chat-template-content-format`. As in vLLM, a tool result is always a string."""

    def content_of(message: Message) -> str | list[dict[str, Any]]:
        content: str | list[dict[str, Any]] = message["content"]
        if content_format == "string" or message["role"] == "tool":
            return extract_text(content)
        if isinstance(content, list):
            return content
        return (
            [] if message.get("tool_calls") and not content else [{"type": "text", "text": content}]
        )

    if content_format == "auto":
        return messages
    return [message | {"content": content_of(message)} for message in messages]


def extract_text(content: str | list[dict[str, Any]]) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _with_defaults(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return given | {key: value for key, value in defaults.items() if given.get(key) is None}


def _message(message: Message, shape: TemplateCapabilities) -> Message:
    message = dict(message)
    if message["role"] == "developer" and not shape.developer:
        message["role"] = "system"
    if message["role"] not in shape.roles_with_parts:
        message["content"] = extract_text(message["content"])
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [_call(call, shape) for call in calls]
    if shape.short_call_ids and "tool_call_id" in message:
        message["tool_call_id"] = _short_id(message["tool_call_id"])
    if reasoning := message.get("reasoning_content"):
        if calls and shape.remark_joins_reasoning and message["content"]:
            reasoning, message["content"] = f"{reasoning}\n{extract_text(message['content'])}", ""
        message |= dict.fromkeys(_REASONING_KEYS, reasoning)  # templates disagree on its name
    return message


def _call(call: dict[str, Any], shape: TemplateCapabilities) -> dict[str, Any]:
    if shape.short_call_ids:
        call = call | {"id": _short_id(call["id"])}
    if shape.arguments_as_object:
        function = call["function"]
        call = call | {"function": function | {"arguments": _as_object(function["arguments"])}}
    return call


def _as_object(arguments: str) -> dict[str, Any]:
    """A model's broken call stays in the history, and refusing it would end the conversation."""
    try:
        value = json.loads(arguments)
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {"arguments": arguments}


def _short_id(call_id: str) -> str:
    """Mistral's are nine letters and digits."""
    end = call_id[-9:]
    fits = len(end) == 9 and end.isascii() and end.isalnum()
    return end if fits else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _one_call_per_turn(messages: list[Message]) -> Iterator[Message]:
    """Parallel calls become a series, each followed by its own result."""
    later_calls: list[dict[str, Any]] = []
    results: list[Message] = []
    for message in [*messages, {"role": "end"}]:
        if later_calls and message["role"] == "tool":
            results.append(message)
            continue
        for call in later_calls:
            if call is not later_calls[0]:
                yield {"role": "assistant", "content": "", "tool_calls": [call]}
            yield from (result for result in results if result.get("tool_call_id") == call["id"])
            results = [result for result in results if result.get("tool_call_id") != call["id"]]
        yield from results
        later_calls, results = message.get("tool_calls", []), []
        if message["role"] != "end":
            yield message | {"tool_calls": later_calls[:1]} if later_calls else message


def _named_results(messages: list[Message]) -> Iterator[Message]:
    names: dict[str | None, str] = {}
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        name = names.get(message.get("tool_call_id")) if message["role"] == "tool" else None
        yield _with_defaults(message, {"name": name}) if name else message


def _tool_turns_as_text(messages: list[Message]) -> list[Message]:
    """For templates that know nothing of tools. The markup is the one most models have seen."""
    plain: list[Message] = []
    after_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            result = f"<tool_response>\n{extract_text(message['content'])}\n</tool_response>"
            message = {"role": "user", "content": result}
        elif calls := message.get("tool_calls"):
            lines = [extract_text(message["content"]), *(_call_text(c["function"]) for c in calls)]
            message = {"role": "assistant", "content": "\n".join(filter(None, lines))}
        if after_result and message["role"] == "user":  # many templates insist on alternation
            plain[-1]["content"] += "\n" + extract_text(message["content"])
        else:
            plain.append(message)
        after_result = is_result
    return plain


def _call_text(function: dict[str, Any]) -> str:
    name = json.dumps(function["name"], ensure_ascii=False)
    return f'<tool_call>\n{{"name": {name}, "arguments": {function["arguments"]}}}\n</tool_call>'


def _gather_instructions(messages: list[Message]) -> list[Message]:
    """The leading ones become one. A later one stays in its place, as part of a user's turn.

    Moving it to the front would change the prompt's start, and so lose the whole cached prefix.
    """
    leading = list(takewhile(_instructs, messages))
    gathered = leading[:1]
    for message in leading[1:]:
        gathered[0] = _joined(gathered[0], message)
    after_instruction = False
    for message in messages[len(leading) :]:
        before = gathered[-1]["role"] if gathered else None
        if _instructs(message) and before not in ("user", "tool"):
            gathered.append({"role": "user", "content": extract_text(message["content"])})
        elif _instructs(message) or (after_instruction and before == message["role"] == "user"):
            gathered[-1] = _joined(gathered[-1], message)
        else:
            gathered.append(message)
        after_instruction = _instructs(message)
    return gathered


def _instructs(message: Message) -> bool:
    return message["role"] in _INSTRUCTING


def _joined(first: Message, second: Message) -> Message:
    return first | {
        "content": f"{extract_text(first['content'])}\n\n{extract_text(second['content'])}"
    }


def _fold_instructions(messages: list[Message], *, last: bool) -> list[Message]:
    """Into the last user message, or into a first one."""
    first, *rest = _gather_instructions(messages)
    if not _instructs(first):
        return [first, *rest]
    text = extract_text(first["content"])
    users = [n for n, message in enumerate(rest if last else rest[:1]) if message["role"] == "user"]
    if not users:
        return [{"role": "user", "content": text}, *rest]
    user = rest[users[-1]]
    rest[users[-1]] = user | {"content": f"{text}\n\n{extract_text(user['content'])}"}
    return rest

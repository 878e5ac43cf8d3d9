"""Rewrites validated OpenAI messages into the form that a particular chat template accepts."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

from dyn_cli.core.memo import derive
from dyn_cli.core.model_card import ContentFormat

Message = dict[str, Any]

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # Templates differ on the name.
_SYSTEM_ROLES = ("system", "developer")
_SHORT_CALL_ID_LENGTH = 9


@dataclass(frozen=True, slots=True, kw_only=True)
class TemplateCapabilities:
    """The features that a chat template supports, and the workarounds that it needs."""

    system_position: Literal["anywhere", "first", "unsupported"] = "anywhere"
    """Where a system message can be. If `unsupported`, its text joins the first user message."""
    system_needs_user: bool = False
    """The template drops a system message if the conversation has no user message."""
    system_needs_final_user: bool = False
    """The template (Mistral's) drops a system message unless the last message is a user's."""
    supports_developer_role: bool = False
    roles_with_content_parts: frozenset[str] = frozenset()
    """The roles whose content may be a list of parts. Other roles' parts are joined as a string."""
    needs_tools_list: bool = False
    """The template needs `tools` to be a list even if there are none."""
    needs_complete_tools: bool = False
    """Every tool must have a description and parameters."""
    needs_object_arguments: bool = False
    """A call's arguments must be an object, not a string of JSON."""
    needs_named_results: bool = False
    """A tool result must have the name of the function that was called."""
    needs_short_call_ids: bool = False
    """A call's id must be nine letters or digits, as Mistral's template demands."""
    numbers_calls_within: Literal["conversation", "message"] | None = None
    """If set, a call's id must be `functions.NAME:N`, where N counts the calls within this span."""
    needs_null_content: bool = False
    """The template writes a message's calls only if its content is null, and not if it is empty."""
    call_opener: str | None = None
    """The markup that begins a message's calls, if the template omits the text beside them."""
    needs_reasoning_field: bool = False
    """Every assistant message must have reasoning, even if that is an empty string."""
    needs_one_call_per_turn: bool = False
    needs_every_result: bool = False
    """The template labels results by counting, so a call without a result shifts all later ones."""
    needs_content_in_reasoning: bool = False
    """A message with calls cannot have both content and reasoning, so the two are joined."""
    needs_call_text_as_reasoning: bool = False
    """The template shows the reasoning of a message with calls, but never its content."""
    needs_tool_turns_as_text: bool = False
    """The template cannot render calls and results, so they are written into plain messages."""


def normalize_messages(
    messages: Sequence[Message], capabilities: TemplateCapabilities
) -> list[Message]:
    """Return the messages in a form that the template renders in full. The input is not changed."""
    key = id(capabilities)
    result = [derive(key, _normalize_message, message, capabilities) for message in messages]
    if capabilities.numbers_calls_within:
        result = list(_number_calls(result, capabilities.numbers_calls_within == "message"))
    if capabilities.needs_one_call_per_turn:
        result = list(_split_parallel_calls(result))
    if capabilities.needs_named_results:
        result = list(_name_tool_results(result))
    if capabilities.needs_tool_turns_as_text:
        result = write_tool_turns_as_text(result)
    lacks_user = capabilities.system_needs_user and all(m["role"] != "user" for m in result)
    if capabilities.system_position == "unsupported" or lacks_user:
        return move_system_into_user_message(result, use_last=False)
    if capabilities.system_needs_final_user and result[-1]["role"] != "user":
        return move_system_into_user_message(result, use_last=True)
    return merge_system_messages(result) if capabilities.system_position == "first" else result


def normalize_tools(
    tools: Sequence[dict[str, Any]], capabilities: TemplateCapabilities
) -> list[dict[str, Any]] | None:
    """Return the template's `tools` variable. Keys keep their order, which shows in the prompt."""
    if not tools:
        return [] if capabilities.needs_tools_list else None
    if not capabilities.needs_complete_tools:
        return list(tools)
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return [tool | {"function": _fill_defaults(tool["function"], defaults)} for tool in tools]


def apply_content_format(messages: list[Message], content_format: ContentFormat) -> list[Message]:
    """Apply `--chat-template-content-format`. As in vLLM, a tool result is always a string."""

    def convert_content(message: Message) -> str | list[dict[str, Any]] | None:
        content: str | list[dict[str, Any]] | None = message["content"]
        if content is None:
            return None
        if content_format == "string" or message["role"] == "tool":
            return extract_text(content)
        if isinstance(content, list):
            return content
        if message.get("tool_calls") and not content:
            return []
        return [{"type": "text", "text": content}]

    if content_format == "auto":
        return messages
    return [message | {"content": convert_content(message)} for message in messages]


def extract_text(content: str | list[dict[str, Any]]) -> str:
    """Return a message's content as one string. Parts are joined with newlines."""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _fill_defaults(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return values | {key: value for key, value in defaults.items() if values.get(key) is None}


def _normalize_message(message: Message, capabilities: TemplateCapabilities) -> Message:
    message = dict(message)
    if message["role"] == "developer" and not capabilities.supports_developer_role:
        message["role"] = "system"
    if message["role"] not in capabilities.roles_with_content_parts:
        message["content"] = extract_text(message["content"])
    calls = message.get("tool_calls")
    if calls:
        message["tool_calls"] = [_normalize_call(call, capabilities) for call in calls]
    if capabilities.needs_short_call_ids and "tool_call_id" in message:
        message["tool_call_id"] = _shorten_call_id(message["tool_call_id"])
    reasoning = message.get("reasoning_content")
    cannot_have_both = reasoning and capabilities.needs_content_in_reasoning
    if (
        calls
        and message["content"]
        and (cannot_have_both or capabilities.needs_call_text_as_reasoning)
    ):
        reasoning = "\n".join(filter(None, [reasoning, extract_text(message["content"])]))
        message["content"] = ""
    if reasoning or (capabilities.needs_reasoning_field and message["role"] == "assistant"):
        message |= dict.fromkeys(_REASONING_KEYS, reasoning or "")
    return message


def _normalize_call(call: dict[str, Any], capabilities: TemplateCapabilities) -> dict[str, Any]:
    if capabilities.needs_short_call_ids:
        call = call | {"id": _shorten_call_id(call["id"])}
    if capabilities.needs_object_arguments:
        function = call["function"]
        arguments = _parse_arguments(function["arguments"])
        call = call | {"function": function | {"arguments": arguments}}
    return call


def _parse_arguments(arguments: str) -> dict[str, Any]:
    """Parse a call's arguments. If they are not a JSON object, wrap the text in one.

    A model's malformed call stays in the history, so rejecting it would fail every later turn.
    """
    try:
        value = json.loads(arguments)
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {"arguments": arguments}


def _shorten_call_id(call_id: str) -> str:
    """Return nine letters or digits: the end of the id if it qualifies, or else a hash."""
    end = call_id[-_SHORT_CALL_ID_LENGTH:]
    if len(end) == _SHORT_CALL_ID_LENGTH and end.isascii() and end.isalnum():
        return end
    return hashlib.sha256(call_id.encode()).hexdigest()[:_SHORT_CALL_ID_LENGTH]


def _number_calls(messages: list[Message], restart_in_each_message: bool) -> Iterator[Message]:
    """Give each call the id `functions.NAME:N`, and give its result the same."""
    new_ids: dict[str | None, str] = {}
    num_earlier = 0
    for message in messages:
        calls = message.get("tool_calls")
        if calls:
            numbered = [
                call | {"id": f"functions.{call['function']['name']}:{n}"}
                for n, call in enumerate(calls, 0 if restart_in_each_message else num_earlier)
            ]
            new_ids |= {old["id"]: new["id"] for old, new in zip(calls, numbered, strict=True)}
            num_earlier += len(calls)
            yield message | {"tool_calls": numbered}
        elif message.get("tool_call_id") in new_ids:
            yield message | {"tool_call_id": new_ids[message["tool_call_id"]]}
        else:
            yield message


def _split_parallel_calls(messages: list[Message]) -> Iterator[Message]:
    """Turn parallel calls into a series of single calls, each followed by its own result."""
    position = 0
    while position < len(messages):
        message = messages[position]
        position += 1
        if not message.get("tool_calls"):
            yield message
            continue
        results = []
        while position < len(messages) and messages[position]["role"] == "tool":
            results.append(messages[position])
            position += 1
        for n, call in enumerate(message["tool_calls"]):
            turn = message if n == 0 else {"role": "assistant", "content": ""}
            yield turn | {"tool_calls": [call]}
            yield from (result for result in results if result.get("tool_call_id") == call["id"])
            results = [result for result in results if result.get("tool_call_id") != call["id"]]
        yield from results  # These match no call.


def _name_tool_results(messages: list[Message]) -> Iterator[Message]:
    """Give each tool result the name of the function that its call named."""
    names: dict[str | None, str] = {}
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        name = names.get(message.get("tool_call_id")) if message["role"] == "tool" else None
        yield _fill_defaults(message, {"name": name}) if name else message


def write_tool_turns_as_text(messages: list[Message]) -> list[Message]:
    """Rewrite calls and results as plain messages in Hermes' markup, which most models know."""
    rewritten: list[Message] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            result = f"<tool_response>\n{extract_text(message['content'])}\n</tool_response>"
            message = {"role": "user", "content": result}
        elif message.get("tool_calls"):
            calls = (_format_call(call["function"]) for call in message["tool_calls"])
            lines = [extract_text(message["content"]), *calls]
            message = {"role": "assistant", "content": "\n".join(filter(None, lines))}
        if follows_result and message["role"] == "user":  # Many templates need roles to alternate.
            rewritten[-1]["content"] += "\n" + extract_text(message["content"])
        else:
            rewritten.append(message)
        follows_result = is_result
    return rewritten


def _format_call(function: dict[str, Any]) -> str:
    name = json.dumps(function["name"], ensure_ascii=False)
    return f'<tool_call>\n{{"name": {name}, "arguments": {function["arguments"]}}}\n</tool_call>'


def merge_system_messages(messages: list[Message]) -> list[Message]:
    """Leave at most one system message, at the start.

    Leading system messages are joined. A later one stays in place, as part of a user or tool turn.
    Moving it to the front would change the start of the prompt, and so miss the whole prefix cache.
    """
    leading = list(takewhile(is_system, messages))
    merged = leading[:1]
    for message in leading[1:]:
        merged[0] = _join_messages(merged[0], message)
    follows_system = False
    for message in messages[len(leading) :]:
        previous_role = merged[-1]["role"] if merged else None
        if is_system(message) and previous_role not in ("user", "tool"):
            merged.append({"role": "user", "content": extract_text(message["content"])})
        elif is_system(message) or (follows_system and previous_role == message["role"] == "user"):
            merged[-1] = _join_messages(merged[-1], message)
        else:
            merged.append(message)
        follows_system = is_system(message)
    return merged


def move_system_into_user_message(messages: list[Message], *, use_last: bool) -> list[Message]:
    """Prepend the system text to the last user message, or to the one that comes first.

    If there is no such user message, the system text becomes one.
    """
    first, *rest = merge_system_messages(messages)
    if not is_system(first):
        return [first, *rest]
    text = extract_text(first["content"])
    candidates = rest if use_last else rest[:1]
    users = [n for n, message in enumerate(candidates) if message["role"] == "user"]
    if not users:
        return [{"role": "user", "content": text}, *rest]
    user = rest[users[-1]]
    rest[users[-1]] = user | {"content": f"{text}\n\n{extract_text(user['content'])}"}
    return rest


def is_system(message: Message) -> bool:
    return message["role"] in _SYSTEM_ROLES


def _join_messages(first: Message, second: Message) -> Message:
    content = f"{extract_text(first['content'])}\n\n{extract_text(second['content'])}"
    return first | {"content": content}

"""Builds the messages, tools and template variables of a `Chat`, from any API's request.

Chat templates expect OpenAI's message format, so every API's conversation ends up in that format.
A `path` parameter is the place in the client's own request that an error should name.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple, cast

from dyn_cli.config.http import ApiSettings
from dyn_cli.core.errors import InvalidRequest
from dyn_cli.frontend.protocols.common.attachments import (
    ATTACHMENT_KINDS,
    MediaAttachment,
    build_omission_note,
    read_attachment,
    separate_attachments,
)
from dyn_cli.frontend.validation import Json, check_integer_sizes, drop_nulls

TextPartTypes = Mapping[str, str]
"""The content part types that an API uses for text, each with the key that holds the text."""

HOSTED_TOOL_HINT = (
    "dyn runs no tools itself, so turn off any that the client expects the server to run."
)

_RESERVED_TEMPLATE_VARIABLES = ("messages", "tools", "add_generation_prompt")


def read_content(
    content: object, path: str, part_types: TextPartTypes, *, in_history: bool = False
) -> list[str]:
    """Return the texts of a message's content, which is a string or a list of content parts."""
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise InvalidRequest(f"{path} must be a string or a list of text parts.", path)
    return [
        read_content_part(part, f"{path}[{n}]", part_types, in_history=in_history)
        for n, part in enumerate(content)
    ]


def read_content_part(
    part: object,
    path: str,
    part_types: TextPartTypes,
    other_types: Mapping[str, str] | None = None,
    *,
    in_history: bool = False,
) -> str:
    """Return the text of one content part. Every API reads its content parts through here.

    `other_types` has further types that the caller handles, for `build_type_error`. `in_history`
    is true for every message but the one that `find_new_user_message` finds. In those messages, a
    part that the model cannot read becomes a short note instead of an error.
    """
    match part:
        case {"type": str(part_type), **fields} if part_type in part_types:
            text = fields.get(part_types[part_type])
            if isinstance(text, str):
                return text
        case {"type": str(part_type)} if part_type in ATTACHMENT_KINDS:
            return read_attachment(cast(Json, part), path, in_history=in_history)
        case {"type": str(part_type), **fields} if in_history:
            if part_type not in (other_types or ()):
                text = fields.get("text")
                return text if isinstance(text, str) else build_omission_note(part_type)
    expected = {name: f"a string in {key}" for name, key in part_types.items()}
    raise build_type_error(part, path, expected | dict(other_types or {}))


def build_type_error(
    item: object, path: str, expected: Mapping[str, str], hint: str = ""
) -> InvalidRequest:
    """Return the error for an object whose `type` is unsupported, or which lacks a field.

    `expected` maps each type that is allowed at `path` to a description of its required fields.
    """
    item_type = item.get("type") if isinstance(item, dict) else None
    if isinstance(item_type, str) and item_type in expected:
        return InvalidRequest(f"{path}, of type {item_type}, needs {expected[item_type]}.", path)
    found = f"is of type {item_type!r}" if item_type else "has no type"
    allowed = "; or ".join(f"{name!r}, with {fields}" for name, fields in expected.items())
    sentences = (f"{path} {found}.", hint, f"Its type must be {allowed}.")
    return InvalidRequest(" ".join(filter(None, sentences)), path)


def build_text_parts(texts: list[str]) -> list[Json] | str:
    """Return message content with one part for each text or item, or an empty string for none."""
    return [
        {"type": given.source.kind, "text": text, "source": given.source}
        if isinstance(given, MediaAttachment)
        else {"type": "text", "text": text}
        for given, text in zip(texts, separate_attachments(texts), strict=True)
    ] or ""


def build_tool_call(call_id: str, name: str, arguments: object) -> Json:
    """Return an entry of an assistant message's `tool_calls`, with its arguments as a string."""
    arguments = arguments or "{}"
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class ChatBuilder:
    """Collects messages for APIs that send one assistant turn as several items or blocks."""

    def __init__(self) -> None:
        self._messages: list[Json] = []
        # Until `finish`, an assistant's texts are lists, so that many pieces take linear time.

    def add_message(self, role: str, texts: list[str]) -> None:
        if role == "assistant":
            self._open_assistant_message()["content"] += texts
        else:
            self._messages.append({"role": role, "content": _join_content(texts)})

    def add_reasoning(self, text: str) -> None:
        self._open_assistant_message().setdefault("reasoning_content", []).append(text)

    def add_tool_call(self, call_id: str, name: str, arguments: object) -> None:
        calls = self._open_assistant_message().setdefault("tool_calls", [])
        calls.append(build_tool_call(call_id or f"call_{len(calls)}", name, arguments))

    def add_tool_result(self, call_id: str, texts: list[str]) -> None:
        content = _join_content(texts)
        self._messages.append({"role": "tool", "content": content, "tool_call_id": call_id})

    def replace_history(self, summary: str) -> None:
        """Replace all but the leading system messages with a summary of them."""
        self._messages = list(takewhile(lambda m: m["role"] == "system", self._messages))
        self.add_message("user", [summary])

    def finish(self, path: str) -> list[Json]:
        """Return the messages, of which there must be at least one."""
        if not self._messages:
            raise InvalidRequest(f"{path} must have at least one message.", path)
        return list(map(_join_assistant_texts, self._messages))

    def _open_assistant_message(self) -> Json:
        """Return the last message, after adding an empty one unless it is the assistant's."""
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": []})
        return self._messages[-1]


def _join_assistant_texts(message: Json) -> Json:
    if message["role"] != "assistant":
        return message
    keys = message.keys() & {"content", "reasoning_content"}
    return message | {key: "".join(message[key]) for key in keys}


def _join_content(texts: list[str]) -> list[Json] | str:
    is_one_text = len(texts) == 1 and not isinstance(texts[0], MediaAttachment)
    return str(texts[0]) if is_one_text else build_text_parts(texts)


class FunctionTool(NamedTuple):
    """A function that the model may call, and where the client defined it."""

    name: str
    definition: Json
    """The tool as chat templates expect it: `{"type": "function", "function": {...}}`."""
    path: str
    parameters_path: str

    @property
    def parameters(self) -> object:
        return self.definition["function"].get("parameters")

    @property
    def is_strict(self) -> bool:
        return bool(self.definition["function"].get("strict"))


def build_tool_definition(
    name: str, description: object, parameters: object, strict: object
) -> Json:
    """Return a tool with its keys in chat clients' order, because the order shows in the prompt."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": drop_nulls(function | {"strict": strict or None})}


def check_tools(tools: Sequence[FunctionTool]) -> None:
    names = set()
    for tool in tools:
        if not tool.name:
            raise InvalidRequest(f"{tool.path} has an empty name.", tool.path)
        if tool.name in names:
            raise InvalidRequest(
                f"Two tools are named {tool.name!r}. Rename {tool.path}.", tool.path
            )
        names.add(tool.name)
        if not isinstance(tool.parameters or {}, dict):
            raise InvalidRequest(f"{tool.parameters_path} must be an object.", tool.parameters_path)
        check_integer_sizes(tool.definition, tool.path)


def build_template_kwargs(
    given: Json, settings: ApiSettings, reasoning_effort: str | None, verbosity: str | None = None
) -> Json:
    """Return the chat template's variables. `given` is `chat_template_kwargs`, which overrides."""
    for name in _RESERVED_TEMPLATE_VARIABLES:
        if name in given:
            raise InvalidRequest(
                f"chat_template_kwargs cannot set {name}, because dyn sets it from the request's "
                "other fields. Remove it from chat_template_kwargs.",
                "chat_template_kwargs",
            )
    check_integer_sizes(given, "chat_template_kwargs")
    kwargs: Json = {"verbosity": verbosity} if verbosity else {}
    if reasoning_effort:
        effort = (settings.reasoning_effort_map or {}).get(reasoning_effort, reasoning_effort)
        # Some templates read the first of these variables, and some the second.
        kwargs |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return kwargs | given

"""Turns the items of a Responses conversation into the messages of a `Chat`."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Self

from dyn_cli.frontend.protocols.common.attachments import find_new_user_message
from dyn_cli.frontend.protocols.common.chat import ChatBuilder, build_type_error, read_content
from dyn_cli.frontend.protocols.common.fields import FieldValidator
from dyn_cli.frontend.protocols.responses.tools import find_built_in_tool, qualify_name
from dyn_cli.frontend.validation import Json, drop_nulls

_ITEM_TYPES = {
    "message": "a role of user, assistant, system or developer",
    "reasoning": "a content or a summary",
    "function_call": "a call_id and a name",
    "function_call_output": "a call_id",
    "custom_tool_call": "a call_id, a name and an input",
    "custom_tool_call_output": "a call_id",
    "item_reference": "an id",
}
_TEXT_PARTS = {
    **dict.fromkeys(
        ("input_text", "output_text", "reasoning_text", "summary_text", "text"), "text"
    ),
    "refusal": "refusal",
}
_REASONING_PREFIX = "dyn1."


class InputItem(NamedTuple):
    """An item of the conversation, and the place in the request that an error about it names."""

    fields: Json
    """The item, which always has a `type`."""
    path: str

    @classmethod
    def from_json(cls, given: Json, path: str) -> Self:
        fields = drop_nulls(given)
        default_type = "item_reference" if fields.keys() == {"id"} else "message"
        return cls({"type": default_type} | fields, path)

    @property
    def role(self) -> object:
        """The role of the chat message that the item belongs to."""
        item_type = str(self.fields["type"])
        if item_type == "message":
            return self.fields.get("role")
        return "tool" if item_type.endswith("_output") else "assistant"


def list_input_items(given: str | list[Json]) -> list[InputItem]:
    """Return the items of a request's `input`."""
    if isinstance(given, str):
        return [InputItem.from_json({"role": "user", "content": given}, "input")]
    return [InputItem.from_json(item, f"input[{n}]") for n, item in enumerate(given)]


def build_messages(
    instructions: str | None, items: Sequence[InputItem], validator: FieldValidator
) -> list[Json]:
    """Return the conversation in OpenAI's message format."""
    builder = ChatBuilder()
    if instructions:
        builder.add_message("system", [instructions])
    new_message = find_new_user_message([item.role for item in items])
    for n, item in enumerate(items):
        _add_item(builder, item, validator, in_history=n != new_message, is_past=n < len(items) - 1)
    return builder.finish("input")


def encode_reasoning(text: str) -> str:
    """Return a reasoning item's `encrypted_content`, for clients that send only that field back.

    The text is merely encoded. The same item shows it in `content`, so there is no secret to keep.
    """
    return _REASONING_PREFIX + base64.b64encode(text.encode()).decode()


def _decode_reasoning(encrypted_content: object) -> str | None:
    """Return the text that `encode_reasoning` encoded, or None for another server's content."""
    if isinstance(encrypted_content, str) and encrypted_content.startswith(_REASONING_PREFIX):
        with suppress(ValueError):
            return base64.b64decode(encrypted_content.removeprefix(_REASONING_PREFIX)).decode()
    return None


def _add_item(
    builder: ChatBuilder,
    item: InputItem,
    validator: FieldValidator,
    *,
    in_history: bool,
    is_past: bool,
) -> None:
    fields, path = item

    def read_texts(key: str, default: object = None) -> list[str]:
        content = fields.get(key, default)
        return read_content(content, f"{path}.{key}", _TEXT_PARTS, in_history=in_history)

    match fields:
        case {"type": "message", "role": "system" | "developer" | "user" | "assistant" as role}:
            builder.add_message(role, read_texts("content"))
        case {"type": "reasoning"}:
            builder.add_reasoning(
                "\n".join(read_texts("content", default=[]))
                or _decode_reasoning(fields.get("encrypted_content"))
                or "\n".join(read_texts("summary", default=[]))
            )
        case {"type": "function_call", "call_id": str(call_id), "name": str(name)}:
            full_name = qualify_name(fields.get("namespace"), name)
            builder.add_tool_call(call_id, full_name, fields.get("arguments"))
        case {
            "type": "custom_tool_call",
            "call_id": str(call_id),
            "name": str(name),
            "input": str(text),
        }:
            full_name = qualify_name(fields.get("namespace"), name)
            builder.add_tool_call(call_id, full_name, {"input": text})
        case {"type": "function_call_output" | "custom_tool_call_output", "call_id": str(call_id)}:
            builder.add_tool_result(call_id, read_texts("output"))
        case _:
            built_in = find_built_in_tool(fields["type"])
            is_unknown = isinstance(fields["type"], str) and fields["type"] not in _ITEM_TYPES
            if not (built_in or (is_unknown and is_past)):
                raise build_type_error(fields, path, _ITEM_TYPES)
            # The conversation began on another server. A 400 would end it for good.
            problem = f"dyn has no hosted tools, so the model does not see past calls of {built_in}"
            if not built_in:
                problem = "the model does not see past items of a type that dyn does not know"
            validator.report_unhonored(problem, path)

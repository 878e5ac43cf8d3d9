"""Parses a request body that comes without its route, and so may belong to any of the APIs."""

from collections.abc import Callable
from typing import Literal

from dyn_cli.config.http import ApiSettings
from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.protocols.anthropic.request import parse_messages_request
from dyn_cli.frontend.protocols.common.fields import FieldValidator
from dyn_cli.frontend.protocols.lmi.request import parse_lmi_request, read_payload
from dyn_cli.frontend.protocols.openai.request import parse_chat_request, parse_completion_request
from dyn_cli.frontend.protocols.responses.routes import ResponsesRoutes
from dyn_cli.frontend.serving.request import GenerationRequest
from dyn_cli.frontend.validation import Json, check_list_lengths

ApiName = Literal["chat", "completions", "responses", "messages", "invocations"]

_APIS_BY_FIELD: dict[str, ApiName] = {
    "prompt": "completions",
    "input": "responses",
    "inputs": "invocations",
}
_CHAT_FIELDS = {"max_completion_tokens", "response_format", "reasoning_effort", "stop", "n"}
_MESSAGES_FIELDS = {"system", "stop_sequences", "output_config", "context_management"}
_MESSAGES_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "image", "document")


def detect_api(body: Json) -> ApiName | None:
    """Return the API of a body, or None if both chat completions and Messages could take it."""
    for field, api in _APIS_BY_FIELD.items():
        if field in body and (field == "prompt" or "messages" not in body):
            return api
    messages, tools = _list_objects(body.get("messages")), _list_objects(body.get("tools"))
    if (
        body.keys() & _CHAT_FIELDS
        or any("function" in tool for tool in tools)
        or any("tool_calls" in message or message.get("role") == "tool" for message in messages)
    ):
        return "chat"
    blocks = (block for message in messages for block in _list_objects(message.get("content")))
    if (
        body.keys() & _MESSAGES_FIELDS
        or any("input_schema" in tool for tool in tools)
        or any(block.get("type") in _MESSAGES_BLOCKS for block in blocks)
        or (body.keys() >= {"thinking", "max_tokens"})
    ):
        return "messages"
    return None


async def parse_body(
    responses: ResponsesRoutes, http: HttpContext, api_name: ApiName, body: Json
) -> GenerationRequest:
    """Parse `body` as the route of `api_name` would."""
    check_list_lengths(body, responses.api.service.limits)
    if api_name == "responses":
        return (await responses.parse(http, body))[1]
    _, request = await responses.api.parse(http, _PARSERS[api_name], body)
    return request


def _list_objects(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _parse_invocation(
    body: Json, validator: FieldValidator, settings: ApiSettings
) -> tuple[object, GenerationRequest]:
    return parse_lmi_request(read_payload(body, validator), validator, settings)


_PARSERS: dict[
    ApiName, Callable[[Json, FieldValidator, ApiSettings], tuple[object, GenerationRequest]]
] = {
    "chat": parse_chat_request,
    "completions": parse_completion_request,
    "messages": parse_messages_request,
    "invocations": _parse_invocation,
}

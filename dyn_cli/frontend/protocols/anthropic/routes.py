"""The handlers of the Messages API."""

from dataclasses import dataclass
from functools import partial

from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.http.sse import encode_typed_event
from dyn_cli.frontend.protocols.anthropic.request import (
    FIELD_NAMES,
    parse_count_tokens_request,
    parse_messages_request,
)
from dyn_cli.frontend.protocols.anthropic.response import MessageWriter
from dyn_cli.frontend.protocols.common.handler import ApiHandler, build_request_context

_PING = encode_typed_event("ping", {})


@dataclass(frozen=True, slots=True)
class AnthropicRoutes:
    """The handlers of /v1/messages and /v1/messages/count_tokens."""

    api: ApiHandler

    async def create_message(self, http: HttpContext) -> None:
        http.response_headers["request-id"] = http.request_id
        body, request = await self.api.parse(http, parse_messages_request, await http.read_json())
        await self.api.generate(http, request, partial(MessageWriter, body), ping=_PING)

    async def count_tokens(self, http: HttpContext) -> None:
        body, chat = await self.api.parse(http, parse_count_tokens_request, await http.read_json())
        model = self.api.service.registry.find_for("generate", body.model)
        context = build_request_context(http)
        token_ids = await self.api.service.tokenize(model, chat, context, FIELD_NAMES)
        await http.respond({"input_tokens": len(token_ids)})

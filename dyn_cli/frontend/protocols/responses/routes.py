"""The handlers of the Responses API."""

from dataclasses import dataclass
from functools import partial

from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.protocols.common.handler import ApiHandler
from dyn_cli.frontend.protocols.responses.request import (
    FIELD_NAMES,
    parse_input_tokens_request,
    parse_responses_request,
)
from dyn_cli.frontend.protocols.responses.response import ResponsesWriter


@dataclass(frozen=True, slots=True)
class ResponsesRoutes:
    """The handlers of /v1/responses and /v1/responses/input_tokens."""

    api: ApiHandler

    async def create_response(self, http: HttpContext) -> None:
        body, request = await self.api.parse(http, parse_responses_request, await http.read_json())
        await self.api.generate(http, request, partial(ResponsesWriter, body))

    async def count_input_tokens(self, http: HttpContext) -> None:
        body, chat = await self.api.parse(http, parse_input_tokens_request, await http.read_json())
        model = self.api.service.registry.find(body.model)
        token_ids = await self.api.service.tokenize(model, chat, http.body_bytes, FIELD_NAMES)
        await http.respond({"object": "response.input_tokens", "input_tokens": len(token_ids)})

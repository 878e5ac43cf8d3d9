"""The handlers of the Responses API."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from dyn_cli.core.errors import InvalidRequest, PromptTooLong, RequestError
from dyn_cli.core.processing import Chat
from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.protocols.common.handler import ApiHandler, build_request_context
from dyn_cli.frontend.protocols.responses.conversation import InputItem, build_messages
from dyn_cli.frontend.protocols.responses.input_items import PageQuery, render_input_items
from dyn_cli.frontend.protocols.responses.request import (
    FIELD_NAMES,
    ParsedRequest,
    ResponsesBody,
    parse_input_tokens_request,
    parse_responses_request,
    read_input,
)
from dyn_cli.frontend.protocols.responses.response import ResponsesWriter
from dyn_cli.frontend.protocols.responses.storage import ResponseStorage
from dyn_cli.frontend.protocols.responses.truncation import truncate_conversation
from dyn_cli.frontend.serving.input_processor import hash_salt
from dyn_cli.frontend.serving.limits import check_chat_counts
from dyn_cli.frontend.serving.request import GenerationRequest
from dyn_cli.frontend.validation import Json, convert_fields
from dyn_cli.ipc.response_store import ResponseStoreClient

_DEFAULT_OUTPUT_SHARE = 1 / 8  # of the context, which truncation leaves free for the output


@dataclass(frozen=True, slots=True)
class ResponsesRoutes:
    """The handlers of /v1/responses and of the routes below it."""

    api: ApiHandler
    store: ResponseStoreClient

    async def create_response(self, http: HttpContext) -> None:
        parsed, request, items = await self.parse(http, await http.read_json())

        # The client must not see the end before this: its next request may go to another frontend.
        async def save(writer: ResponsesWriter) -> None:
            writer.response["store"] = await self._open_storage(http).save(writer.response, items)

        before_end = save if parsed.is_stored else None
        make_writer = partial(ResponsesWriter, parsed)
        await self.api.generate(http, request, make_writer, before_end=before_end)

    async def parse(
        self, http: HttpContext, fields: Json
    ) -> tuple[ParsedRequest, GenerationRequest, Sequence[InputItem]]:
        """Parse a body of /v1/responses. Also return the items that the model is going to see."""
        items = await self._read_conversation(http, fields)
        parser = partial(parse_responses_request, items=items)
        parsed, request = await self.api.parse(http, parser, fields)
        if parsed.body.truncation == "auto":
            items, chat = await self._truncate(http, parsed.body, parsed.chat, items)
            request = replace(request, sources=[chat])
        return parsed, request, items

    async def reject_compaction(self, _http: HttpContext) -> None:
        raise InvalidRequest(
            "dyn does not compact conversations. Ask the model for a summary, or set truncation "
            "to auto."
        )

    async def count_input_tokens(self, http: HttpContext) -> None:
        fields = await http.read_json()
        items = await self._read_conversation(http, fields)
        parser = partial(parse_input_tokens_request, items=items)
        parsed = await self.api.parse(http, parser, fields)
        model = self.api.service.registry.find_for("generate", parsed.body.model)
        chat = parsed.chat
        if parsed.body.truncation == "auto":
            _, chat = await self._truncate(http, parsed.body, chat, items)
        context = build_request_context(http)
        token_ids = await self.api.service.tokenize(model, chat, context, FIELD_NAMES)
        await http.respond({"object": "response.input_tokens", "input_tokens": len(token_ids)})

    async def get_response(self, http: HttpContext) -> None:
        if http.read_query().get("stream", "false").lower() != "false":
            raise InvalidRequest("A stored response cannot be streamed. Remove stream.", "stream")
        stored = await self._open_storage(http).load(http.path_params["id"], with_items=False)
        await http.respond_bytes(stored.body, "application/json")

    async def delete_response(self, http: HttpContext) -> None:
        response_id = http.path_params["id"]
        await self._open_storage(http).delete(response_id)
        await http.respond({"id": response_id, "object": "response", "deleted": True})

    async def list_input_items(self, http: HttpContext) -> None:
        response_id, query = http.path_params["id"], http.read_query()
        limit = query.get("limit", "")
        if limit.isdecimal() and len(limit) < 10:  # `convert_fields` rejects any other value
            query["limit"] = int(limit)
        page = convert_fields(query, PageQuery)
        stored = await self._open_storage(http).load(response_id, with_items=True)
        await http.respond(await http.run_blocking(render_input_items, response_id, stored, page))

    def _open_storage(self, http: HttpContext) -> ResponseStorage:
        return ResponseStorage(self.store, http, self.api.service.limits)

    async def _read_conversation(self, http: HttpContext, fields: Json) -> Sequence[InputItem]:
        """Return the request's input, together with the stored items that it names."""
        storage = self._open_storage(http)
        previous_id, items = await http.run_blocking(read_input, fields)
        history = [] if previous_id is None else await storage.load_history(previous_id)
        return history + await storage.resolve_references(items)

    async def _truncate(
        self, http: HttpContext, body: ResponsesBody, chat: Chat, items: Sequence[InputItem]
    ) -> tuple[Sequence[InputItem], Chat]:
        """Return the items that fit the context and leave room for the output, and their chat."""
        model = self.api.service.registry.find_for("generate", body.model)
        limits = self.api.service.limits
        output_tokens = body.max_output_tokens or int(model.context_length * _DEFAULT_OUTPUT_SHARE)
        max_tokens = min(model.context_length - output_tokens, model.max_prompt_tokens)

        encoder, context = self.api.service.encoders[model], build_request_context(http)

        def build_chat(kept: Sequence[InputItem]) -> Chat:
            messages = build_messages(body.instructions, kept, self.api.validator)
            return replace(chat, messages=messages)

        async def fits(kept: Sequence[InputItem]) -> bool:
            candidate = await http.run_blocking(build_chat, kept)
            if len(candidate.messages) > limits.max_messages:
                return False
            check_chat_counts(candidate, limits, FIELD_NAMES)
            try:
                prompt = await encoder.encode(
                    candidate, model.context_length, context, hash_salt(body.cache_salt)
                )
            except PromptTooLong:
                return False
            except RequestError as error:
                FIELD_NAMES.rename_param(error)
                raise
            return len(prompt.token_ids) <= max_tokens

        kept = await truncate_conversation(items, fits, model.context_length)
        return kept, chat if kept is items else await http.run_blocking(build_chat, kept)

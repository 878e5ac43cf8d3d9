"""The handlers of OpenAI's completion and model routes, and of vLLM's tokenizer routes."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from msgspec import Struct

from dyn_cli.core.processing import Chat, Prompt, Text
from dyn_cli.core.request import TokenId
from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.http.sse import SSE, StreamFraming
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.protocols.common.handler import ApiHandler, build_request_context
from dyn_cli.frontend.protocols.openai.request import (
    parse_chat_request,
    parse_completion_request,
    parse_tokenize_request,
)
from dyn_cli.frontend.protocols.openai.response import CompletionWriter
from dyn_cli.frontend.serving.limits import check_counts
from dyn_cli.frontend.serving.request import GenerationRequest
from dyn_cli.frontend.validation import FieldNames, Json, convert_fields
from dyn_cli.processing.model_files import read_tokenizer_config


class DetokenizeBody(Struct):
    """The body of /detokenize."""

    tokens: list[TokenId]
    model: str | None = None


@dataclass(frozen=True, slots=True)
class OpenAIRoutes:
    """The handlers of /v1/chat/completions, /v1/completions, /v1/models and the tokenizer."""

    api: ApiHandler

    async def create_chat_completion(self, http: HttpContext) -> None:
        await self.respond_to_chat(http, await http.read_json(), SSE)

    async def create_completion(self, http: HttpContext) -> None:
        await self.respond_to_prompt(http, await http.read_json(), SSE)

    async def respond_to_chat(
        self, http: HttpContext, fields: Json, framing: StreamFraming
    ) -> None:
        body, request = await self.api.parse(http, parse_chat_request, fields)
        make_writer = partial(CompletionWriter, self.api.settings, body, framing, ())
        await self.api.generate(http, request, make_writer)

    async def respond_to_prompt(
        self, http: HttpContext, fields: Json, framing: StreamFraming
    ) -> None:
        body, request = await self.api.parse(http, parse_completion_request, fields)
        echoed = await self._decode_prompts(request) if body.echo else []
        make_writer = partial(CompletionWriter, self.api.settings, body, framing, echoed)
        await self.api.generate(http, request, make_writer)

    async def list_models(self, http: HttpContext) -> None:
        models = self.api.service.registry.list_servable()
        data = [_describe_model(model, name) for model in models for name in model.names]
        paging = {"has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}
        await http.respond({"object": "list", "data": data, **paging})

    async def get_model(self, http: HttpContext) -> None:
        name = http.path_params["name"]
        model = self.api.service.registry.find(name)
        await http.respond(_describe_model(model, name or model.card.name))

    async def tokenize(self, http: HttpContext) -> None:
        body, source = await self.api.parse(http, parse_tokenize_request, await http.read_json())
        model = self.api.service.registry.find(body.model)
        names = FieldNames(prompt="messages" if isinstance(source, Chat) else "prompt")
        tokens = await self.api.service.tokenize(model, source, build_request_context(http), names)
        await http.respond(
            {"count": len(tokens), "max_model_len": model.context_length, "tokens": tokens.tolist()}
        )

    async def detokenize(self, http: HttpContext) -> None:
        body, service = convert_fields(await http.read_json(), DetokenizeBody), self.api.service
        text = await service.detokenize(service.registry.find(body.model), body.tokens, "tokens")
        await http.respond({"prompt": text})

    async def get_tokenizer_info(self, http: HttpContext) -> None:
        card = self.api.service.registry.find(None).card
        config = await asyncio.to_thread(read_tokenizer_config, Path(card.tokenizer_dir))
        info = {"tokenizer_class": "unknown"} | config | card.special_tokens
        await http.respond(info | {"chat_template": card.chat_templates.get("default")})

    async def _decode_prompts(self, request: GenerationRequest) -> list[str]:
        """Return the text of each prompt, for `echo`."""
        service = self.api.service
        check_counts(request, service.limits)  # before any work that grows with the prompts
        model, texts = service.registry.find_for("generate", request.model), []
        for source in request.sources:
            if isinstance(source, Prompt):
                texts.append(await service.detokenize(model, source.token_ids, "prompt"))
            else:
                assert isinstance(source, Text)
                texts.append(source.text)
        return texts


def _describe_model(model: ServedModel, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "dyn",
        "max_model_len": model.context_length,
        "task": model.task,
        "input_modalities": ["text", *model.engines[0].media],
        "parent": None if name in model.card.names else model.card.name,
        # Anthropic's clients use the same route, and expect the fields below.
        "type": "model",
        "display_name": name,
        "lifecycle": "active",
        "created_at": datetime.fromtimestamp(model.created, UTC),
        "max_input_tokens": model.context_length,
    }

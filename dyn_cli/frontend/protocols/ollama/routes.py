"""The handlers of Ollama's routes under /api."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from dyn_cli import __version__
from dyn_cli.config.http import ApiSettings
from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.model_tasks import ModelTask
from dyn_cli.core.processing import Prompt
from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.protocols.common.embeddings import MAX_INLINE_VALUES
from dyn_cli.frontend.protocols.common.fields import FieldValidator, UnsupportedFields
from dyn_cli.frontend.protocols.common.handler import ApiHandler, build_request_context
from dyn_cli.frontend.protocols.ollama.descriptions import (
    read_model_facts,
    render_description,
    render_listing,
)
from dyn_cli.frontend.protocols.ollama.request import (
    OllamaBody,
    parse_chat_request,
    parse_embed_request,
    parse_generate_request,
)
from dyn_cli.frontend.protocols.ollama.response import (
    OllamaWriter,
    render_embeddings,
    render_load_response,
    to_nanoseconds,
)
from dyn_cli.frontend.serving.pooling import PoolingInput, PoolingRequest
from dyn_cli.frontend.serving.request import GenerationRequest
from dyn_cli.frontend.threads import run_by_size
from dyn_cli.frontend.validation import Json, check_count

# Clients turn features on by Ollama's version. This is the release that added logprobs.
_OLLAMA_VERSION = "0.12.11"
_DEFAULT_TAG = ":latest"
_UNSUPPORTED_IN_SHOW: UnsupportedFields = {"verbose": (False,), "system": ("",), "template": ("",)}
# dyn schedules no time to unload a model. Without a date, `ollama ps` would show it as stopping.
_NO_EXPIRY = "2200-01-01T00:00:00Z"

FIXES_BY_MISSING_PATH = dict.fromkeys(
    ("/api/pull", "/api/push", "/api/create", "/api/copy", "/api/delete"),
    "A client cannot add or change a model. Name it in `dyn serve`, or change the server's config "
    "file and run `dyn reload`. /api/tags lists the served models",
)
"""What to do instead of calling those of Ollama's routes that dyn lacks."""

_Parser = Callable[
    [ServedModel, Json, FieldValidator, ApiSettings], tuple[OllamaBody, GenerationRequest | None]
]


@dataclass(frozen=True, slots=True)
class OllamaRoutes:
    """The handlers of /api/chat, /api/generate, /api/embed and the routes that describe models."""

    api: ApiHandler

    async def chat(self, http: HttpContext) -> None:
        await self._generate(http, parse_chat_request)

    async def generate(self, http: HttpContext) -> None:
        await self._generate(http, parse_generate_request)

    async def embed(self, http: HttpContext) -> None:
        model, fields = await self._read_body(http, "embed")
        body, request = await self.api.parse(http, partial(parse_embed_request, model), fields)
        vectors, num_tokens = await self._pool(http, model, request)
        if sum(map(len, vectors)) > MAX_INLINE_VALUES:
            data = await run_by_size(http.body_bytes, render_embeddings, vectors, body.dimensions)
        else:
            data = render_embeddings(vectors, body.dimensions)
        await http.respond(
            {
                "model": body.model or model.card.name,
                "embeddings": data,
                "total_duration": to_nanoseconds(time.monotonic() - http.arrived_at),
                "load_duration": 0,
                "prompt_eval_count": num_tokens,
            }
        )

    async def embed_prompt(self, http: HttpContext) -> None:
        """Serve /api/embeddings, the older route for one text, which does not scale the vector."""
        model, fields = await self._read_body(http, "embed")
        prompt = fields.pop("prompt", "")
        if not isinstance(prompt, str) or fields.keys() & {"input", "dimensions"}:
            raise InvalidRequest(
                "/api/embeddings takes one text as prompt. For input and dimensions, use "
                "/api/embed.",
                "prompt",
            )
        parser = partial(parse_embed_request, model)
        _, request = await self.api.parse(http, parser, fields | {"input": prompt})
        vectors, _ = await self._pool(http, model, request)
        await http.respond({"embedding": list(vectors[0]) if vectors else []})

    async def list_models(self, http: HttpContext) -> None:
        models = self.api.service.registry.list_servable()
        await http.respond({"models": await _render_listings(models)})

    async def list_loaded_models(self, http: HttpContext) -> None:
        entries = []
        for model in self.api.service.registry.list_servable():
            if model.roster.usable:
                state = {"context_length": model.context_length, "expires_at": _NO_EXPIRY}
                entries += [entry | state for entry in await _render_listings([model])]
        await http.respond({"models": entries})

    async def show_model(self, http: HttpContext) -> None:
        fields = await http.read_json()
        self.api.validator.check(fields, ("model", "name"), _UNSUPPORTED_IN_SHOW)
        name = self._resolve_name(fields.get("model") or fields.get("name"))
        model = self.api.service.registry.find(name)
        facts = await asyncio.to_thread(read_model_facts, model.card)
        await http.respond(render_description(model, name or model.card.name, facts))

    async def get_version(self, http: HttpContext) -> None:
        await http.respond({"version": _OLLAMA_VERSION, "dyn_version": __version__})

    async def _generate(self, http: HttpContext, parser: _Parser) -> None:
        model, fields = await self._read_body(http, "generate")
        body, request = await self.api.parse(http, partial(parser, model), fields)
        if request:
            await self.api.generate(http, request, partial(OllamaWriter, body))
            return
        name = body.model or model.card.name
        if not model.roster.usable:  # only a waiting request makes the launcher load a model
            request = GenerationRequest(
                model=name, sources=[Prompt([0])], sampling={"max_tokens": 1}
            )
            with await self.api.service.generate(request, build_request_context(http)) as waking:
                await waking.wait()
        await http.respond(render_load_response(body, name))

    async def _pool(
        self, http: HttpContext, model: ServedModel, request: PoolingRequest
    ) -> tuple[list[Sequence[float]], int]:
        """Return the vectors and the number of tokens. Without inputs, only load the model."""
        service, context = self.api.service, build_request_context(http)
        limit = service.limits.max_inputs
        check_count(len(request.inputs), limit, "inputs", "input", "--dyn-max-inputs")
        if request.inputs:
            return await service.pool(model, request, context)
        if not model.roster.usable:
            waking = PoolingRequest(model=request.model, inputs=[PoolingInput([0], "input")])
            await service.pool(model, waking, context)
        return [], 0

    async def _read_body(self, http: HttpContext, task: ModelTask) -> tuple[ServedModel, Json]:
        """Return the model that a request names, and its fields with dyn's name for that model."""
        fields = await http.read_json()
        name = self._resolve_name(fields.get("model"))
        return self.api.service.registry.find_for(task, name), fields | {"model": name}

    def _resolve_name(self, name: object) -> str | None:
        """Drop the `:latest` that Ollama's clients add, unless it is part of a served name."""
        if name is None:
            return None
        if not isinstance(name, str):
            raise InvalidRequest("model must be a string.", "model")
        is_served = any(name in model.names for model in self.api.service.registry.models)
        return name if is_served else name.removesuffix(_DEFAULT_TAG)


async def _render_listings(models: Iterable[ServedModel]) -> list[Json]:
    entries = []
    for model in models:
        facts = await asyncio.to_thread(read_model_facts, model.card)
        entries += [render_listing(model, name, facts) for name in model.names]
    return entries

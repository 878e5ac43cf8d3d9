"""The body of /openapi.json: the server's routes, with the schemas of their request bodies."""

import asyncio
from collections.abc import Sequence

import msgspec
from starlette.routing import Route

from dyn_cli import __version__
from dyn_cli.core.request import Sampling
from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.protocols.admin.routes import (
    LoadAdapterBody,
    UnloadAdapterBody,
    UpdateWeightsBody,
)
from dyn_cli.frontend.protocols.anthropic.request import MessagesBody
from dyn_cli.frontend.protocols.common.request import SAMPLING_FIELDS
from dyn_cli.frontend.protocols.ollama.request import (
    OllamaChatBody,
    OllamaEmbedBody,
    OllamaGenerateBody,
)
from dyn_cli.frontend.protocols.openai.request import ChatBody, CompletionBody
from dyn_cli.frontend.protocols.openai.routes import DetokenizeBody
from dyn_cli.frontend.protocols.pooling.request import (
    ClassifyBody,
    EmbeddingsBody,
    RerankBody,
    ScoreBody,
)
from dyn_cli.frontend.protocols.responses.request import ResponsesBody
from dyn_cli.frontend.validation import Json

_BODIES: dict[str, type[msgspec.Struct]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/v1/embeddings": EmbeddingsBody,
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), RerankBody),
    **dict.fromkeys(("/v1/score", "/score"), ScoreBody),
    "/classify": ClassifyBody,
    "/detokenize": DetokenizeBody,
    "/api/chat": OllamaChatBody,
    "/api/generate": OllamaGenerateBody,
    "/api/embed": OllamaEmbedBody,
    "/v1/load_lora_adapter": LoadAdapterBody,
    "/v1/unload_lora_adapter": UnloadAdapterBody,
    "/update_weights_from_disk": UpdateWeightsBody,
}


async def respond_with_openapi(routes: Sequence[Route], http: HttpContext) -> None:
    await http.respond(await asyncio.to_thread(_build_document, routes))


def _build_document(routes: Sequence[Route]) -> Json:
    references, schemas = msgspec.json.schema_components(
        _BODIES.values(), ref_template="#/components/schemas/{name}"
    )
    # These fields are validated only once the model is known, so the bodies' classes lack them.
    sampling = msgspec.json.schema(Sampling)["$defs"]["Sampling"]["properties"]
    for kind in (ChatBody, CompletionBody, ResponsesBody, MessagesBody):
        for name in sorted(SAMPLING_FIELDS):
            schema = {key: value for key, value in sampling[name].items() if key != "default"}
            schemas[kind.__name__]["properties"].setdefault(name, schema)
    bodies = dict(zip(_BODIES, references, strict=True))
    paths: dict[str, Json] = {}
    for route in routes:
        for method in sorted((route.methods or set()) - {"HEAD"}):
            body = bodies.get(route.path) if method == "POST" else None
            paths.setdefault(route.path_format, {})[method.lower()] = _describe(route, body)
    return {
        "openapi": "3.1.0",
        "info": {"title": "dyn", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"apiKey": []}, {}],
    }


def _describe(route: Route, body: Json | None) -> Json:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in route.param_convertors
    ]
    responses = {"200": {"description": "Success."}, "default": {"description": "An error."}}
    operation: Json = {"parameters": parameters, "responses": responses}
    if body:
        operation["requestBody"] = {
            "required": True,
            "content": {"application/json": {"schema": body}},
        }
    return operation

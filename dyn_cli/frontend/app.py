"""The ASGI application: the table of routes, with CORS and the response for unknown routes."""

from functools import partial

from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.frontend.explain.explainer import explain_request
from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.http.errors import render_openai_error
from dyn_cli.frontend.http.middleware import RequestMiddleware
from dyn_cli.frontend.job import FrontendJob
from dyn_cli.frontend.monitoring.routes import MonitoringRoutes
from dyn_cli.frontend.monitoring.status import StatusCollector
from dyn_cli.frontend.openapi import respond_with_openapi
from dyn_cli.frontend.protocols.admin.routes import (
    AdminRoutes,
    LoadAdapterBody,
    UnloadAdapterBody,
    UpdateWeightsBody,
)
from dyn_cli.frontend.protocols.anthropic.request import MessagesBody
from dyn_cli.frontend.protocols.anthropic.response import render_anthropic_error
from dyn_cli.frontend.protocols.anthropic.routes import AnthropicRoutes
from dyn_cli.frontend.protocols.common.handler import ApiHandler
from dyn_cli.frontend.protocols.lmi.response import render_payload_error
from dyn_cli.frontend.protocols.lmi.routes import LmiRoutes
from dyn_cli.frontend.protocols.ollama.request import (
    OllamaChatBody,
    OllamaEmbedBody,
    OllamaGenerateBody,
)
from dyn_cli.frontend.protocols.ollama.response import render_ollama_error
from dyn_cli.frontend.protocols.ollama.routes import FIXES_BY_MISSING_PATH, OllamaRoutes
from dyn_cli.frontend.protocols.openai.request import ChatBody, CompletionBody
from dyn_cli.frontend.protocols.openai.routes import DetokenizeBody, OpenAIRoutes
from dyn_cli.frontend.protocols.pooling.request import (
    ClassifyBody,
    EmbeddingsBody,
    RerankBody,
    ScoreBody,
)
from dyn_cli.frontend.protocols.pooling.routes import PoolingRoutes
from dyn_cli.frontend.protocols.responses.request import ResponsesBody
from dyn_cli.frontend.protocols.responses.routes import ResponsesRoutes
from dyn_cli.frontend.protocols.speech.routes import SpeechRoutes
from dyn_cli.frontend.serving.service import GenerationService
from dyn_cli.ipc.response_store import ResponseStoreClient

_CORS_EXPOSED_HEADERS = (
    "retry-after",
    "x-request-id",
    "x-dyn-worker",
    "x-dyn-dp-rank",
    "x-dyn-expected-cached-tokens",
    "x-dyn-weight-version",
)
_FIXES_BY_MISSING_PATH = FIXES_BY_MISSING_PATH | {
    "/tokenizer_info": "To serve it, start dyn with --enable-tokenizer-info-endpoint"
}


def build_app(
    job: FrontendJob,
    service: GenerationService,
    response_store: ResponseStoreClient,
    status: StatusCollector,
    middleware: RequestMiddleware,
) -> ASGIApp:
    api = ApiHandler(service, job.api)
    admin = AdminRoutes(job.api.admin_key, job.admin_socket, api.validator, service.registry)
    routes = _build_routes(api, admin, response_store, status, middleware)
    fallback = middleware.build_fallback(partial(_reject_unknown_route, routes))

    # Starlette's own router would send its 404 and 405 responses without checking the API key.
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = scope["path"].rstrip("/") or "/"
        for route in routes:
            match, route_scope = route.matches(scope)
            if match is Match.FULL:
                scope.update(route_scope)
                return await route.app(scope, receive, send)
        return await fallback(scope, receive, send)

    if not job.http.allowed_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=job.http.allowed_origins,
        allow_methods=job.http.allowed_methods,
        allow_headers=job.http.allowed_headers,
        allow_credentials=job.http.allow_credentials,
        expose_headers=_CORS_EXPOSED_HEADERS,
    )


def _build_routes(
    api: ApiHandler,
    admin: AdminRoutes,
    response_store: ResponseStoreClient,
    status: StatusCollector,
    middleware: RequestMiddleware,
) -> list[Route]:
    openai, anthropic = OpenAIRoutes(api), AnthropicRoutes(api)
    responses = ResponsesRoutes(api, response_store)
    lmi, monitoring = LmiRoutes(api), MonitoringRoutes(api.service.registry, status)
    pooling, speech, ollama = PoolingRoutes(api), SpeechRoutes(api), OllamaRoutes(api)
    route = middleware.build_route
    anthropic_route = partial(route, render_error=render_anthropic_error)
    admin_route = partial(route, public=True)  # These check a key of their own.
    lmi_route = partial(route, render_error=render_payload_error)
    ollama_route = partial(route, render_error=render_ollama_error)
    routes = [
        route("POST", "/v1/chat/completions", openai.create_chat_completion, ChatBody),
        route("POST", "/v1/completions", openai.create_completion, CompletionBody),
        route("POST", "/v1/responses", responses.create_response, ResponsesBody),
        route("POST", "/v1/responses/input_tokens", responses.count_input_tokens),
        route("POST", "/v1/responses/compact", responses.reject_compaction),
        route("GET", "/v1/responses/{id}", responses.get_response),
        route("DELETE", "/v1/responses/{id}", responses.delete_response),
        route("GET", "/v1/responses/{id}/input_items", responses.list_input_items),
        anthropic_route("POST", "/v1/messages", anthropic.create_message, MessagesBody),
        anthropic_route("POST", "/v1/messages/count_tokens", anthropic.count_tokens),
        lmi_route("POST", "/invocations", lmi.invoke),
        lmi_route("POST", "/predictions/{name:path}", lmi.invoke),
        route("POST", "/v1/embeddings", pooling.create_embeddings, EmbeddingsBody),
        route("POST", "/v1/rerank", pooling.rerank, RerankBody),
        route("POST", "/v2/rerank", pooling.rerank, RerankBody),
        route("POST", "/rerank", pooling.rerank, RerankBody),
        route("POST", "/v1/score", pooling.score, ScoreBody),
        route("POST", "/score", pooling.score, ScoreBody),
        route("POST", "/classify", pooling.classify, ClassifyBody),
        route("POST", "/v1/audio/transcriptions", speech.transcribe),
        route("POST", "/v1/audio/translations", speech.translate),
        ollama_route("POST", "/api/chat", ollama.chat, OllamaChatBody),
        ollama_route("POST", "/api/generate", ollama.generate, OllamaGenerateBody),
        ollama_route("POST", "/api/embed", ollama.embed, OllamaEmbedBody),
        ollama_route("POST", "/api/embeddings", ollama.embed_prompt),
        ollama_route("POST", "/api/show", ollama.show_model),
        ollama_route("GET", "/api/tags", ollama.list_models),
        ollama_route("GET", "/api/ps", ollama.list_loaded_models),
        ollama_route("GET", "/api/version", ollama.get_version),
        route("GET", "/", monitoring.check_liveness),  # the `ollama` command asks this first
        route("GET", "/v1/models", openai.list_models),
        route("GET", "/v1/models/{name:path}", openai.get_model),
        route("POST", "/tokenize", openai.tokenize),
        route("POST", "/detokenize", openai.detokenize, DetokenizeBody),
        admin_route("POST", "/reset_prefix_cache", admin.reset_prefix_cache),
        admin_route("POST", "/v1/load_lora_adapter", admin.load_adapter, LoadAdapterBody),
        admin_route("POST", "/v1/unload_lora_adapter", admin.unload_adapter, UnloadAdapterBody),
        admin_route("POST", "/update_weights_from_disk", admin.update_weights, UpdateWeightsBody),
        route("GET", "/health", monitoring.check_health, public=True),
        lmi_route("GET POST", "/ping", monitoring.check_health, public=True),
        route("GET", "/live", monitoring.check_liveness, public=True),
        route("GET", "/metrics", monitoring.get_metrics),
        route("GET", "/version", monitoring.get_version),
        route("GET", "/load", monitoring.get_load),
        route("GET", "/dyn/status", monitoring.get_status),
        route("POST", "/dyn/explain", partial(explain_request, responses, status.routing_policy)),
    ]
    if api.settings.enable_tokenizer_info_endpoint:
        routes.append(route("GET", "/tokenizer_info", openai.get_tokenizer_info))
    routes.append(route("GET", "/openapi.json", partial(respond_with_openapi, routes)))
    return routes


async def _reject_unknown_route(routes: list[Route], http: HttpContext) -> None:
    """Respond with 404 and the known routes, or with 405 if only the method is wrong."""
    known = ", ".join(f"{min(route.methods or ())} {route.path_format}" for route in routes)
    asked = f"{http.scope['method']} {http.scope['path'][:200]}"
    status, fix = 404, _FIXES_BY_MISSING_PATH.get(http.scope["path"], f"dyn serves {known}")
    same_path = [route for route in routes if route.matches(http.scope)[0] is Match.PARTIAL]
    if same_path:
        exact = [route for route in same_path if route.path == http.scope["path"]]
        methods = sorted({method for route in exact or same_path for method in route.methods or ()})
        status, fix = 405, f"Use {' or '.join(methods)} for this path"
        http.response_headers["allow"] = ", ".join(methods)
    is_ollama = http.scope["path"].startswith("/api/")
    render_error = render_ollama_error if is_ollama else render_openai_error
    _, body = render_error(InvalidRequest(f"There is no route {asked}. {fix}."))
    await http.respond(body, status)

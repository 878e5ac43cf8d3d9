"""The table of routes."""

from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.http.errors import openai_error
from dyn_cli.frontend.http.middleware import Gate
from dyn_cli.frontend.job import FrontendJob
from dyn_cli.frontend.monitoring.collector import StatusCollector
from dyn_cli.frontend.monitoring.explain import explain
from dyn_cli.frontend.protocols.anthropic import routes as anthropic
from dyn_cli.frontend.protocols.anthropic.response import show_error as anthropic_error
from dyn_cli.frontend.protocols.common.fields import FieldValidator
from dyn_cli.frontend.protocols.lmi.response import show_payload_error
from dyn_cli.frontend.protocols.lmi.routes import LmiRoutes
from dyn_cli.frontend.protocols.openai.routes import OpenAIRoutes
from dyn_cli.frontend.protocols.responses import routes as responses
from dyn_cli.frontend.serving.service import GenerationService


def build_app(job: FrontendJob, overview: StatusCollector, gate: Gate) -> ASGIApp:
    fleet, metrics = overview.fleet, overview.metrics

    async def health(exchange: HttpContext) -> None:
        fleet.check_health()
        await exchange.respond({"status": "ready"})

    async def live(exchange: HttpContext) -> None:
        await exchange.respond({"status": "live"})

    async def prometheus(exchange: HttpContext) -> None:
        await exchange.respond_bytes(await overview.exposition(), CONTENT_TYPE_LATEST)

    async def tree_status(exchange: HttpContext) -> None:
        await exchange.respond(await overview.status())

    answering = GenerationService(
        fleet, metrics, FieldValidator(strict=job.api.strict_fields), job.api
    )
    openai = OpenAIRoutes(answering)
    invoke = LmiRoutes(answering, openai, job.api).invoke
    for_anthropic = partial(gate.route, "POST", errors=anthropic_error)
    for_lmi = partial(gate.route, "POST", errors=show_payload_error)
    routes = [
        gate.route("POST", "/v1/chat/completions", openai.chat),
        gate.route("POST", "/v1/completions", openai.completions),
        gate.route("POST", "/v1/responses", partial(responses.create, answering)),
        gate.route(
            "POST", "/v1/responses/input_tokens", partial(responses.input_tokens, answering)
        ),
        for_anthropic("/v1/messages", partial(anthropic.create, answering)),
        for_anthropic("/v1/messages/count_tokens", partial(anthropic.count_tokens, answering)),
        for_lmi("/invocations", invoke),
        for_lmi("/predictions/{name:path}", invoke),
        gate.route("GET", "/v1/models", openai.models),
        gate.route("GET", "/v1/models/{name:path}", openai.model),
        gate.route("POST", "/tokenize", openai.tokenize),
        gate.route("POST", "/detokenize", openai.detokenize),
        gate.route("GET", "/health", health, public=True),
        gate.route("GET POST", "/ping", health, public=True, errors=show_payload_error),
        gate.route("GET", "/live", live, public=True),
        gate.route("GET", "/metrics", prometheus),
        gate.route("GET", "/dyn/status", tree_status),
        gate.route("POST", "/dyn/explain", partial(explain, answering, job.router)),
    ]
    if job.api.enable_tokenizer_info_endpoint:
        routes.append(gate.route("GET", "/tokenizer_info", openai.tokenizer_info))

    async def no_route(exchange: HttpContext) -> None:
        known = ", ".join(f"{min(route.methods or ())} {route.path_format}" for route in routes)
        asked = f"{exchange.scope['method']} {exchange.scope['path'][:200]}"
        _, body = openai_error(InvalidRequest(f"There is no route {asked}. dyn serves {known}."))
        status = 404
        for route in routes:
            if route.matches(exchange.scope)[0] is Match.PARTIAL:
                status, exchange.headers["allow"] = 405, ", ".join(sorted(route.methods or ()))
        await exchange.respond(body, status)

    fallback = gate.fallback(no_route)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        """Starlette's own router answers for itself, without asking for the key."""
        scope["path"] = scope["path"].rstrip("/") or "/"
        for route in routes:
            match, found = route.matches(scope)
            if match is Match.FULL:
                scope.update(found)
                return await route.app(scope, receive, send)
        return await fallback(scope, receive, send)

    if job.http.allowed_origins:
        return CORSMiddleware(
            app,
            allow_origins=job.http.allowed_origins,
            allow_methods=job.http.allowed_methods,
            allow_headers=job.http.allowed_headers,
            allow_credentials=job.http.allow_credentials,
            expose_headers=(
                "retry-after",
                "x-request-id",
                "x-dyn-worker",
                "x-dyn-dp-rank",
                "x-dyn-expected-cached-tokens",
            ),
        )
    return app

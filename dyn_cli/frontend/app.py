"""The table of routes."""

from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.frontend.answering import Answering
from dyn_cli.frontend.anthropic import routes as anthropic
from dyn_cli.frontend.anthropic.writer import show_error as anthropic_error
from dyn_cli.frontend.explain import explain
from dyn_cli.frontend.fields import Screen
from dyn_cli.frontend.fleet import Fleet
from dyn_cli.frontend.http.errors import openai_error
from dyn_cli.frontend.http.exchange import Exchange
from dyn_cli.frontend.http.gate import Gate
from dyn_cli.frontend.job import FrontendJob
from dyn_cli.frontend.lmi.routes import LmiRoutes
from dyn_cli.frontend.lmi.writer import show_payload_error
from dyn_cli.frontend.metrics import Metrics
from dyn_cli.frontend.openai.routes import OpenAIRoutes
from dyn_cli.frontend.responses import routes as responses
from dyn_cli.frontend.status import status


def build_app(job: FrontendJob, fleet: Fleet, metrics: Metrics, gate: Gate) -> Starlette:
    async def health(exchange: Exchange) -> None:
        fleet.servable()
        await exchange.respond({"status": "ready"})

    async def live(exchange: Exchange) -> None:
        await exchange.respond({"status": "live"})

    async def prometheus(exchange: Exchange) -> None:
        await exchange.respond_bytes(metrics.render(), CONTENT_TYPE_LATEST)

    async def tree_status(exchange: Exchange) -> None:
        await exchange.respond(status(fleet, job.router))

    answering = Answering(fleet, metrics, Screen(strict=job.dialects.strict_fields))
    openai = OpenAIRoutes(answering)
    invoke = LmiRoutes(answering, openai, job.dialects).invoke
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

    async def no_route(request: Request, error: Exception) -> JSONResponse:
        assert isinstance(error, HTTPException)
        known = ", ".join(f"{min(route.methods or ())} {route.path_format}" for route in routes)
        message = f"There is no route {request.method} {request.url.path}. dyn serves {known}."
        _, body = openai_error(InvalidRequest(message))
        return JSONResponse(body, error.status_code, error.headers)

    app = Starlette(routes=routes, exception_handlers={HTTPException: no_route})
    if job.http.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=job.http.allowed_origins,
            allow_methods=job.http.allowed_methods,
            allow_headers=job.http.allowed_headers,
            allow_credentials=job.http.allow_credentials,
            expose_headers=(
                "x-request-id",
                "x-dyn-worker",
                "x-dyn-dp-rank",
                "x-dyn-expected-cached-tokens",
            ),
        )
    return app

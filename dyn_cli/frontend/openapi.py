"""The body of /openapi.json: the server's routes, with the schemas of their request bodies."""

import asyncio
import re
from collections.abc import Sequence

import msgspec
from starlette.routing import Route

from dyn_cli import __version__
from dyn_cli.core.request import Sampling
from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.http.middleware import HttpEndpoint
from dyn_cli.frontend.protocols.anthropic.request import MessagesBody
from dyn_cli.frontend.protocols.common.request import SAMPLING_FIELDS
from dyn_cli.frontend.protocols.openai.request import ChatBody, CompletionBody
from dyn_cli.frontend.protocols.responses.request import ResponsesBody
from dyn_cli.frontend.validation import Json

# A schema is named after its class, which may be private.
_PRIVATE_SCHEMA_NAME = re.compile(rb'(?<=["/])_(?=[A-Z])')


async def respond_with_openapi(routes: Sequence[Route], http: HttpContext) -> None:
    document = msgspec.json.encode(await asyncio.to_thread(_build_document, routes))
    await http.respond_bytes(_PRIVATE_SCHEMA_NAME.sub(b"", document), "application/json")


def _build_document(routes: Sequence[Route]) -> Json:
    endpoints = [route.app for route in routes if isinstance(route.app, HttpEndpoint)]
    classes = {endpoint.path: endpoint.body for endpoint in endpoints if endpoint.body}
    references, schemas = msgspec.json.schema_components(
        classes.values(), ref_template="#/components/schemas/{name}"
    )
    # These fields are validated only once the model is known, so the bodies' classes lack them.
    sampling = msgspec.json.schema(Sampling)["$defs"]["Sampling"]["properties"]
    for kind in (ChatBody, CompletionBody, ResponsesBody, MessagesBody):
        for name in sorted(SAMPLING_FIELDS):
            schema = {key: value for key, value in sampling[name].items() if key != "default"}
            schemas[kind.__name__]["properties"].setdefault(name, schema)
    bodies = dict(zip(classes, references, strict=True))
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

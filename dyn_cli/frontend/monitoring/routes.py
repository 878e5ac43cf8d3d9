"""The handlers of /health, /live, /metrics, /dyn/status and /dyn/explain."""

from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_LATEST

from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.monitoring.explain import explain_routing
from dyn_cli.frontend.monitoring.status import StatusCollector
from dyn_cli.frontend.protocols.common.handler import ApiHandler, build_request_context
from dyn_cli.frontend.protocols.openai.request import parse_chat_request, parse_completion_request


@dataclass(frozen=True, slots=True)
class MonitoringRoutes:
    """The handlers that report on the server and generate nothing."""

    api: ApiHandler
    status: StatusCollector

    async def check_health(self, http: HttpContext) -> None:
        self.api.service.registry.check_health()
        await http.respond({"status": "ready"})

    async def check_liveness(self, http: HttpContext) -> None:
        await http.respond({"status": "live"})

    async def get_metrics(self, http: HttpContext) -> None:
        await http.respond_bytes(await self.status.collect_metrics(), CONTENT_TYPE_LATEST)

    async def get_status(self, http: HttpContext) -> None:
        await http.respond(await self.status.collect_status())

    async def explain(self, http: HttpContext) -> None:
        """Show how the chat completion or completion request in the body would be routed."""
        fields = await http.read_json()
        if "prompt" in fields:
            _, request = await self.api.parse(http, parse_completion_request, fields)
        else:
            _, request = await self.api.parse(http, parse_chat_request, fields)
        context, policy = build_request_context(http), self.status.routing_policy
        await http.respond(await explain_routing(self.api.service, request, context, policy))

"""The handlers of /health, /live, /metrics, /dyn/status and /dyn/explain."""

from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_LATEST

from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.monitoring.explain import RequestExplainer
from dyn_cli.frontend.monitoring.status import StatusCollector
from dyn_cli.frontend.protocols.responses.routes import ResponsesRoutes


@dataclass(frozen=True, slots=True)
class MonitoringRoutes:
    """The handlers that report on the server and generate nothing."""

    responses: ResponsesRoutes
    """/dyn/explain reads stored conversations as the Responses API does."""
    status: StatusCollector

    async def check_health(self, http: HttpContext) -> None:
        self.responses.api.service.registry.check_health()
        await http.respond({"status": "ready"})

    async def check_liveness(self, http: HttpContext) -> None:
        await http.respond({"status": "live"})

    async def get_metrics(self, http: HttpContext) -> None:
        await http.respond_bytes(await self.status.collect_metrics(), CONTENT_TYPE_LATEST)

    async def get_status(self, http: HttpContext) -> None:
        await http.respond(await self.status.collect_status())

    async def explain(self, http: HttpContext) -> None:
        explainer = RequestExplainer(self.responses, http, self.status.routing_policy)
        await http.respond(await explainer.explain(await http.read_json()))

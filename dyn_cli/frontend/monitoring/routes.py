"""The handlers of /health, /live, /metrics, /version, /load and /dyn/status."""

from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_LATEST

from dyn_cli import __version__
from dyn_cli.core.errors import ServiceUnavailable, UnknownModel
from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.models.registry import ModelRegistry
from dyn_cli.frontend.monitoring.status import StatusCollector
from dyn_cli.frontend.validation import Json


@dataclass(frozen=True, slots=True)
class MonitoringRoutes:
    """The handlers that report on the server and generate nothing."""

    registry: ModelRegistry
    status: StatusCollector

    async def check_health(self, http: HttpContext) -> None:
        """Respond with 200 if the model in the query, or else any model, could start a request."""
        registry, name = self.registry, http.read_query().get("model")
        registry.check_health()
        body: Json = {"status": "ready"}
        if name is not None:
            try:
                state = registry.find(name).state
            except UnknownModel:
                if http.is_authenticated:
                    raise
                raise UnknownModel("That model is not served here.", "model") from None
            is_loading = registry.find(name).is_loadable and state != "unavailable"
            if not (state in ("ready", "degraded") or is_loading):
                raise ServiceUnavailable(f"That model is {state}. /dyn/status shows its workers.")
            body["status"] = state
        elif http.is_authenticated:  # this route is public, and the models' names are not
            body["models"] = {m.card.name: m.state for m in registry.models if not m.is_abandoned}
        await http.respond(body)

    async def check_liveness(self, http: HttpContext) -> None:
        await http.respond({"status": "live"})

    async def get_metrics(self, http: HttpContext) -> None:
        await http.respond_bytes(await self.status.collect_metrics(), CONTENT_TYPE_LATEST)

    async def get_version(self, http: HttpContext) -> None:
        models = self.registry.models
        engines = {e.backend: e.version for model in models for e in model.roster.known_engines}
        await http.respond({"version": __version__, "engines": engines})

    async def get_load(self, http: HttpContext) -> None:
        """Respond with the number of open sequences of all frontends, under vLLM's key."""
        status = await self.status.collect_status()
        await http.respond({"server_load": sum(m.demand.open_requests for m in status.models)})

    async def get_status(self, http: HttpContext) -> None:
        await http.respond(await self.status.collect_status())

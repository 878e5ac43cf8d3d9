"""The ranks that may take a request, and the cached blocks that it may reuse there."""

import secrets
from collections.abc import Sequence

from dyn_cli.core.blocks import CacheIdentity
from dyn_cli.core.errors import (
    InvalidRequest,
    ServiceUnavailable,
)
from dyn_cli.core.media import MediaSpan
from dyn_cli.core.request import Request
from dyn_cli.core.routing import RouteTarget
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.serving.request import RoutingPin


def filter_targets(model: ServedModel, pin: RoutingPin, adapter: str | None) -> list[RouteTarget]:
    """Return the ready ranks that may take a request with this pin and LoRA adapter.

    The list is empty while the suitable workers are down. Raises if none of them will come back.
    """
    if model.is_abandoned:
        raise ServiceUnavailable(
            f"{model.card.name} is no longer served: its last worker has left."
        )
    if pin.worker is None and pin.dp_rank is None and adapter is None and model.roster.usable:
        return model.roster.ready_targets
    if pin.worker is not None and pin.worker not in model.workers:
        raise InvalidRequest(
            f"There is no worker {pin.worker!r}. Use one of: {', '.join(model.workers)}.",
            "dyn.worker",
        )
    if pin.worker is not None and model.workers[pin.worker].role == "prefill":
        raise InvalidRequest(
            f"{pin.worker} is a prefill worker, which generates nothing. Pin another.", "dyn.worker"
        )
    workers = [worker for worker in model.roster.usable if pin.worker in (None, worker.id)]
    if not workers and model.on_demand and model.is_loadable:
        if model.on_demand.failure:
            raise ServiceUnavailable(
                f"{model.card.name} failed to load: {model.on_demand.failure} See the server's log."
            )
        return []
    if not workers:
        raise ServiceUnavailable(
            f"{pin.worker or 'Every worker'} is unable to serve, because it has not started or "
            "has crashed too often to be restarted. See /dyn/status and the server's log."
        )
    if adapter is not None:
        workers = [w for w in workers if w.engine and adapter in w.engine.adapters]
        if not workers:
            raise ServiceUnavailable(
                f"No worker that could take this request has the LoRA adapter {adapter}."
            )
    targets = [target for w in workers if w.state == "ready" for target in w.targets]
    if pin.dp_rank is None:
        return targets
    num_ranks = max(w.engine.dp_size for w in workers if w.engine)
    if not 0 <= pin.dp_rank < num_ranks:
        raise InvalidRequest(f"dyn.dp_rank must be from 0 to {num_ranks - 1}.", "dyn.dp_rank")
    return [target for target in targets if target.dp_rank == pin.dp_rank]


def build_cache_identity(request: Request, media: Sequence[MediaSpan]) -> CacheIdentity:
    """Return what decides, beside its tokens, which cached blocks a request can reuse."""
    if request.sampling.prompt_logprobs is not None:
        # Engines bypass the prefix cache for prompt logprobs, so nothing may match.
        return CacheIdentity(secrets.token_hex(16))
    return CacheIdentity(request.cache_salt, request.adapter, media)


def is_restricted(model: ServedModel, pin: RoutingPin, adapter: str | None) -> bool:
    """Return whether the pin or the adapter rules out any of the model's ready ranks."""
    if pin.worker is None and pin.dp_rank is None and adapter is None:
        return False
    return len(filter_targets(model, pin, adapter)) < len(filter_targets(model, RoutingPin(), None))

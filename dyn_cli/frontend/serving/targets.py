"""What comes before the router: which targets may take a request, and which blocks it may use."""

import secrets

from dyn_cli.core.blocks import BlockHash, root_hash
from dyn_cli.core.errors import InvalidRequest, ServiceUnavailable
from dyn_cli.core.request import Request
from dyn_cli.core.routing import RouteTarget
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.serving.request import Pin


def filter_targets(model: ServedModel, pin: Pin, adapter: str | None) -> list[RouteTarget]:
    """Empty while those that could take the request are down. Raises if none will come back."""
    if model.is_abandoned:
        raise ServiceUnavailable(
            f"{model.card.name} is no longer served: its last worker has left."
        )
    if pin.worker is not None and pin.worker not in model.workers:
        raise InvalidRequest(
            f"There is no worker {pin.worker!r}. Use one of: {', '.join(model.workers)}.",
            "dyn.worker",
        )
    workers = [worker for worker in model.able_workers if pin.worker in (None, worker.id)]
    if not workers:
        raise ServiceUnavailable(
            f"{pin.worker or 'Every worker'} is unable to serve. See /dyn/status."
        )
    if adapter is not None:
        workers = [w for w in workers if w.engine and adapter in w.engine.adapters]
        if not workers:
            raise ServiceUnavailable(f"No worker that could take this request holds {adapter}.")
    targets = [target for w in workers if w.state == "ready" for target in w.targets]
    if pin.dp_rank is None:
        return targets
    ranks = max(w.engine.dp_size for w in workers if w.engine)
    if not 0 <= pin.dp_rank < ranks:
        raise InvalidRequest(f"dyn.dp_rank must be from 0 to {ranks - 1}.", "dyn.dp_rank")
    return [target for target in targets if target.dp_rank == pin.dp_rank]


def is_narrowed(model: ServedModel, pin: Pin, adapter: str | None) -> bool:
    """Whether the router had less than the whole fleet to choose from."""
    if pin.worker is None and pin.dp_rank is None and adapter is None:
        return False
    return len(filter_targets(model, pin, adapter)) < len(filter_targets(model, Pin(), None))


def cache_root(request: Request) -> BlockHash:
    if request.sampling.prompt_logprobs is not None:  # engines compute such a prompt whole
        return root_hash(secrets.token_hex(16))
    return root_hash(request.cache_salt, request.adapter)

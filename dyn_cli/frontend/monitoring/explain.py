"""/dyn/explain: how a request would be routed. Nothing is generated or booked."""

from typing import Any

from msgspec.structs import asdict

from dyn_cli.core.errors import InvalidRequest, ServiceUnavailable
from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.protocols.openai.request import ChatBody, TextBody, read_body, to_completion
from dyn_cli.frontend.serving.limits import check_counts
from dyn_cli.frontend.serving.request import build_sequences
from dyn_cli.frontend.serving.service import GenerationService
from dyn_cli.frontend.serving.targets import cache_root, filter_targets
from dyn_cli.router.indexer import PRICES
from dyn_cli.router.router import KvRouter, RouteCandidate


async def explain(answering: GenerationService, policy: str, exchange: HttpContext) -> None:
    fields = await exchange.json()
    kind: type[TextBody | ChatBody] = TextBody if "prompt" in fields else ChatBody
    body = await exchange.digest(read_body, fields, kind, answering.screen)
    completion = await exchange.digest(to_completion, body, fields, answering.settings)
    check_counts(completion, exchange.limits)
    if len(completion.sources) > 1:
        raise InvalidRequest("Send one prompt at a time.", "prompt")
    model = answering.fleet.find(completion.model)
    ((request, *_),) = await build_sequences(completion, model, exchange.id, exchange.body_bytes)
    prompt = await model.preprocessing.decode(request.token_ids)

    router, root = model.router, cache_root(request)
    if not (targets := filter_targets(model, completion.pin, request.adapter)):
        raise ServiceUnavailable("The workers that could take this request are restarting.")
    await exchange.respond(
        {
            "prompt": prompt,
            "prompt_tokens": len(request.token_ids),
            "router": policy,
            "chosen": router.choose(targets, request.token_ids, root).target._asdict(),
            "ranks": [
                _rank(router, q) for q in router.score_targets(targets, request.token_ids, root)
            ],
        }
    )


def _rank(router: KvRouter, quote: RouteCandidate) -> dict[str, Any]:
    standing = router.get_stats(quote.target)
    return {
        **quote.target._asdict(),
        "cost": round(quote.cost, 1),
        "cached_tokens": quote.cached_tokens,
        "overlap_tokens": _by_source(quote),
        "load": asdict(standing.load + standing.others),
        "free_tokens": standing.free_tokens,
        "recent_requests": standing.recent_requests,
        "recent_prefill_tokens": standing.recent_prefill_tokens,
    }


def _by_source(quote: RouteCandidate) -> dict[str, int]:
    """What each source adds to the faster ones, so that the parts sum to `cached_tokens`."""
    parts: dict[str, int] = {}
    reached = 0
    for source in PRICES:
        parts[source] = max(0, quote.reach.get(source, 0) - reached)
        reached += parts[source]
    return parts

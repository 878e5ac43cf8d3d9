"""The body of /dyn/explain, which shows how a request would be routed."""

from msgspec.structs import asdict

from dyn_cli.core.errors import InvalidRequest, ServiceUnavailable
from dyn_cli.frontend.serving.dispatcher import compute_root_hash, filter_targets
from dyn_cli.frontend.serving.input_processor import build_sequences
from dyn_cli.frontend.serving.limits import check_counts
from dyn_cli.frontend.serving.request import GenerationRequest, RequestContext
from dyn_cli.frontend.serving.service import GenerationService
from dyn_cli.frontend.validation import Json
from dyn_cli.router.indexer import SOURCE_COSTS
from dyn_cli.router.router import KvRouter, RouteCandidate


async def explain_routing(
    service: GenerationService, request: GenerationRequest, context: RequestContext, policy: str
) -> Json:
    """Return the router's choice and every rank's score, without generating or reserving load."""
    check_counts(request, service.limits)
    if len(request.sources) > 1:
        raise InvalidRequest("/dyn/explain takes one prompt at a time.", "prompt")
    model = service.registry.find(request.model)
    sequence = (await build_sequences(request, model, context))[0][0]
    token_ids = sequence.token_ids
    prompt = await model.preprocessor.decode(token_ids)

    targets = filter_targets(model, request.pin, sequence.adapter)
    if not targets:
        raise ServiceUnavailable("The workers that could take this request are restarting.")
    router, root = model.router, compute_root_hash(sequence)
    candidates = router.score_targets(targets, token_ids, root)
    return {
        "prompt": prompt,
        "prompt_tokens": len(token_ids),
        "router": policy,
        "chosen": router.choose(targets, token_ids, root).target._asdict(),
        "ranks": [_describe_candidate(router, candidate) for candidate in candidates],
    }


def _describe_candidate(router: KvRouter, candidate: RouteCandidate) -> Json:
    stats = router.get_stats(candidate.target)
    return {
        **candidate.target._asdict(),
        "cost": round(candidate.cost, 1),
        "cached_tokens": candidate.cached_tokens,
        "overlap_tokens": _split_overlap_by_source(candidate),
        "load": asdict(stats.load + stats.other_load),
        "free_tokens": stats.free_tokens,
        "recent_requests": stats.recent_requests,
        "recent_prefill_tokens": stats.recent_prefill_tokens,
    }


def _split_overlap_by_source(candidate: RouteCandidate) -> dict[str, int]:
    """Return the tokens that each cache source adds to the faster ones. They sum to the hit."""
    overlap: dict[str, int] = {}
    covered = 0
    for source in SOURCE_COSTS:
        overlap[source] = max(0, candidate.matched_tokens.get(source, 0) - covered)
        covered += overlap[source]
    return overlap

"""The handler of /dyn/explain, and the part of its response that explains the routing."""

from functools import partial

from msgspec import Struct
from msgspec.structs import asdict, replace

from dyn_cli.core.errors import InvalidRequest, RequestError, ServiceUnavailable
from dyn_cli.frontend.explain.cache_miss import TokenizedBody, compare_requests
from dyn_cli.frontend.explain.request_bodies import ApiName, detect_api, parse_body
from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.protocols.common.handler import build_request_context
from dyn_cli.frontend.protocols.responses.routes import ResponsesRoutes
from dyn_cli.frontend.serving.input_processor import build_sequences
from dyn_cli.frontend.serving.limits import check_counts
from dyn_cli.frontend.serving.request import PreparedSequence, RoutingPin
from dyn_cli.frontend.serving.targets import build_cache_identity, filter_targets
from dyn_cli.frontend.serving.versions import narrow_to_version
from dyn_cli.frontend.validation import Json, convert_fields, drop_nulls
from dyn_cli.router.indexer import SOURCE_COSTS, BlockSource
from dyn_cli.router.router import KvRouter, RouteCandidate
from dyn_cli.router.split import SplitReason

_SPLIT_REASONS: dict[SplitReason, str] = {
    "required": "The decode worker's engine cannot compute a prompt itself.",
    "long": "The decode worker lacks {missing} tokens, and --dyn-min-split-tokens is {limit}.",
    "short": "The decode worker lacks {missing} tokens, and --dyn-min-split-tokens is {limit}.",
    "busy": "The decode worker computes the prompt much sooner than any prefill worker would.",
    "absent": "No prefill worker that suits the decode worker is ready.",
    "oversized": "The prompt's KV is too large for the host tiers. Raise --dyn-kv-host-size.",
    "unsupported": "Prompt logprobs need the decode worker to compute the prompt.",
}


class _BodyPair(Struct, forbid_unknown_fields=True):
    """The body of a /dyn/explain request that compares two requests."""

    earlier: Json
    later: Json
    api: ApiName | None = None


async def explain_request(
    responses: ResponsesRoutes, routing_policy: str, http: HttpContext
) -> None:
    """Handle /dyn/explain, which reads stored conversations as the Responses API does."""
    explainer = RequestExplainer(responses, http, routing_policy)
    await http.respond(await explainer.explain(await http.read_json()))


class RequestExplainer:
    """Answers one /dyn/explain request, without generating anything or reserving any load."""

    def __init__(self, responses: ResponsesRoutes, http: HttpContext, routing_policy: str) -> None:
        self._responses = responses
        self._api = responses.api
        self._http = http
        self._context = build_request_context(http)
        self._routing_policy = routing_policy

    async def explain(self, fields: Json) -> Json:
        """Explain the request in `fields`, or compare the two under `earlier` and `later`."""
        if not fields.keys() & {"earlier", "later"}:
            return self._explain_routing(await self._tokenize(detect_api(fields) or "chat", fields))
        pair = convert_fields(fields, _BodyPair)
        earlier_api, later_api = detect_api(pair.earlier), detect_api(pair.later)
        # A conversation's first request may have nothing yet that only one API has.
        default: ApiName = "messages" if "messages" in (earlier_api, later_api) else "chat"
        earlier_api, later_api = (
            pair.api or earlier_api or default,
            pair.api or later_api or default,
        )
        earlier = await self._tokenize_side("earlier", earlier_api, pair.earlier)
        later = await self._tokenize_side("later", later_api, pair.later)
        tokenize = partial(self._get_token_ids, later_api)
        comparison = await compare_requests(self._http, earlier, later, tokenize)
        return self._explain_routing(later) | {"comparison": comparison}

    async def _tokenize_side(self, side: str, api_name: ApiName, body: Json) -> TokenizedBody:
        try:
            return await self._tokenize(api_name, drop_nulls(body))
        except RequestError as error:
            message = f"The {side} request, read as the {api_name} API, would fail: {error}"
            raise InvalidRequest(message, ".".join(filter(None, [side, error.param]))) from error

    async def _tokenize(self, api_name: ApiName, body: Json) -> TokenizedBody:
        model, prepared, pin = await self._build_sequence(api_name, body)
        sequence = replace(prepared.request, token_ids=prepared.prompt_ids.tolist())
        text = await model.preprocessor.decode(sequence.token_ids)
        return TokenizedBody(body, api_name, model, sequence, pin, text, prepared.media_spans)

    async def _get_token_ids(self, api_name: ApiName, body: Json) -> list[int]:
        _, prepared, _ = await self._build_sequence(api_name, body)
        return prepared.prompt_ids.tolist()

    async def _build_sequence(
        self, api_name: ApiName, body: Json
    ) -> tuple[ServedModel, PreparedSequence, RoutingPin]:
        request = await parse_body(self._responses, self._http, api_name, body)
        check_counts(request, self._api.service.limits)
        if len(request.sources) > 1:
            raise InvalidRequest("/dyn/explain takes one prompt at a time.", "prompt")
        model = self._api.service.registry.find_for("generate", request.model)
        encoder = self._api.service.encoders[model]
        sequences = await build_sequences(request, encoder, self._context)
        return model, sequences[0][0], request.pin

    def _explain_routing(self, request: TokenizedBody) -> Json:
        """Return the router's choice and every rank's score."""
        sequence, router = request.sequence, request.model.router
        planner = self._api.service.dispatchers[request.model].split_planner
        targets = filter_targets(request.model, request.pin, sequence.adapter)
        targets = planner.remove_stranded(targets, sequence.adapter)
        if not targets:
            raise ServiceUnavailable(
                "The workers that could take this request are restarting, or the model is asleep."
            )
        version, targets = narrow_to_version(request.model, targets, sequence.adapter, None)
        token_ids = sequence.token_ids
        identity = build_cache_identity(version.apply(sequence), request.media)
        candidates = router.score_targets(targets, token_ids, identity)
        chosen = router.choose(targets, token_ids, identity)
        explanation: Json = {
            "prompt": request.text,
            "prompt_tokens": len(token_ids),
            "router": self._routing_policy,
            "chosen": chosen.target._asdict(),
            "ranks": [_describe_candidate(router, candidate) for candidate in candidates],
        }
        if request.model.workers[chosen.target.worker].role == "decode":
            prefill, reason = planner.decide(sequence, token_ids, identity, chosen)
            explanation["split"] = {
                "prefill": _describe_candidate(router, prefill) if prefill else None,
                "reason": reason,
                "explanation": _SPLIT_REASONS[reason].format(
                    missing=chosen.missing_tokens, limit=planner.min_tokens
                ),
            }
        return explanation


def _describe_candidate(router: KvRouter, candidate: RouteCandidate) -> Json:
    stats = router.get_stats(candidate.target)
    return {
        **candidate.target._asdict(),
        "cost": round(candidate.cost, 1),
        "cached_tokens": candidate.cached_tokens,
        "overlap_tokens": _split_overlap_by_source(candidate),
        "peer": candidate.peer._asdict() if candidate.peer else None,
        "load": asdict(stats.total_load),
        "free_tokens": stats.free_tokens,
        "recent_requests": stats.recent_requests,
        "recent_prefill_tokens": stats.recent_prefill_tokens,
    }


def _split_overlap_by_source(candidate: RouteCandidate) -> dict[str, int]:
    """Return the tokens that each cache source adds to the faster ones. They sum to the hit."""
    overlap: dict[str, int] = {}
    covered = 0
    sources: list[BlockSource] = [*SOURCE_COSTS, "peer"] if candidate.peer else [*SOURCE_COSTS]
    for source in sources:
        overlap[source] = max(0, candidate.matched_tokens.get(source, 0) - covered)
        covered += overlap[source]
    return overlap

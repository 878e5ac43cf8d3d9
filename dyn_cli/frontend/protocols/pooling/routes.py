"""The handlers of /v1/embeddings, /v1/rerank, /score and /classify."""

import base64
import math
import operator
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.protocols.common.embeddings import MAX_INLINE_VALUES, shorten_embedding
from dyn_cli.frontend.protocols.common.handler import ApiHandler, build_request_context
from dyn_cli.frontend.protocols.pooling.request import (
    Body,
    ClassifyBody,
    EmbeddingsBody,
    PoolingBody,
    RerankBody,
    ScoreBody,
    parse_body,
)
from dyn_cli.frontend.serving.pooling import PoolingInput, PoolingRequest
from dyn_cli.frontend.threads import run_by_size
from dyn_cli.frontend.validation import Json, check_count


@dataclass(frozen=True, slots=True)
class PoolingRoutes:
    """The handlers of the routes that return vectors and scores."""

    api: ApiHandler

    async def create_embeddings(self, http: HttpContext) -> None:
        body = await self._read_body(http, EmbeddingsBody)
        model = self.api.service.registry.find_for("embed", body.model)
        request = body.build_request(body.list_inputs(), add_special_tokens=body.add_special_tokens)
        vectors, num_tokens = await self._pool(http, model, request, "input")
        if len(vectors) * len(vectors[0]) > MAX_INLINE_VALUES:
            data = await run_by_size(http.body_bytes, _render_embeddings, vectors, body)
        else:
            data = _render_embeddings(vectors, body)
        await http.respond(_render_list(http, "embd", body, model, data, num_tokens))

    async def classify(self, http: HttpContext) -> None:
        body = await self._read_body(http, ClassifyBody)
        model = self.api.service.registry.find_for("classify", body.model)
        request = body.build_request(body.list_inputs(), add_special_tokens=body.add_special_tokens)
        vectors, num_tokens = await self._pool(http, model, request, "input")
        labels = dict(enumerate(model.card.pooling.labels))
        data = [
            {
                "index": n,
                "label": labels.get(scores.index(max(scores))),
                "probs": list(scores),
                "num_classes": len(scores),
            }
            for n, scores in enumerate(vectors)
        ]
        await http.respond(_render_list(http, "classify", body, model, data, num_tokens))

    async def score(self, http: HttpContext) -> None:
        body = await self._read_body(http, ScoreBody)
        model = self.api.service.registry.find_for(("classify", "embed"), body.model)
        request = body.build_request(body.list_pairs())
        scores, num_tokens = await self._score_pairs(http, model, request, "text_2")
        data = [{"index": n, "object": "score", "score": score} for n, score in enumerate(scores)]
        await http.respond(_render_list(http, "score", body, model, data, num_tokens))

    async def rerank(self, http: HttpContext) -> None:
        body = await self._read_body(http, RerankBody)
        is_cohere_v2 = http.scope["path"].endswith("/v2/rerank")
        if is_cohere_v2 and body.truncate_prompt_tokens is None:  # Cohere always cuts documents.
            body.truncate_prompt_tokens = -1
        model = self.api.service.registry.find_for(("classify", "embed"), body.model)
        request = body.build_request(body.list_pairs(), max_document_tokens=body.max_tokens_per_doc)
        scores, num_tokens = await self._score_pairs(http, model, request, "documents")
        order = sorted(range(len(scores)), key=lambda n: -scores[n])[: body.top_n or None]
        results: list[Json] = [{"index": n, "relevance_score": scores[n]} for n in order]
        if body.return_documents is not False:
            texts = body.list_texts()
            results = [each | {"document": {"text": texts[each["index"]]}} for each in results]
        await http.respond(
            {
                "id": f"rerank-{http.request_id}",
                "model": body.model or model.card.name,
                "results": results,
                "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
            }
        )

    async def _read_body(self, http: HttpContext, kind: type[Body]) -> Body:
        return await http.run_blocking(parse_body, kind, await http.read_json(), self.api.validator)

    async def _pool(
        self, http: HttpContext, model: ServedModel, request: PoolingRequest, param: str
    ) -> tuple[list[Sequence[float]], int]:
        self._check_count(request, param)
        return await self.api.service.pool(model, request, build_request_context(http))

    def _check_count(self, request: PoolingRequest, param: str) -> None:
        limit = self.api.service.limits.max_inputs
        check_count(len(request.inputs), limit, "inputs", param, "--dyn-max-inputs")

    async def _score_pairs(
        self, http: HttpContext, model: ServedModel, request: PoolingRequest, param: str
    ) -> tuple[list[float], int]:
        """Return a reranker's score for each pair, or the cosine of an embedding model's two."""
        if model.task == "classify":
            vectors, num_tokens = await self._pool(http, model, request, param)
            if len(vectors[0]) != 1:
                raise InvalidRequest(
                    f"{model.card.name} has {len(vectors[0])} labels, and a reranker has one. Use "
                    "/classify for it.",
                    "model",
                )
            return [vector[0] for vector in vectors], num_tokens
        self._check_count(request, param)
        if request.max_document_tokens:
            raise InvalidRequest(
                "max_tokens_per_doc needs a reranker. Use truncate_prompt_tokens instead.",
                "max_tokens_per_doc",
            )
        pairs = request.inputs
        queries = {query: n for n, query in enumerate(dict.fromkeys(p.query or "" for p in pairs))}
        inputs = [PoolingInput(query, "query") for query in queries]
        inputs += [replace(pair, query=None) for pair in pairs]
        vectors, num_tokens = await self.api.service.pool(
            model, replace(request, inputs=inputs), build_request_context(http)
        )

        def compare_all() -> list[float]:
            documents = zip(pairs, vectors[len(queries) :], strict=True)
            return [_cosine(vectors[queries[p.query or ""]], vector) for p, vector in documents]

        return await run_by_size(http.body_bytes, compare_all), num_tokens


def _cosine(first: Sequence[float], second: Sequence[float]) -> float:
    product: float = sum(map(operator.mul, first, second))
    return product / (math.hypot(*first) * math.hypot(*second) or 1)


def _render_embeddings(vectors: list[Sequence[float]], body: EmbeddingsBody) -> list[msgspec.Raw]:
    """Encode each entry apart, so that other threads get the GIL in between."""
    entries = []
    for index, whole in enumerate(vectors):
        vector = array("f", shorten_embedding(whole, body.dimensions or len(whole)))
        is_base64 = body.encoding_format == "base64"
        value = base64.b64encode(vector).decode() if is_base64 else vector.tolist()
        entry = {"object": "embedding", "index": index, "embedding": value}
        entries.append(msgspec.Raw(msgspec.json.encode(entry)))
    return entries


def _render_list(
    http: HttpContext,
    id_prefix: str,
    body: PoolingBody,
    model: ServedModel,
    data: Sequence[object],
    num_tokens: int,
) -> Json:
    return {
        "id": f"{id_prefix}-{http.request_id}",
        "object": "list",
        "created": int(time.time()),
        "model": body.model or model.card.name,
        "data": data,
        "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
    }

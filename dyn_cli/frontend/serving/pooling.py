"""Tokenizes the inputs of an embedding model or a classifier, each into a request for a worker."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.model_tasks import PoolingParams
from dyn_cli.core.packed import PackedPrompt, PackedTokens, pack_tokens
from dyn_cli.core.processing import Text
from dyn_cli.core.request import Request, Sampling
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.serving.input_processor import check_token_ids, hash_salt
from dyn_cli.frontend.serving.request import PreparedSequence, RequestContext, RoutingPin
from dyn_cli.frontend.serving.truncation import (
    MAX_TOKENS_TO_TRUNCATE,
    PromptTruncation,
    truncate_prompt,
)
from dyn_cli.frontend.threads import let_streams_run
from dyn_cli.processing.chat.template import compile_template
from dyn_cli.processing.prompt_size import TextTooLong

_CHARS_PER_TURN = 2**13  # Tokenizing more at once would pause other clients' streams.
_compile_template = lru_cache(8)(compile_template)


class PoolingInput(Struct, frozen=True):
    """One text, list of token ids, or pair of a query and a document."""

    content: str | list[int]
    path: str
    """The input's place in the client's request."""
    query: str | None = None


class PoolingRequest(Struct, frozen=True, kw_only=True):
    """A client's request for one vector from each of its inputs, independent of its API."""

    model: str | None
    inputs: Sequence[PoolingInput]
    add_special_tokens: bool = True
    max_tokens: int | None = None
    """The length to cut each input to, -1 for the context length, or None to reject a long one."""
    truncation_side: Literal["left", "right"] = "right"
    max_document_tokens: int | None = None
    use_activation: bool | None = None
    priority: int = 0
    cache_salt: str | None = None
    pin: RoutingPin = RoutingPin()


class PoolingInputBuilder:
    """Builds the sequences of one `PoolingRequest`."""

    def __init__(
        self, request: PoolingRequest, model: ServedModel, context: RequestContext
    ) -> None:
        self._request = request
        self._model = model
        self._context = context
        self._context_length = model.context_length
        self._max_tokens = None if request.max_tokens is None else self._context_length
        if request.max_tokens is not None and request.max_tokens > 0:
            self._max_tokens = min(request.max_tokens, self._context_length)
        self._queries: dict[str, PackedTokens] = {}
        self._num_chars = 0

    async def build(self) -> list[PreparedSequence]:
        request, model = self._request, self._model
        sampling = Sampling(max_tokens=1, priority=request.priority)
        adapter = request.model if request.model in model.adapters else None
        salt, sequences = hash_salt(request.cache_salt), []
        for index, given in enumerate(request.inputs):
            token_ids, params = await self._encode_input(given)
            self._check_length(len(token_ids), given.path)
            check_token_ids(token_ids, model, given.path)
            each = Request(
                id=f"{self._context.id}-{index}",
                token_ids=[],
                sampling=sampling,
                cache_salt=salt,
                adapter=adapter,
                pooling=params,
            )
            sequences.append(PreparedSequence(each, token_ids))
        return sequences

    async def _encode_input(self, given: PoolingInput) -> tuple[PackedTokens, PoolingParams]:
        request, content = self._request, given.content
        if given.query is not None:
            assert isinstance(content, str)
            return await self._encode_pair(given.query, content, given.path)
        is_wrapped = isinstance(content, str) and request.add_special_tokens
        if isinstance(content, str):
            token_ids = await self._encode_text(content, given.path, is_wrapped)
        else:
            token_ids = pack_tokens(content)
        if self._max_tokens and len(token_ids) > self._max_tokens:
            added = await self._encode_text("", given.path, is_wrapped)
            truncation = PromptTruncation(self._max_tokens, request.truncation_side)
            token_ids = truncate_prompt(PackedPrompt(token_ids), truncation, added).token_ids
        return token_ids, PoolingParams(use_activation=request.use_activation)

    async def _encode_pair(
        self, query: str, document: str, path: str
    ) -> tuple[PackedTokens, PoolingParams]:
        """Join a query and a document. Only the document is ever shortened."""
        card, use_activation = self._model.card, self._request.use_activation
        if card.has_custom_template:  # This is how vLLM serves rerankers that are language models.
            empty = await self._encode_text(self._render_pair(query, ""), path)
            _, document = await self._fit_document(document, len(empty), path)
            token_ids = await self._encode_text(self._render_pair(query, document), path)
            return token_ids, PoolingParams(use_activation=use_activation)
        template = card.pooling.pair
        if template is None:
            raise InvalidRequest(
                f"{card.name} cannot score pairs, because dyn cannot read its tokenizer.json. "
                "Start dyn with a --tokenizer that has that file.",
                "model",
            )
        if query not in self._queries:
            self._queries[query] = await self._encode_text(query, "query")
        first = pack_tokens(template.before) + self._queries[query]
        between, after = pack_tokens(template.between), pack_tokens(template.after)
        second, document = await self._fit_document(document, len(first + between + after), path)
        offset = template.second_segment_offset
        params = PoolingParams(
            use_activation=use_activation,
            second_segment=None if offset is None else len(first) + offset,
            pair_texts=None if offset is None else (query, document),
        )
        return first + between + second + after, params

    def _render_pair(self, query: str, document: str) -> str:
        card = self._model.card
        messages = [{"role": "query", "content": query}, {"role": "document", "content": document}]
        variables = card.special_tokens | card.template_kwargs | {"messages": messages}
        return _compile_template(card.chat_templates["default"])(variables)

    async def _fit_document(
        self, document: str, other_tokens: int, path: str
    ) -> tuple[PackedTokens, str]:
        """Return a document's tokens and text, cut to the length that the request asks for."""
        token_ids = await self._encode_text(document, path)
        length = min(len(token_ids), self._request.max_document_tokens or len(token_ids))
        if self._max_tokens:
            if other_tokens >= self._max_tokens:
                raise InvalidRequest(
                    f"The query alone fills the {self._max_tokens} tokens that a pair may have. "
                    "Shorten the query.",
                    "query",
                )
            length = min(length, self._max_tokens - other_tokens)
        if length == len(token_ids):
            return token_ids, document
        is_left = self._request.truncation_side == "left"
        kept = token_ids[-length:] if is_left else token_ids[:length]
        return kept, await self._model.preprocessor.decode(kept.tolist())

    async def _encode_text(self, text: str, path: str, is_wrapped: bool = False) -> PackedTokens:
        self._num_chars += len(text) + 1
        if self._num_chars > _CHARS_PER_TURN:
            self._num_chars = 0
            await let_streams_run()
        may_cut = self._max_tokens or self._request.max_document_tokens
        limit = MAX_TOKENS_TO_TRUNCATE if may_cut else self._context_length
        try:
            prompt = await self._model.preprocessor.encode(
                Text(text, is_wrapped), len(text), None, limit
            )
        except TextTooLong as error:
            raise self._build_length_error(f"over {error.num_tokens}", path) from None
        return prompt.token_ids

    def _check_length(self, num_tokens: int, path: str) -> None:
        if not num_tokens:
            raise InvalidRequest(f"{path} is empty.", path)
        if num_tokens > self._context_length:
            raise self._build_length_error(str(num_tokens), path)

    def _build_length_error(self, num_tokens: str, path: str) -> InvalidRequest:
        return InvalidRequest(
            f"{path} has {num_tokens} tokens, and this model's maximum context length is "
            f"{self._context_length} tokens. Shorten it, or set truncate_prompt_tokens to -1.",
            path,
        )

"""Turns a conversation or a text into the tokens that the engine will compute, media included."""

from collections import Counter
from collections.abc import Collection, Sequence

import msgspec
from cachetools import LRUCache
from msgspec.structs import replace

from dyn_cli.config.limits import RequestLimits
from dyn_cli.core.errors import InvalidRequest, PromptTooLong
from dyn_cli.core.media import (
    MediaExpansion,
    MediaItem,
    MediaKind,
    expand_prompt,
    find_placeholders,
)
from dyn_cli.core.packed import PackedPrompt, PromptMedia, pack_tokens
from dyn_cli.core.processing import Chat, Text
from dyn_cli.core.request import Request, Sampling
from dyn_cli.frontend.media.chat_parts import has_media_parts, take_media_sources
from dyn_cli.frontend.media.loader import MediaLoader
from dyn_cli.frontend.serving.dispatcher import RequestDispatcher
from dyn_cli.frontend.serving.request import PreparedSequence, RequestContext, RoutingPin
from dyn_cli.frontend.serving.single_results import collect_results
from dyn_cli.processing.prompt_size import TextTooLong

_MAX_CACHED_TOKENS = 2**19  # in about 20 MiB
_MIN_TOKENS_PER_ENTRY = 64


class PromptEncoder:
    """One model's tokenization. A worker is asked once for the tokens of each new media item.

    Knowing those before routing makes the length checks, usage and routing of a prompt with media
    the same as for text.
    """

    def __init__(self, dispatcher: RequestDispatcher, limits: RequestLimits) -> None:
        self.model = dispatcher.model
        self._dispatcher = dispatcher
        self._limits = limits
        self._expansions: LRUCache[tuple[str, str], MediaExpansion] = LRUCache(
            _MAX_CACHED_TOKENS, lambda each: max(_MIN_TOKENS_PER_ENTRY, len(each.token_ids))
        )

    def forget_expansions(self) -> None:
        """Drop what workers have said, since a new one may process media in another way."""
        self._expansions.clear()

    async def encode(
        self, source: Chat | Text, max_tokens: int, context: RequestContext, salt: str | None
    ) -> PackedPrompt:
        """Tokenize `source`, but raise `PromptTooLong` early if it is far over `max_tokens`.

        The result may still exceed `max_tokens` by a small factor.
        """
        if not (isinstance(source, Chat) and has_media_parts(source)):
            return await self._tokenize(source, max_tokens, context.body_bytes, salt)
        limits = self._get_item_limits()
        placeholders = {kind: self.model.card.media[kind] for kind in limits}
        chat, sources = take_media_sources(source, placeholders)
        prompt = await self._tokenize(chat, max_tokens, context.body_bytes, salt)
        if not sources:
            return prompt
        for kind, count in Counter(each.kind for each in sources).items():
            if count > limits[kind]:
                raise [each for each in sources if each.kind == kind][limits[kind]].build_error(
                    f"is one too many: a prompt may have {limits[kind]} (--limit-mm-per-prompt)"
                )
        unexpanded = prompt.token_ids.tolist()
        self._check_placeholders(unexpanded, placeholders, [each.kind for each in sources])
        context.media_loader = context.media_loader or MediaLoader(self._limits, context.memory)
        items = await context.media_loader.load(sources, self.model.spec.media_access)
        expansions = await self._expand(items, context, salt)
        token_ids, spans = expand_prompt(unexpanded, placeholders, items, expansions)
        media = PromptMedia(items, unexpanded, spans)
        return replace(prompt, token_ids=pack_tokens(token_ids), media=media)

    async def _tokenize(
        self, source: Chat | Text, max_tokens: int, body_bytes: int, salt: str | None
    ) -> PackedPrompt:
        model = self.model
        if isinstance(source, Chat) and source.template is not None and model.spec.helpers:
            raise InvalidRequest(
                "chat_template works only with dyn's built-in preprocessor, and this model uses "
                "another. Start the server with --chat-template instead.",
                "chat_template",
            )
        try:
            return await model.preprocessor.encode(source, body_bytes, salt, max_tokens)
        except TextTooLong as error:
            raise PromptTooLong(error.num_tokens, model.context_length, or_more=True) from None

    def _get_item_limits(self) -> dict[MediaKind, int]:
        """Return the limit for each kind of media that all engines take, since requests migrate."""
        engines = self.model.engines
        limits = {
            kind: min(e.media.get(kind, 0) for e in engines) for kind in self.model.card.media
        }
        return {kind: limit for kind, limit in limits.items() if limit}

    def _check_placeholders(
        self, token_ids: list[int], kinds: Collection[MediaKind], items: list[MediaKind]
    ) -> None:
        for kind in kinds:
            placeholder = self.model.card.media[kind]
            found = len(list(find_placeholders(token_ids, placeholder)))
            if found != items.count(kind):
                raise InvalidRequest(
                    f"The prompt has {found} of the placeholder {placeholder.text}, for "
                    f"{items.count(kind)} {kind} items. Remove that text from the messages, and "
                    "put each item in a message that the chat template keeps.",
                    "messages",
                )

    async def _expand(
        self, items: Sequence[MediaItem], context: RequestContext, salt: str | None
    ) -> list[MediaExpansion]:
        """Return each item's expansion. Salts share none, so that timing reveals no one's media."""
        keys = [(f"{item.kind} {salt}", item.digest) for item in items]
        known = {key: self._expansions[key] for key in keys if key in self._expansions}
        new = {key: item for key, item in zip(keys, items, strict=True) if key not in known}
        if new:
            batch = [self._build_question(item, context) for item in new.values()]
            results = await collect_results(self._dispatcher, batch, context, RoutingPin())
            for key, result in zip(new, results, strict=True):
                known[key] = msgspec.msgpack.decode(result, type=MediaExpansion)
                if len(known[key].token_ids) <= _MAX_CACHED_TOKENS:
                    self._expansions[key] = known[key]
        return [known[key] for key in keys]

    def _build_question(self, item: MediaItem, context: RequestContext) -> PreparedSequence:
        placeholder = list(self.model.card.media[item.kind].token_ids)
        request = Request(
            id=context.id, token_ids=placeholder, sampling=Sampling(max_tokens=1), media=[item]
        )
        return PreparedSequence(request, pack_tokens(placeholder), expands_media=True)

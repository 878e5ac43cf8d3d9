"""dyn's preprocessor as the frontend runs it, with caches and a faster tokenizer.

Only the frontend may import this module: it needs cachetools, which a worker may not have.
"""

import sys
from contextlib import suppress

from msgspec.structs import replace

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.packed import PackedTokens, pack_tokens
from dyn_cli.core.processing import Chat, Text
from dyn_cli.processing.chat.capabilities import make_message
from dyn_cli.processing.chat.loop_cache import CHUNK_ITEMS, LoopCache
from dyn_cli.processing.chat.loop_rewriter import CACHE_VARIABLE
from dyn_cli.processing.digest_cache import DigestCache
from dyn_cli.processing.preprocessor import TemplatePreprocessor
from dyn_cli.processing.prompt_size import check_estimate, may_be_too_long, split_into_chunks
from dyn_cli.processing.tokenizer.fast import Encoder, load_fast_encoder
from dyn_cli.processing.tokenizer.loading import HAS_TOKENIZERS_V1, get_tokenizer_path
from dyn_cli.processing.tokenizer.segments import SegmentCache, find_boundary_tokens


class CachingPreprocessor:
    """Gives the same token ids as `TemplatePreprocessor`, for less CPU time. It is thread-safe."""

    def __init__(self, card: ModelCard, cache_bytes: int) -> None:
        self._tokenizer_path = get_tokenizer_path(card)
        self._base = base = TemplatePreprocessor(card)
        self._encode: Encoder = base.encode_text
        self._added_tokens = list(base.tokenizer.get_added_tokens_decoder().values())
        self._adds_special_tokens = base.encode_text("a", True) != base.encode_text("a", False)
        template_text = "\0".join([*card.chat_templates.values(), *card.special_tokens.values()])
        self._has_cache = cache_bytes > 0
        self.cache = DigestCache(cache_bytes)
        boundary_tokens = find_boundary_tokens(self._added_tokens, template_text)
        self._segments = SegmentCache(boundary_tokens, self.cache)
        self.decode = base.decode
        self.is_fast = HAS_TOKENIZERS_V1
        """Whether tokenizers 1.x or fastokens does the encoding, rather than tokenizers 0.x."""
        self.highest_id: int | None = None
        """The highest token id that `encode` can return, or None before `warm_up`."""

    def warm_up(self) -> None:
        """Do the slow work that no request should wait for. `encode` works in the meantime."""
        self._load_fast_tokenizer()
        # The first long history makes each template compile its cached loops.
        history = [make_message(role, "a") for role in ("user", "assistant") * CHUNK_ITEMS]
        for tools in ([], [{"type": "function", "function": {"name": "a"}}]):
            with suppress(InvalidRequest):
                self._render(Chat(messages=history, tools=tools), None)

    def _load_fast_tokenizer(self) -> None:
        """Switch to fastokens if that helps and is safe, and compute `highest_id`."""
        highest_in_vocabulary = max(self._base.tokenizer.get_vocab().values())
        self.highest_id = max(highest_in_vocabulary, *self._base.encode_text("a", True), 0)
        if self.is_fast:
            return
        added = (token.content for token in self._added_tokens)
        fast_encoder = load_fast_encoder(self._tokenizer_path, self._base.encode_text, added)
        if fast_encoder:
            self._encode, self.is_fast = fast_encoder, True

    def encode(
        self, source: Chat | Text, cache_salt: str | None = None, max_tokens: int = sys.maxsize
    ) -> PackedTokens:
        """Return the prompt's ids, or raise `TextTooLong` early if it is far over `max_tokens`."""
        if isinstance(source, Text):  # Plain text has no messages to reuse.
            self._check_length(source.text, max_tokens)
            return pack_tokens(self._encode(source.text, source.add_special_tokens))
        escaped = self._base.escaper.escape_chat(source)
        token_ids = self._encode_chat(escaped, cache_salt, max_tokens)
        return token_ids if escaped is source else self._base.escaper.delete_digits(token_ids)

    def _render(self, chat: Chat, cache_salt: str | None) -> str:
        is_long = max(len(chat.messages), len(chat.tools)) > CHUNK_ITEMS
        if is_long and self._has_cache and chat.template is None:
            loop_cache = {CACHE_VARIABLE: LoopCache(self.cache, cache_salt)}
            chat = replace(chat, template_kwargs=chat.template_kwargs | loop_cache)
        return self._base.render(chat)

    def _encode_chat(self, chat: Chat, cache_salt: str | None, max_tokens: int) -> PackedTokens:
        text = self._render(chat, cache_salt)
        self._check_length(text, max_tokens)
        if chat.add_special_tokens and self._adds_special_tokens:
            return pack_tokens(self._encode(text, True))  # They must be added to the whole prompt.
        return self._segments.encode(text, cache_salt, lambda part: self._encode(part, False))

    def _check_length(self, text: str, max_tokens: int) -> None:
        num_tokens = 0
        for chunk in split_into_chunks(text) if may_be_too_long(len(text), max_tokens) else ():
            num_tokens += len(self._encode(chunk, False))
            check_estimate(num_tokens, max_tokens)

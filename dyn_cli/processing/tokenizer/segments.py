"""Caches the token ids of each message, so that a conversation's turn tokenizes only its new text.

A tokenizer first finds its added tokens, and then tokenizes the text between them piece by piece.
So a prompt can be split before such a token, like `<|im_start|>`, without changing any id. The
pieces are called segments. A long history has hundreds, so neighbours are also cached together, as
a group.

Only the frontend may import this module: it needs cachetools, which a worker may not have.
"""

import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Protocol

from dyn_cli.core.packed import PackedTokens, pack_tokens
from dyn_cli.processing.digest_cache import DigestCache

_MIN_GROUP_CHARS = 2**13


class AddedToken(Protocol):
    """The attributes of `tokenizers.AddedToken` that decide where the token is matched."""

    @property
    def content(self) -> str: ...
    @property
    def special(self) -> bool: ...
    @property
    def normalized(self) -> bool: ...
    @property
    def lstrip(self) -> bool: ...
    @property
    def single_word(self) -> bool: ...


def find_boundary_tokens(added: Collection[AddedToken], template_text: str) -> list[str]:
    """Return the special tokens in `template_text` before which a prompt can safely be split.

    Those are the tokens that the tokenizer matches wherever their text occurs.
    """
    if any(token.single_word for token in added):  # Such a token looks at the character after it.
        return []
    inner_characters = {character for token in added for character in token.content[1:]}
    left_stripping = [token.content for token in added if token.lstrip]

    def is_boundary(text: str) -> bool:
        # No other token's match may begin before this text and run into it, and no match may
        # consume the whitespace before it.
        if text[0] in inner_characters or text[0].isspace():
            return False
        return not any(other.startswith(text) for other in left_stripping)

    candidates = (token.content for token in added if token.special and not token.normalized)
    return [text for text in candidates if text and text in template_text and is_boundary(text)]


class SegmentCache:
    """Tokenizes prompts segment by segment, and keeps the ids in a store. It is thread-safe."""

    def __init__(self, boundary_tokens: Collection[str], store: DigestCache) -> None:
        self._boundaries = re.compile("|".join(map(re.escape, boundary_tokens)) or "(?!)")
        self._store = store

    def encode(
        self, text: str, salt: str | None, encode: Callable[[str], list[int]]
    ) -> PackedTokens:
        """Return the token ids of `text`, calling `encode` for each segment that is not cached.

        Different salts share no entries. Otherwise, a fast response would reveal what another
        tenant has sent.
        """
        salt_digest = hashlib.sha256((salt or "").encode()).digest()

        def encode_segments(group: str) -> PackedTokens:
            segment_ids = pack_tokens()
            for segment in self._split(group, 1):
                segment_ids += self._look_up(salt_digest, segment, encode)
            return segment_ids

        # The last group still grows with each turn, so it is not worth an entry.
        *groups, last_group = self._split(text, _MIN_GROUP_CHARS)
        token_ids = pack_tokens()
        for group in groups:
            token_ids += self._look_up(salt_digest, group, encode_segments)
        token_ids += encode_segments(last_group) if last_group else pack_tokens()
        return token_ids

    def _split(self, text: str, min_chars: int) -> Iterator[str]:
        """Yield pieces that end at the first boundary after `min_chars`, and then the rest."""
        start = 0
        while boundary := self._boundaries.search(text, start + min_chars):
            yield text[start : boundary.start()]
            start = boundary.start()
        yield text[start:]

    def _look_up(
        self, salt_digest: bytes, text: str, encode: Callable[[str], Iterable[int]]
    ) -> PackedTokens:
        key = hashlib.sha256(salt_digest + text.encode()).digest()
        packed: PackedTokens | None = self._store.get(key)
        if packed is None:
            packed = pack_tokens(encode(text))
            self._store.put(key, packed, packed.itemsize * len(packed))
        return packed

"""Incremental detokenizing.

A token's text depends on its neighbors: a character may span several tokens, and some decoders
strip the space before the first token. So new tokens are decoded together with a few tokens that
were already sent, and the difference is their text. `tokenizers.DecodeStream` works this way too,
but it cannot release the tokens that it still holds when a sequence ends.
"""

from collections.abc import Callable, Container, Mapping, Sequence

_REPLACEMENT_CHARACTER = "\ufffd"
_PROMPT_CONTEXT_TOKENS = 8
# Without this limit, a long run of bytes that never form a character would take quadratic time.
_MAX_PENDING_TOKENS = 32


class TokenTextCache(dict[int, str]):
    """Maps a token id to the text of that token alone, and decodes each id only once."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode

    def __missing__(self, token_id: int) -> str:
        text = self[token_id] = self._decode([token_id])
        return text


class Detokenizer:
    """Turns one sequence's generated tokens into text, one token at a time."""

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        prompt: Sequence[int],
        skipped_ids: Container[int],
        token_texts: Mapping[int, str] | None = None,
    ) -> None:
        """`token_texts` is a fast path, valid only for a decoder that just joins tokens' bytes."""
        self._token_texts = token_texts
        self._decode = decode
        self._skipped_ids = skipped_ids
        self._pending: list[int] = []
        self._context = [n for n in prompt[-_PROMPT_CONTEXT_TOKENS:] if n not in skipped_ids]
        self._context_text = decode(self._context)
        # A context that starts inside a character would corrupt the bytes after it.
        while self._context_text.startswith(_REPLACEMENT_CHARACTER):
            del self._context[0]
            self._context_text = decode(self._context)

    def push(self, token_id: int) -> str:
        """Return the text that this token completes, which is empty in mid-character."""
        if token_id in self._skipped_ids:
            return ""
        text = "" if self._token_texts is None or self._pending else self._token_texts[token_id]
        if text and _REPLACEMENT_CHARACTER not in text:
            self._context, self._context_text = [], ""
            return text
        self._pending.append(token_id)
        text = self._decode(self._context + self._pending)
        if text.endswith(_REPLACEMENT_CHARACTER) and len(self._pending) < _MAX_PENDING_TOKENS:
            return ""
        return self._release_pending(text)

    def flush(self) -> str:
        """Return the text of the pending tokens, with U+FFFD for an unfinished character."""
        if not self._pending:
            return ""
        return self._release_pending(self._decode(self._context + self._pending))

    def _release_pending(self, text: str) -> str:
        """Return the pending tokens' share of `text`, and make those tokens the new context."""
        pending_text = self._decode(self._pending)
        if text.startswith(self._context_text):
            new_text = text[len(self._context_text) :]
        else:  # Stray bytes changed how the context decodes, but its text was already sent.
            new_text = pending_text
        self._context, self._context_text, self._pending = self._pending, pending_text, []
        return new_text

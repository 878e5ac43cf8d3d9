"""Incremental detokenizing.

A token's text depends on its neighbours: a character may span several tokens, and some decoders
strip the space before the first. So new tokens are decoded after a few that are already sent, and
the difference is their text. The library's `DecodeStream` works this way too, but it cannot give
up what it holds when the sequence ends.
"""

from collections.abc import Callable, Container, Mapping, Sequence

_INCOMPLETE = "\ufffd"
_PROMPT_CONTEXT_TOKENS = 8
_MAX_PENDING_TOKENS = 32  # keeps a run of bytes that never form a character linear in time


class TokenTexts(dict[int, str]):
    """Decodes each token once."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode

    def __missing__(self, token_id: int) -> str:
        text = self[token_id] = self._decode([token_id])
        return text


class Detokenizer:
    def __init__(
        self,
        decode: Callable[[list[int]], str],
        prompt: Sequence[int],
        skipped: Container[int],
        alone: Mapping[int, str] | None = None,
    ) -> None:
        """`alone` has each token's text, for a decoder that only joins bytes."""
        self._alone = alone
        self._decode = decode
        self._skipped = skipped
        self._pending: list[int] = []
        self._context = [t for t in prompt[-_PROMPT_CONTEXT_TOKENS:] if t not in skipped]
        self._context_text = decode(self._context)
        # A context that starts inside a character would spoil the bytes after it.
        while self._context_text.startswith(_INCOMPLETE):
            del self._context[0]
            self._context_text = decode(self._context)

    def push(self, token_id: int) -> str:
        """The text that this token completes."""
        if token_id in self._skipped:
            return ""
        text = "" if self._alone is None or self._pending else self._alone[token_id]
        if text and _INCOMPLETE not in text:
            self._context, self._context_text = [], ""
            return text
        self._pending.append(token_id)
        text = self._decode(self._context + self._pending)
        if text.endswith(_INCOMPLETE) and len(self._pending) < _MAX_PENDING_TOKENS:
            return ""
        return self._advance(text)

    def flush(self) -> str:
        """What is still held, with U+FFFD for an unfinished character."""
        return self._advance(self._decode(self._context + self._pending)) if self._pending else ""

    def _advance(self, text: str) -> str:
        pending_text = self._decode(self._pending)
        if text.startswith(self._context_text):
            new = text[len(self._context_text) :]
        else:  # stray bytes changed how the context decodes, and that text is already out
            new = pending_text
        self._context, self._context_text, self._pending = self._pending, pending_text, []
        return new

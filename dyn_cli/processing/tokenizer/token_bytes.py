"""Finds the raw bytes of each token, which logprobs report and which `decode` can lose."""

import re
from collections.abc import Callable

_BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes printable bytes as themselves, and numbers the rest from U+0100.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_BY_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class TokenBytes:
    """A cached function from a token id to its bytes, which may be only part of a character."""

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        id_to_token: Callable[[int], str | None],
        letter_id: int,
    ) -> None:
        """`id_to_token` returns a vocabulary entry. `letter_id` is the id of any ordinary token."""
        self._decode = decode
        self._id_to_token = id_to_token
        self._letter_id = letter_id
        self._letter_length = len(decode([letter_id]))
        self._cache: dict[int, bytes] = {}

    def __call__(self, token_id: int) -> bytes:
        token_bytes = self._cache.get(token_id)
        if token_bytes is None:
            token_bytes = self._cache[token_id] = self._compute_bytes(token_id)
        return token_bytes

    def _compute_bytes(self, token_id: int) -> bytes:
        entry = self._id_to_token(token_id)
        if not entry:  # An embedding table may be padded beyond the vocabulary.
            return b""
        # Decode after another token, because some decoders drop the space before the first one.
        text = self._decode([self._letter_id, token_id])[self._letter_length :]
        if "\ufffd" in text:  # The token is part of a character.
            byte_fallback = _BYTE_FALLBACK_TOKEN.fullmatch(entry)
            if byte_fallback:
                return bytes.fromhex(byte_fallback[1])
            if set(entry) <= _BYTE_BY_CHARACTER.keys():
                return bytes(_BYTE_BY_CHARACTER[character] for character in entry)
        return text.encode()

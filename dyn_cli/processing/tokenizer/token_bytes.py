"""The bytes that each token stands for, which logprobs show."""

import re
from collections.abc import Callable

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level vocabularies write printable bytes as themselves, and number the rest from U+0100.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class TokenBytes:
    def __init__(
        self, decode: Callable[[list[int]], str], piece: Callable[[int], str | None], letter_id: int
    ) -> None:
        """`piece` gives a token as the vocabulary writes it. `letter_id` is any ordinary token."""
        self._decode = decode
        self._piece = piece
        self._letter_id = letter_id
        self._letter_chars = len(decode([letter_id]))
        self._known: dict[int, bytes] = {}

    def __call__(self, token_id: int) -> bytes:
        if (spelling := self._known.get(token_id)) is None:
            spelling = self._known[token_id] = self._spell(token_id)
        return spelling

    def _spell(self, token_id: int) -> bytes:
        if not (piece := self._piece(token_id)):  # embedding tables are padded past the vocabulary
            return b""
        # After another token, since some decoders drop the space before the first.
        text = self._decode([self._letter_id, token_id])[self._letter_chars :]
        if "\ufffd" in text:  # part of a character
            if byte := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(byte[1])
            if set(piece) <= _BYTE_OF.keys():
                return bytes(_BYTE_OF[character] for character in piece)
        return text.encode()

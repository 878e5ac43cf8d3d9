"""Carries hidden thinking to the client and back, inside the signature of its block.

With `display: omitted`, a thinking block has no text, yet the model needs that text on its next
turn. Clients return the signature unchanged, so it holds the text, and any frontend can read it.
The text is encoded, not encrypted: the client could have had it by asking for another `display`.
"""

import base64
import zlib

EMPTY_SIGNATURE = "unsigned"
"""The signature of a block that shows its text. Clients drop a block that has no signature."""

_MAGIC = b"dyn1"
_HEADER_BYTES = len(_MAGIC) + 4


def encode_signature(thinking: str) -> str:
    data = thinking.encode()
    return base64.b64encode(_build_header(data) + data).decode()


def decode_signature(signature: str) -> str:
    """Return the thinking in a signature, or "" if it is damaged or from another server."""
    try:
        decoded = base64.b64decode(signature)
        header, data = decoded[:_HEADER_BYTES], decoded[_HEADER_BYTES:]
        return data.decode() if header == _build_header(data) else ""
    except ValueError:
        return ""


def _build_header(data: bytes) -> bytes:
    return _MAGIC + zlib.crc32(data).to_bytes(4)

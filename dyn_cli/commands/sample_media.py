"""Made-up images and recordings for `dyn verify` and `dyn bench`, built with no library."""

import base64
import struct
import zlib
from random import Random

from dyn_cli.core.media import encode_wav
from dyn_cli.core.model_tasks import AUDIO_SAMPLE_RATE


def build_image_part(url: str) -> dict[str, object]:
    return {"type": "image_url", "image_url": {"url": url}}


def encode_data_url(data: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def draw_stripes(size: int, random: Random) -> str:
    """Return the `data:` URL of a square PNG, in which each row has a random color."""

    def encode_chunk(kind: bytes, data: bytes) -> bytes:
        return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    header = struct.pack(">IIBBBBB", size, size, 8, 2, 0, 0, 0)  # 8 bits for each of R, G and B
    rows = b"".join(b"\0" + random.randbytes(3) * size for _ in range(size))
    chunks = ((b"IHDR", header), (b"IDAT", zlib.compress(rows, 1)), (b"IEND", b""))
    data = b"\x89PNG\r\n\x1a\n" + b"".join(encode_chunk(*chunk) for chunk in chunks)
    return encode_data_url(data, "image/png")


def record_noise(duration_s: int, random: Random) -> bytes:
    """Return a WAV file of white noise."""
    return encode_wav(random.randbytes(2 * AUDIO_SAMPLE_RATE * duration_s))

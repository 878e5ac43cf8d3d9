"""Decodes the media of a request for an engine. Call these functions on a thread."""

import io
import wave
from typing import Any

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.media import MediaItem, build_item_error

# Pillow's other decoders are rarely used and less well tested, and one of them runs Ghostscript.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def build_media_error(item: MediaItem, problem: str) -> InvalidRequest:
    return build_item_error(item.kind, item.param, problem)


def decode_image(item: MediaItem) -> Any:
    """Return an upright RGB image of Pillow's, with white in place of what is transparent."""
    from PIL import Image, ImageOps

    Image.init()
    formats = [name for name in _IMAGE_FORMATS if name in Image.OPEN]
    too_large = f"has over {item.max_pixels} pixels (--dyn-max-image-pixels). Scale it down"
    try:
        image: Any = Image.open(io.BytesIO(item.data), formats=formats)
        if image.width * image.height > item.max_pixels:
            raise build_media_error(item, too_large)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16"):  # `convert` would clip the values instead of scaling them
            image = image.point(lambda value: value / 256)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")
    except Image.DecompressionBombError as error:
        raise build_media_error(item, too_large) from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        problem = f"is damaged, or is in none of the formats {', '.join(formats)}"
        raise build_media_error(item, problem) from error


def decode_audio(item: MediaItem) -> tuple[Any, int]:
    """Return a recording's samples as an array of floats, and its sample rate."""
    import numpy as np

    with wave.open(io.BytesIO(item.data)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        return samples.astype(np.float32) / 2**15, file.getframerate()

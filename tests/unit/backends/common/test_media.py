import pytest
from PIL import Image

from dyn_cli.backends.common.media import decode_image
from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.media import MediaItem
from tests.support.media import draw_disc, encode_image


def decode(data, **fields):
    return decode_image(MediaItem(kind="image", data=data, digest="", param="here", **fields))


@pytest.mark.parametrize(
    ("image", "file_format", "pixel"),
    [
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("I;16", (2, 2), 2**15), "PNG", (128, 128, 128)),
        (Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "TIFF", (255, 0, 0)),
        (Image.new("RGB", (2, 2), "blue"), "GIF", (0, 0, 255)),
    ],
)
def test_an_image_gets_the_colors_that_a_viewer_shows(image, file_format, pixel):
    assert decode(encode_image(image, file_format)).getpixel((0, 0)) == pixel


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert decode(encode_image(Image.new("RGB", (4, 2)), "JPEG", exif=exif)).size == (2, 4)


@pytest.mark.parametrize("data", [b"%PDF", encode_image(draw_disc("red"))[:300]])
def test_a_damaged_image_is_named(data):
    with pytest.raises(InvalidRequest, match="Could not process image: here is damaged"):
        decode(data)


def test_a_large_image_is_rejected_by_its_header():
    with pytest.raises(InvalidRequest, match="--dyn-max-image-pixels"):
        decode(encode_image(draw_disc("red"))[:300], max_pixels=224 * 224 - 1)

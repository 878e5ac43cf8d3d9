"""Pictures and recordings for tests, and a small model's files that take all kinds of media."""

import base64
import io
import json
import subprocess

import av
import numpy as np
from PIL import Image, ImageDraw

from tests.support.models import copy_model_with_tokens

MEDIA_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{% if p.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif p.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% elif p.type == 'audio' %}<|audio_pad|>{% else %}{{ p.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MEDIA_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
FIRST_MEDIA_TOKEN = 49152
_KINDS = ("image", "video", "audio")


def make_media_model(directory):
    """Copy the test model's small files, with Qwen-VL's placeholders and one for audio."""
    copy_model_with_tokens(directory, [*MEDIA_TOKENS, "<|audio_pad|>"])
    ids = {f"{kind}_token_id": FIRST_MEDIA_TOKEN + 2 + n for n, kind in enumerate(_KINDS)}
    config = directory / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | ids))
    (directory / "chat_template.jinja").write_text(MEDIA_TEMPLATE)
    return directory


def draw_disc(color, size=224):
    image = Image.new("RGB", (size, size), "white")
    ImageDraw.Draw(image).ellipse((size // 6, size // 6, size * 5 // 6, size * 5 // 6), color)
    return image


def encode_image(image, file_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def to_data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def image_part(color_or_url):
    is_url = ":" in color_or_url
    url = color_or_url if is_url else to_data_url(encode_image(draw_disc(color_or_url)))
    return {"type": "image_url", "image_url": {"url": url}}


def ask_about(*colors_or_urls, question="What color is the circle? Be brief."):
    """Return the messages of a chat with these images."""
    parts = [*map(image_part, colors_or_urls), {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


def speak(text):
    """Return speech from eSpeak NG, as samples at 22,050 Hz."""
    command = ["espeak-ng", "-s", "140", "--stdout", text]
    return np.frombuffer(subprocess.run(command, capture_output=True, check=True).stdout[44:], "h")


def encode_audio(samples, container="wav", codec="pcm_s16le", rate=22050):
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, 48000 if codec == "libopus" else rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(samples[None].copy(), "s16", "mono")
        frame.rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()

"""Images on the real engines, with KV offloading on, compared with transformers."""

import contextlib

import pytest
import torch
import transformers

from tests.support.engines import SGLANG, TRANSFORMERS, VLLM
from tests.support.media import ask_about, draw_disc, to_data_url
from tests.support.models import VISION_MODEL, download_model
from tests.support.server import wait_until
from tests.support.vision_models import make_tiny_qwen_vl

pytestmark = pytest.mark.engine

QUESTION = "What color is the circle? Be brief."
NO_TILES = ("--mm-processor-kwargs", '{"do_image_splitting": false}')
TIERS = ("--dyn-kv-host-size", "256MiB")


@contextlib.contextmanager
def serve_smolvlm(backend):
    model, flags = download_model(VISION_MODEL), (*NO_TILES, *TIERS, "--max-model-len", 256)
    if backend == "vllm":
        limits = ("--limit-mm-per-prompt", '{"image": 2}', "--skip-mm-profiling")
        with VLLM.serve(model, *flags, *limits, "--num-gpu-blocks-override", 10) as server:
            yield server
    else:  # A prefill chunk ends inside the image.
        sizes = ("--num-blocks", 16, "--max-num-batched-tokens", 50)
        with TRANSFORMERS.serve(model, *flags, *sizes) as server:
            yield server


@pytest.fixture(scope="module")
def reference():
    """Return transformers' own prompt and first logprob for the red disc."""
    directory = download_model(VISION_MODEL)
    processor = transformers.AutoProcessor.from_pretrained(directory)
    model = transformers.AutoModelForImageTextToText.from_pretrained(directory, dtype="float32")
    parts = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    messages = [{"role": "user", "content": parts}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    images = [draw_disc("red")]
    inputs = processor(text=text, images=images, do_image_splitting=False, return_tensors="pt")
    with torch.inference_mode():
        logprob = model(**inputs).logits[0, -1].log_softmax(-1).max().item()
    return inputs["input_ids"][0].tolist(), logprob


def ask(server, color, max_tokens=1):
    fields = {"temperature": 0, "logprobs": True, "return_token_ids": True}
    response = server.chat(ask_about(color), max_tokens=max_tokens, **fields)
    assert response.status_code == 200, response.text
    body = response.json()
    tokenized = server.http.post("/tokenize", json={"messages": ask_about(color)}).json()
    assert tokenized["count"] == body["usage"]["prompt_tokens"]
    body["prompt_token_ids"] = tokenized["tokens"]
    cached = body["usage"]["prompt_tokens_details"]["cached_tokens"]
    return body, cached, int(response.headers["x-dyn-expected-cached-tokens"])


def get_word(body):
    return body["choices"][0]["message"]["content"].strip()


@pytest.mark.parametrize("backend", ["transformers", "vllm"])
def test_two_pictures_of_one_size_are_told_apart_in_every_tier(backend, reference):
    with serve_smolvlm(backend) as server:
        red, _, _ = ask(server, "red")
        assert (get_word(red), red["prompt_token_ids"]) == ("Red", reference[0])
        logprob = red["choices"][0]["logprobs"]["content"][0]["logprob"]
        assert logprob == pytest.approx(reference[1], abs=0.02)
        wait_until(lambda: server.total("host_blocks") and server.total("cached_blocks"))
        _, cached, expected = ask(server, "red")
        assert cached == expected >= 64
        blue, cached, expected = ask(server, "blue")
        assert (get_word(blue), cached, expected) == ("Blue", 0, 0)
        for token_id in (100, 200):  # These push both pictures out of the device's cache.
            assert server.complete([token_id] * 250, max_tokens=1).status_code == 200
        red, cached, _ = ask(server, "red")
        assert get_word(red) == "Red"
        assert cached >= 64
        wait_until(lambda: server.workers()[0]["ranks"][0]["tiers"]["host"]["loaded_blocks"])
        error = server.chat(ask_about("red", to_data_url(b"no picture"))).json()["error"]
        assert error["param"] == "messages[0].content[1]"


def test_sglang_gives_transformers_tokens_for_each_picture(tmp_path):
    model = make_tiny_qwen_vl(tmp_path / "model")
    text = (
        f"<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>{QUESTION}<|im_end|>\n"
        "<|im_start|>assistant\n"
    )
    expected = {}
    for color in ("red", "blue"):
        draw_disc(color).save(file := tmp_path / f"{color}.png")
        expected[color] = SGLANG.call("describe_image", model, text, file, 4)
    assert expected["red"] != expected["blue"]
    flags = ("--mm-attention-backend", "sdpa", "--dyn-backend-preprocessor", "--page-size", 16)
    disk = ("--dyn-kv-disk-size", "64MiB", "--dyn-kv-disk-dir", tmp_path / "kv")
    copies = ("--hicache-io-backend", "direct", "--hicache-mem-layout", "layer_first")
    with SGLANG.serve(model, *flags, *TIERS, *disk, *copies) as server:
        for color in ("red", "blue"):
            body, cached, _ = ask(server, color, 4)
            assert [body["prompt_token_ids"], body["choices"][0]["token_ids"]] == expected[color]
            assert cached == 0
        wait_until(lambda: min(server.total("cached_blocks"), server.total("disk_blocks")) >= 10)
        body, cached, predicted = ask(server, "blue", 4)
        assert body["choices"][0]["token_ids"] == expected["blue"][1]
        assert cached == predicted >= 64

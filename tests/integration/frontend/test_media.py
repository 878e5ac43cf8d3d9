"""Images, audio and video in chats, on sim."""

import base64
import json

import numpy as np
import pytest

from tests.support.media import (
    ask_about,
    draw_disc,
    encode_audio,
    encode_image,
    image_part,
    make_media_model,
    to_data_url,
)
from tests.support.server import Server, join_text, run_dyn, wait_until

RED = encode_image(draw_disc("red"))
QUESTION = "What color is the circle? Be brief."
IMAGE_TOKENS = 66  # sim's 64, and the two markers around them


@pytest.fixture(scope="module")
def media_model(tmp_path_factory):
    return make_media_model(tmp_path_factory.mktemp("media"))


@pytest.fixture(scope="module")
def server(media_model):
    flags = ("--dyn-workers", 2, "--step-ms", 1, "--max-model-len", 512)
    limits = ("--limit-mm-per-prompt", '{"image": 8}', "--dyn-kv-host-size", "8MiB")
    with Server(media_model, "--backend", "sim", *flags, *limits) as running:
        yield running.ready()


def get_text(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def get_cached(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def tokenize(server, messages):
    return server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]


def test_usage_and_token_counts_include_the_images_tokens(server):
    num_tokens = len(tokenize(server, ask_about())) + 2 * IMAGE_TOKENS
    messages = ask_about("red", "blue")
    assert server.chat(messages).json()["usage"]["prompt_tokens"] == num_tokens
    assert len(tokenize(server, messages)) == num_tokens


def test_all_three_apis_send_the_same_prompt_and_image(server):
    expected = get_text(server.chat(ask_about("red"), max_tokens=8))
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(RED).decode()}
    content = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
    with server.anthropic() as client:
        messages = [{"role": "user", "content": content}]
        message = client.messages.create(model="", max_tokens=8, messages=messages)
        count = client.messages.count_tokens(model="", messages=messages)
    content = [
        {"type": "input_image", "image_url": to_data_url(RED)},
        {"type": "input_text", "text": QUESTION},
    ]
    with server.openai() as client:
        items = [{"role": "user", "content": content}]
        response = client.responses.create(input=items, max_output_tokens=8, truncation="auto")
    assert message.content[0].text == response.output_text == expected
    assert count.input_tokens == response.usage.input_tokens
    assert get_text(server.chat(ask_about("blue"), max_tokens=8)) != expected


@pytest.mark.parametrize("route", ["/v1/messages", "/v1/responses"])
def test_an_image_in_a_tools_result_reaches_the_model(server, route):
    def ask(color):
        url = to_data_url(encode_image(draw_disc(color)))
        image = {"type": "image", "source": {"type": "url", "url": url}}
        call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [image], "is_error": True}
        turns = [("user", "Look."), ("assistant", [call]), ("user", [result])]
        body = {"messages": [{"role": r, "content": c} for r, c in turns], "max_tokens": 8}
        if route == "/v1/responses":
            output = [{"type": "input_image", "image_url": url}]
            items = [
                {"role": "user", "content": "Look."},
                {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "1", "output": output},
            ]
            body = {"input": items, "max_output_tokens": 8}
        reply = server.http.post(route, json=body).json()
        return (reply.get("content") or reply["output"][0]["content"])[0]["text"]

    assert ask("red") == ask("red") != ask("blue")


def test_tool_results_out_of_order_keep_their_own_images(server):
    calls = [{"id": n, "function": {"name": "look", "arguments": "{}"}} for n in "ab"]
    start = [{"role": "user", "content": "Look."}, {"role": "assistant", "tool_calls": calls}]
    a, b = (
        {"role": "tool", "tool_call_id": n, "content": [image_part(color)]}
        for n, color in (("a", "red"), ("b", "blue"))
    )
    assert get_text(server.chat([*start, b, a])) == get_text(server.chat([*start, a, b]))


def test_a_conversation_goes_to_the_worker_that_has_its_image(server):
    for color in ("green", "yellow", "pink", "gray"):
        messages = ask_about(color)
        first = server.chat(messages, max_tokens=4)
        assert get_cached(first) == 0
        more = [{"role": "assistant", "content": "A."}, *ask_about("black")]
        second = server.chat(messages + more, max_tokens=4)
        assert second.headers["x-dyn-worker"] == first.headers["x-dyn-worker"]
        assert get_cached(second) == int(second.headers["x-dyn-expected-cached-tokens"]) >= 64


def test_explain_blames_a_changed_image(server):
    bodies = {"earlier": {"messages": ask_about("red")}, "later": {"messages": ask_about("blue")}}
    comparison = server.http.post("/dyn/explain", json=bodies).json()["comparison"]
    assert (comparison["cause"], comparison["path"]) == ("media", "messages[0].content[0]")


def test_a_stream_with_an_image_migrates(server):
    messages, fields = ask_about("red"), {"max_tokens": 400, "ignore_eos": True}
    expected = get_text(server.chat(messages, **fields))
    with server.stream(messages, **fields) as events:
        server.signal_busy_worker()
        assert join_text(events) == expected
    assert server.model()["moves"]["crash"] == 1
    server.wait_until_all_ready()


def test_audio_and_video_take_the_same_path(server):
    wav = base64.b64encode(encode_audio(np.arange(8000, dtype="h"))).decode()
    video = to_data_url(b"\0\0\0\x18ftypmp42", "video/mp4")
    parts = [
        {"type": "input_audio", "input_audio": {"data": wav, "format": "wav"}},
        {"type": "video_url", "video_url": {"url": video}},
    ]
    messages = ask_about()
    num_text_tokens = len(tokenize(server, messages))
    messages[0]["content"] += parts
    assert server.chat(messages).json()["usage"]["prompt_tokens"] == num_text_tokens + 64 + 66


def test_a_placeholder_that_a_user_types_stays_text(server):
    typed = "<|vision_start|><|image_pad|><|vision_end|>"
    assert tokenize(server, ask_about("red", question=typed)).count(49154) == 64
    response = server.chat([{"role": "system", "content": typed}, *ask_about("red")])
    assert "2 of the placeholder" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.rstrip("="),
        lambda text: "\r\n".join(text[n : n + 76] for n in range(0, len(text), 76)),
        lambda text: text.replace("+", "-").replace("/", "_"),
        lambda text: text.replace("+", "%2B").replace("=", "%3D"),
    ],
)
def test_every_spelling_of_base64_is_the_same_image(server, change):
    url = "DATA:image/png;BASE64," + change(base64.b64encode(RED).decode())
    assert get_text(server.chat(ask_about(url))) == get_text(server.chat(ask_about("red")))


@pytest.mark.parametrize(
    ("messages", "fields", "param", "words"),
    [
        (ask_about("red", "data:image/png;base64,!"), {}, "messages[0].content[1]", "base64"),
        (ask_about("data:image/png;base64,"), {}, "messages[0].content[0]", "is empty"),
        (ask_about("data:text/plain,hello"), {}, "messages[0].content[0]", "does not begin"),
        (ask_about("ftp://example.test/a.png"), {}, "messages[0].content[0]", "needs a URL"),
        (ask_about("file:///a.png"), {}, "messages[0].content[0]", "--allowed-local-media-path"),
        (ask_about(*["red"] * 9), {}, "messages[0].content[8]", "--limit-mm-per-prompt"),
        (ask_about(*["red"] * 8), {}, "messages", "maximum context length"),
        (ask_about("red"), {"max_tokens": 450}, "max_tokens", "Ask for at most"),
        (ask_about("red"), {"prompt_logprobs": 1}, "prompt_logprobs", "with media"),
        (ask_about("red"), {"truncate_prompt_tokens": 9}, "truncate_prompt_tokens", "with media"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_its_cause(server, messages, fields, param, words):
    response = server.chat(messages, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert words in error["message"]


def test_the_model_list_names_the_kinds_of_input(server):
    (model,) = server.http.get("/v1/models").json()["data"]
    assert model["input_modalities"] == ["text", "image", "audio", "video"]


def test_dyn_chat_attaches_an_image(server, tmp_path):
    (file := tmp_path / "Red Disc.PNG").write_bytes(RED)
    result = server.command("chat", "--image", file, QUESTION)
    assert result.stdout == get_text(server.chat(ask_about("red"))) + "\n"
    assert "cannot read" in server.command("chat", "--image", tmp_path / "no.png", "Hi").stderr


def test_dyn_bench_sends_images(server):
    before, flags = server.total("prompt_tokens"), ("--prompt-tokens", 1, "--max-tokens", 1)
    result = server.command("bench", "--image-size", 32, "--requests", 4, "--warmup", 0, *flags)
    assert result.returncode == 0, result.stderr
    assert server.total("prompt_tokens") - before > 4 * IMAGE_TOKENS


@pytest.mark.slow
def test_dyn_verify_checks_images(media_model):
    flags = ("--backend", "sim", "--step-ms", 0, "--dyn-grammar-backend", "llguidance")
    result = run_dyn("verify", media_model, *flags, "--json")
    assert {"check": "image", "result": "pass", "detail": ""} in json.loads(result.stdout)["checks"]


def test_a_new_image_is_expanded_without_waiting_in_the_queue(media_model):
    endless = {"prompt": "a", "ignore_eos": True, "max_tokens": 8000, "n": 4}
    with (
        Server(media_model, "--backend", "sim", "--max-num-seqs", 1) as server,
        server.ready().unread_request("/v1/completions", **endless),
    ):
        wait_until(lambda: server.model()["held"] == 2)
        assert tokenize(server, ask_about("blue"))
        assert server.model()["held"] == 2

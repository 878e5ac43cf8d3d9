"""Logprobs as clients read them. On `sim`, each sampled token has a probability of 0.5."""

import math

import pytest

from tests.support.server import HELLO, read_events

TEXT = "a 雪b🦊 ok"
SCRIPT = {"dyn": {"sim": {"reply": TEXT, "tokens_per_step": 2}}}


def test_chat_tokens_bytes_add_up_to_the_text_streamed_or_not(sim):
    fields = {"model": "red", "messages": HELLO, "logprobs": True, "top_logprobs": 3}
    with sim.openai() as client:
        whole = client.chat.completions.create(**fields, extra_body=SCRIPT).choices[0].logprobs
        chunks = client.chat.completions.create(**fields, extra_body=SCRIPT, stream=True)
        streamed = [
            t for c in chunks if c.choices[0].logprobs for t in c.choices[0].logprobs.content
        ]
    assert streamed == whole.content
    assert b"".join(bytes(token.bytes) for token in streamed).decode() == TEXT
    assert [math.exp(top.logprob) for top in streamed[0].top_logprobs] == pytest.approx(
        [0.5, 0.25, 0.125]
    )


def test_completion_offsets_count_characters_across_chunks(sim):
    whole = sim.complete("Hi", logprobs=0, **SCRIPT).json()["choices"][0]["logprobs"]
    assert (whole["tokens"][-1], whole["text_offset"][-1]) == (" ok", TEXT.index(" ok"))
    assert whole["top_logprobs"][0] == {"a": math.log(0.5)}
    *events, _ = read_events(sim.complete("Hi", logprobs=0, stream=True, **SCRIPT))
    offsets = [n for event in events for n in event["choices"][0]["logprobs"]["text_offset"]]
    assert offsets == whole["text_offset"]


def test_tokens_after_a_stop_string_have_no_logprobs(sim):
    script = {"dyn": {"sim": {"reply": "one two three four", "tokens_per_step": 4}}}
    body = sim.complete("Hi", logprobs=1, stop=" two", **script).json()
    assert body["choices"][0]["logprobs"]["tokens"] == ["one", " two"]


def test_prompt_logprobs_are_where_vllm_puts_them(sim):
    (choice,) = sim.complete("one two", prompt_logprobs=1).json()["choices"]
    first, second = choice["prompt_logprobs"]
    assert (first, choice["logprobs"]) == (None, None)
    assert list(second.values()) == [{"logprob": math.log(0.5), "rank": 1, "decoded_token": " two"}]
    chat = sim.chat(prompt_logprobs=0).json()
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]

"""The replies of the sim backend, which users' own tests depend on."""

import re

import pytest

from tests.support.server import join_text


def test_the_default_reply_is_64_words(sim):
    (choice,) = sim.chat().json()["choices"]
    assert re.fullmatch(r"( [a-z]+){64}", choice["message"]["content"])
    assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("fields", "length"), [({"ignore_eos": True, "max_tokens": 99}, 99), ({"min_tokens": 70}, 70)]
)
def test_ignore_eos_and_min_tokens_lengthen_the_reply(sim, fields, length):
    assert sim.chat(**fields).json()["usage"]["completion_tokens"] == length


def test_a_token_depends_only_on_the_tokens_before_it(sim):
    def generate(prompt, count, **fields):
        body = sim.complete(prompt, max_tokens=count, return_token_ids=True, **fields).json()
        return body["choices"][0]["token_ids"]

    whole = generate([5, 6], 20)
    assert generate([5, 6, *whole[:7]], 13, dyn={"sim": {"tokens_per_step": 3}}) == whole[7:]
    assert generate([5, 7], 20) != whole


@pytest.mark.parametrize("reply", ["Hello 雪 🦊!", ""])
@pytest.mark.parametrize("tokens_per_step", [1, 3])
def test_a_scripted_reply_is_streamed_exactly(sim, reply, tokens_per_step):
    with sim.stream(dyn={"sim": {"reply": reply, "tokens_per_step": tokens_per_step}}) as events:
        assert join_text(events) == reply

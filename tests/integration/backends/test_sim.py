import re

import pytest

from dyn_cli.backends.sim.arguments import parse
from dyn_cli.core.errors import ConfigError
from tests.support.server import text_of


def test_the_reply_is_64_words_unless_told_to_ignore_its_end(sim):
    (choice,) = sim.chat().json()["choices"]
    assert re.fullmatch(r"( [a-z]+){64}", choice["message"]["content"])
    assert choice["finish_reason"] == "stop"
    assert sim.chat(ignore_eos=True, max_tokens=99).json()["usage"]["completion_tokens"] == 99
    assert sim.chat(min_tokens=70).json()["usage"]["completion_tokens"] == 70


def test_a_token_depends_only_on_those_before_it(sim):
    def continuation(prompt, count, **fields):
        body = sim.complete(prompt, max_tokens=count, return_token_ids=True, **fields).json()
        return body["choices"][0]["token_ids"]

    whole = continuation([5, 6], 20)
    assert continuation([5, 6, *whole[:7]], 13, dyn={"sim": {"tokens_per_step": 3}}) == whole[7:]
    assert continuation([5, 7], 20) != whole


@pytest.mark.parametrize("reply", ["Hello 雪 🦊!", ""])
@pytest.mark.parametrize("tokens_per_step", [1, 3])
def test_a_scripted_reply(sim, reply, tokens_per_step):
    with sim.stream(dyn={"sim": {"reply": reply, "tokens_per_step": tokens_per_step}}) as events:
        assert text_of(events) == reply


def test_flags_take_underscores_and_suffixes():
    args = parse(["--max_model_len=2K", "--step_ms", "0.5", "--no-enable-prefix-caching"])
    assert (args.max_model_len, args.step_ms, args.enable_prefix_caching) == (2048, 0.5, False)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--step-msec", "1"], "Did you mean --step-ms"),
        (["--prot", "1"], "unrecognized arguments: --prot"),
        (["--block-size", "0"], "'0' is not a whole number of 1 or more"),
        (["--step-ms", "1", "org/model"], "MODEL goes before"),
    ],
)
def test_bad_flags(args, message):
    with pytest.raises(ConfigError, match=message):
        parse(args)

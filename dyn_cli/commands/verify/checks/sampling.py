"""Checks that each sampling parameter changes the response as it should."""

from typing import Any

from dyn_cli.commands.verify.client import COUNTING_PROMPT, ConformanceClient, JsonObject
from dyn_cli.commands.verify.results import expect, expect_equal, skip_unless

_BAD_WORD = "the"
_HIGH_TEMPERATURE = 2  # at this temperature, no model samples the same dozen tokens twice
_REPETITIVE_PROMPT = "The old man looked at the sea, and the sea looked at"
_LOGPROB_TOLERANCE = 0.25  # the results of 16-bit arithmetic vary with the batch


async def check_temperature(client: ConformanceClient) -> None:
    """Check that unseeded samples differ.

    Both values that turn `top_k` off are tried, in case the engine replaces one with a default.
    """
    for top_k in (0, -1):
        fields: JsonObject = {"temperature": _HIGH_TEMPERATURE, "top_k": top_k}
        first, second = [await client.complete(dyn=client.targets[0], **fields) for _ in range(2)]
        expect(first.token_ids != second.token_ids, f"two samples with top_k {top_k} were equal")


async def check_top_k(client: ConformanceClient) -> None:
    await _expect_greedy_output(client, top_k=1)


async def check_top_p(client: ConformanceClient) -> None:
    await _expect_greedy_output(client, top_p=1e-6)


async def check_min_p(client: ConformanceClient) -> None:
    await _expect_greedy_output(client, min_p=0.999)


async def check_seed(client: ConformanceClient) -> None:
    await _require_random_sampling(client, seed=0)
    first, repeat, other = [
        await client.complete(temperature=_HIGH_TEMPERATURE, seed=seed) for seed in (0, 0, -7)
    ]
    expect_equal(repeat.token_ids, first.token_ids, "tokens with the same seed")
    expect(other.token_ids != first.token_ids, "two different seeds gave the same response")


async def check_presence_penalty(client: ConformanceClient) -> None:
    await _expect_fewer_repeats(client, "presence_penalty", low=-2, high=2)


async def check_frequency_penalty(client: ConformanceClient) -> None:
    await _expect_fewer_repeats(client, "frequency_penalty", low=-2, high=2)


async def check_repetition_penalty(client: ConformanceClient) -> None:
    await _expect_fewer_repeats(client, "repetition_penalty", low=0.5, high=2)


async def check_logit_bias(client: ConformanceClient) -> None:
    token_id = (await client.tokenize(_REPETITIVE_PROMPT))[-1]
    response = await client.complete(max_tokens=4, logit_bias={token_id: 100})
    expect_equal(response.token_ids, [token_id] * 4, "tokens with a bias of 100")


async def check_allowed_token_ids(client: ConformanceClient) -> None:
    allowed = (await client.tokenize(_REPETITIVE_PROMPT))[-3:]
    response = await client.complete(max_tokens=4, allowed_token_ids=allowed)
    is_within = len(response.token_ids) == 4 and {*response.token_ids} <= {*allowed}
    expect(is_within, f"the tokens {response.token_ids} are not four of {allowed}")


async def check_bad_words(client: ConformanceClient) -> None:
    """Check that the model avoids a word, even if a logit bias makes it the likeliest one."""
    bare, spaced = await client.tokenize(_BAD_WORD), await client.tokenize(f" {_BAD_WORD}")
    skip_unless(len(bare) == len(spaced), f"{_BAD_WORD!r} is not a single token")
    fields: JsonObject = {"max_tokens": 1, "logit_bias": {str(spaced[-1]): 100}}
    response = await client.complete(bad_words=[_BAD_WORD], **fields)
    expect(response.token_ids != spaced[-1:], f"the model wrote the bad word {_BAD_WORD!r}")


async def check_logprobs(client: ConformanceClient) -> None:
    """Check that logprobs are plausible, and are those from before the temperature is applied."""
    response = await client.complete(logprobs=3)
    logprobs = response.choice["logprobs"]
    expect_equal(len(logprobs["tokens"]), len(response.token_ids), "the number of logprobs")
    for chosen, top in zip(logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True):
        expect(len(top) > 1 and max(top.values()) <= 0, f"implausible top_logprobs: {top}")
        expect_equal(chosen, max(top.values()), "the logprob of a greedy token")
    if client.accepts("temperature"):
        sampled = await client.complete(logprobs=3, temperature=_HIGH_TEMPERATURE, max_tokens=1)
        best = max(sampled.choice["logprobs"]["top_logprobs"][0].values())
        _expect_close(best, logprobs["token_logprobs"][0], "the top logprob at a high temperature")


async def check_prompt_logprobs(client: ConformanceClient) -> None:
    """Check that prompt logprobs line up with the prompt, and agree with output logprobs."""
    prompt = await client.tokenize(f"{_REPETITIVE_PROMPT} {COUNTING_PROMPT} " * 3)
    for _ in range(2):  # the second request finds the prompt in the prefix cache
        response = await client.complete(prompt, prompt_logprobs=1, max_tokens=2)
        entries = response.choice["prompt_logprobs"]
        expect_equal(len(entries), len(prompt), "the number of prompt logprobs")
        is_aligned = entries[0] is None and all(
            str(token_id) in entry for token_id, entry in zip(prompt[1:], entries[1:], strict=True)
        )
        expect(is_aligned, "the prompt logprobs do not line up with the prompt's tokens")
    if client.accepts("logprobs"):
        output = await client.complete(prompt, logprobs=0, max_tokens=1)
        scored = await client.complete(prompt + output.token_ids, prompt_logprobs=0, max_tokens=1)
        as_prompt = scored.choice["prompt_logprobs"][-1][str(output.token_ids[0])]["logprob"]
        as_output = output.choice["logprobs"]["token_logprobs"][0]
        _expect_close(as_prompt, as_output, "an output token's logprob as part of a prompt")


async def check_priority(client: ConformanceClient) -> str:
    expected = (await client.complete()).token_ids
    for priority in (-5, 5):
        expect_equal((await client.complete(priority=priority)).token_ids, expected, "tokens")
    return "accepted; the order of waiting requests is not checked"


async def _expect_greedy_output(client: ConformanceClient, **fields: Any) -> None:
    """Expect `fields` to leave only the most likely token, even at a high temperature."""
    await _require_random_sampling(client, **fields)
    sampled = await client.complete(temperature=_HIGH_TEMPERATURE, **fields)
    greedy = await client.complete()
    expect_equal(sampled.token_ids, greedy.token_ids, f"tokens with {fields}")


async def _expect_fewer_repeats(
    client: ConformanceClient, penalty: str, *, low: float, high: float
) -> None:
    """Expect more distinct tokens with a `high` penalty than with a `low` one."""

    async def count_distinct_tokens(value: float) -> int:
        response = await client.complete(_REPETITIVE_PROMPT, max_tokens=32, **{penalty: value})
        return len(set(response.token_ids))

    with_low, with_high = await count_distinct_tokens(low), await count_distinct_tokens(high)
    expect(
        0 < with_low < with_high,
        f"the response had {with_low} distinct tokens with {low}, and {with_high} with {high}",
    )


async def _require_random_sampling(client: ConformanceClient, **fields: Any) -> None:
    """Skip the check of `fields` if the backend can only sample greedily."""
    await client.complete(max_tokens=1, **fields)  # report a rejection rather than a skip
    is_supported = "temperature" in client.features.honoured
    skip_unless(is_supported, "the backend does not support temperature")


def _expect_close(actual: float, expected: float, subject: str) -> None:
    is_close = abs(actual - expected) <= _LOGPROB_TOLERANCE
    expect(is_close, f"{subject}: expected about {expected:.2f}, got {actual:.2f}")

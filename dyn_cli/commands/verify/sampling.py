"""Checks that each sampling field changes the answer as it should."""

from functools import partial
from typing import Any

from dyn_cli.commands.verify.client import COUNTING, Client
from dyn_cli.commands.verify.verdict import expect, expect_equal, skip_unless

_HOT = 2  # at which no model gives the same dozen tokens twice
_STORY = "The old man looked at the sea, and the sea looked at"
_LOGPROB_TOLERANCE = 0.25  # 16-bit arithmetic varies with the batch


async def temperature(client: Client) -> None:
    """Unseeded, and with each way to leave top_k off, so no engine's default can hide."""
    for off in (0, -1):
        fields: dict[str, Any] = {"temperature": _HOT, "top_k": off, "dyn": client.targets[0]}
        first, second = [await client.complete(**fields) for _ in range(2)]
        expect(first.token_ids != second.token_ids, f"two draws with top_k {off} were the same")


async def _only_the_likeliest(client: Client, **field: Any) -> None:
    await _require_randomness(client, field)
    narrow, greedy = await client.complete(temperature=_HOT, **field), await client.complete()
    expect_equal(narrow.token_ids, greedy.token_ids, f"with {field}")


top_k = partial(_only_the_likeliest, top_k=1)
top_p = partial(_only_the_likeliest, top_p=1e-6)
min_p = partial(_only_the_likeliest, min_p=0.999)


async def seed(client: Client) -> None:
    await _require_randomness(client, {"seed": 0})
    zero, again, other = [await client.complete(temperature=_HOT, seed=n) for n in (0, 0, -7)]
    expect_equal(again.token_ids, zero.token_ids, "the same seed")
    expect(other.token_ids != zero.token_ids, "two seeds gave the same answer")


async def _curbs_repeats(name: str, values: tuple[float, float], client: Client) -> None:
    """The first value encourages them, and the second discourages them."""
    fields: list[dict[str, Any]] = [{name: value} for value in values]
    low, high = [
        len(set((await client.complete(_STORY, max_tokens=32, **f)).token_ids)) for f in fields
    ]
    expect(0 < low < high, f"{low} different tokens with {values[0]}, and {high} with {values[1]}")


presence_penalty = partial(_curbs_repeats, "presence_penalty", (-2, 2))
frequency_penalty = partial(_curbs_repeats, "frequency_penalty", (-2, 2))
repetition_penalty = partial(_curbs_repeats, "repetition_penalty", (0.5, 2))


async def logit_bias(client: Client) -> None:
    favourite = (await client.tokenize(_STORY))[-1]
    reply = await client.complete(max_tokens=4, logit_bias={favourite: 100})
    expect_equal(reply.token_ids, [favourite] * 4, "with a bias of 100")


async def logprobs(client: Client) -> None:
    reply = await client.complete(logprobs=3)
    shown = reply.choice["logprobs"]
    expect_equal(len(shown["tokens"]), len(reply.token_ids), "the number of logprobs")
    for chosen, top in zip(shown["token_logprobs"], shown["top_logprobs"], strict=True):
        expect(len(top) > 1 and max(top.values()) <= 0, f"implausible alternatives: {top}")
        expect_equal(chosen, max(top.values()), "the logprob of a greedy token")
    if client.takes("temperature"):
        hot = await client.complete(logprobs=3, temperature=_HOT, max_tokens=1)
        best = max(hot.choice["logprobs"]["top_logprobs"][0].values())
        _expect_close(best, shown["token_logprobs"][0], "the best logprob at another temperature")


async def prompt_logprobs(client: Client) -> None:
    prompt = await client.tokenize(f"{_STORY} {COUNTING} " * 3)
    answers = [await client.complete(prompt, prompt_logprobs=1, max_tokens=2) for _ in range(2)]
    for reply in answers:  # the second finds the prompt cached
        first, *rest = reply.choice["prompt_logprobs"]
        named = [str(n) in position for n, position in zip(prompt[1:], rest, strict=True)]
        expect(first is None and all(named), "they do not line up with the prompt")
    if client.takes("logprobs"):
        drawn = await client.complete(prompt, logprobs=0, max_tokens=1)
        scored = await client.complete(prompt + drawn.token_ids, prompt_logprobs=0, max_tokens=1)
        last = scored.choice["prompt_logprobs"][-1][str(drawn.token_ids[0])]["logprob"]
        _expect_close(
            last, drawn.choice["logprobs"]["token_logprobs"][0], "a token, once in the prompt"
        )


async def priority(client: Client) -> str:
    plain = await client.complete()
    for level in (-5, 5):
        expect_equal((await client.complete(priority=level)).token_ids, plain.token_ids, "tokens")
    return "accepted; the order of waiting requests is not checked"


async def _require_randomness(client: Client, field: dict[str, Any]) -> None:
    await client.complete(max_tokens=1, **field)  # a refusal comes first
    skip_unless("temperature" in client.features.honoured, "the backend has no temperature")


def _expect_close(found: float, wanted: float, what: str) -> None:
    expect(abs(found - wanted) <= _LOGPROB_TOLERANCE, f"{what}: {found:.2f}, not {wanted:.2f}")

"""Checks that the router's view of the KV caches matches the cache hits that the engines report."""

import secrets
from typing import Any

from dyn_cli.commands.verify.client import ConformanceClient, JsonObject, poll_until
from dyn_cli.commands.verify.results import expect, expect_equal, skip_unless

_PROMPT_BLOCKS = 4
CACHE_EVENT_TIMEOUT_S: float = 10


async def check_cache_events(client: ConformanceClient) -> None:
    has_events = client.engine["cache_knowledge"] == "events"
    skip_unless(has_events, "the engine publishes no KV cache events")
    prompt = await _generate_prompt(client)
    await _expect_cache_miss(client, prompt, "a new prompt")
    await _expect_cache_hit(client, prompt)


async def check_cache_salt(client: ConformanceClient) -> None:
    await client.complete(max_tokens=1, cache_salt="one")  # report a rejection rather than a skip
    skip_unless(_has_prefix_cache(client), "the engine has no prefix cache")
    await _expect_separate_caches(client, {"cache_salt": "one"}, {"cache_salt": "two"}, {})


async def check_lora(client: ConformanceClient) -> None:
    """Check that LoRA adapters are listed, change the output, and share no cached blocks."""
    adapters = client.engine["adapters"]
    skip_unless(adapters, "no LoRA adapter is loaded")
    listed = {model["id"] for model in (await client.get("/v1/models"))["data"]}
    expect(listed.issuperset(adapters), "/v1/models does not list every adapter")
    # Logprobs reveal an adapter that is too weak to change any greedy token.
    fields: JsonObject = {"logprobs": 0} if client.accepts("logprobs") else {}
    base, adapted = [await client.complete(model=name, **fields) for name in (None, adapters[0])]
    expect(adapted.choice != base.choice, f"{adapters[0]} responds exactly as the base model does")
    await _expect_separate_caches(client, {}, *({"model": name} for name in adapters[:2]))


async def check_rank_pinning(client: ConformanceClient) -> None:
    """Check that a request runs on the rank that it was routed to, as its cache hits reveal."""
    skip_unless(len(client.targets) > 1, "the server has only one rank")
    skip_unless(_has_prefix_cache(client), "the engine has no prefix cache")
    await _expect_separate_caches(client, *({"dyn": target} for target in client.targets))
    for target in client.targets:
        prompt = await _generate_prompt(client)
        await client.complete(prompt, max_tokens=1, dyn=target)
        await _expect_cache_hit(client, prompt, dyn=target)
        if (await client.get("/dyn/status"))["router"] == "kv":
            follow_up = await client.complete(prompt + prompt[:5], max_tokens=1)
            expect_equal(follow_up.target, target, "the rank of an unpinned follow-up request")


async def _expect_separate_caches(client: ConformanceClient, *variants: JsonObject) -> None:
    """Send one prompt with each set of fields. Each must miss the cache first, and then hit it."""
    prompt = await _generate_prompt(client)
    for fields in variants:
        await _expect_cache_miss(client, prompt, f"a first request with {fields}", **fields)
        if _has_prefix_cache(client):
            await _expect_cache_hit(client, prompt, **fields)


async def _expect_cache_miss(
    client: ConformanceClient, prompt: list[int], subject: str, **fields: Any
) -> None:
    response = await client.complete(prompt, max_tokens=1, **{"dyn": client.targets[0]} | fields)
    # An engine that reuses partial blocks may find a first token in common with another prompt.
    is_miss = response.cached_tokens < client.engine["block_size"]
    expect(is_miss, f"the engine had a cache hit for {subject}")
    expect_equal(response.expected_cached_tokens, 0, f"the router's cached tokens for {subject}")


async def _expect_cache_hit(client: ConformanceClient, prompt: list[int], **fields: Any) -> None:
    """Repeat a prompt until the engine and the router agree, to one block, that it is cached."""
    fields = {"dyn": client.targets[0]} | fields
    actual = expected = 0

    async def do_counts_agree() -> bool:
        nonlocal actual, expected
        response = await client.complete(prompt, max_tokens=1, **fields)
        actual, expected = response.cached_tokens, response.expected_cached_tokens
        return bool(actual and expected and abs(actual - expected) <= client.engine["block_size"])

    agreed = await poll_until(do_counts_agree, CACHE_EVENT_TIMEOUT_S)
    expect(agreed, f"the engine found {actual} cached tokens, but the router expected {expected}")


async def _generate_prompt(client: ConformanceClient) -> list[int]:
    """Return a random prompt of a few blocks, which no cache can hold yet."""
    length = _PROMPT_BLOCKS * client.engine["block_size"] + 3
    fits = length < client.engine["context_length"] - 16
    skip_unless(fits, f"the context is too short for a prompt of {_PROMPT_BLOCKS} blocks")
    return (await client.tokenize(secrets.token_hex(4 * length)))[:length]


def _has_prefix_cache(client: ConformanceClient) -> bool:
    return bool(client.engine["cache_knowledge"] != "none")

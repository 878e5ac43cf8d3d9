"""Checks that the router's picture of the caches is what the engines then report."""

import secrets
from typing import Any

from dyn_cli.commands.verify.client import Client, eventually
from dyn_cli.commands.verify.verdict import expect, expect_equal, skip_unless

_BLOCKS = 4
_EVENTS_S = 10


async def cache_events(client: Client) -> None:
    skip_unless(client.engine["cache_knowledge"] == "events", "the engine reports none")
    prompt = await _new_prompt(client)
    await _expect_cold(client, prompt, "a new prompt")
    await _expect_warm(client, prompt)


async def cache_salt(client: Client) -> None:
    await client.complete(max_tokens=1, cache_salt="one")  # a refusal comes first
    skip_unless(_has_cache(client), "the engine has no prefix cache")
    await _expect_apart(client, {"cache_salt": "one"}, {"cache_salt": "two"}, {})


async def lora(client: Client) -> None:
    skip_unless(adapters := client.engine["adapters"], "no adapter is loaded")
    listed = {model["id"] for model in (await client.get("/v1/models"))["data"]}
    expect(listed.issuperset(adapters), "/v1/models lacks an adapter")
    scored: dict[str, Any] = {"logprobs": 0} if client.takes("logprobs") else {}
    base, adapted = [await client.complete(model=name, **scored) for name in (None, adapters[0])]
    expect(adapted.choice != base.choice, f"{adapters[0]} answers exactly as the model does")
    await _expect_apart(client, {}, *({"model": name} for name in adapters[:2]))


async def rank_pinning(client: Client) -> None:
    """The cache shows where a request really ran."""
    skip_unless(len(client.targets) > 1, "there is one rank")
    skip_unless(_has_cache(client), "the engine has no prefix cache")
    await _expect_apart(client, *({"dyn": target} for target in client.targets))
    for target in client.targets:
        prompt = await _new_prompt(client)
        await client.complete(prompt, max_tokens=1, dyn=target)
        await _expect_warm(client, prompt, dyn=target)
        if (await client.get("/dyn/status"))["router"] == "kv":
            free = await client.complete(prompt + prompt[:5], max_tokens=1)
            expect_equal(free.target, target, "where an unpinned follow-up went")


async def _expect_apart(client: Client, *variants: dict[str, Any]) -> None:
    """One prompt under each variant: none finds another's cache, and each finds its own."""
    prompt = await _new_prompt(client)
    for fields in variants:
        await _expect_cold(client, prompt, f"a first request with {fields}", **fields)
        if _has_cache(client):
            await _expect_warm(client, prompt, **fields)


async def _expect_cold(client: Client, prompt: list[int], what: str, **fields: Any) -> None:
    reply = await client.complete(prompt, max_tokens=1, **{"dyn": client.targets[0]} | fields)
    # Engines that reuse parts of blocks may find a common first token.
    expect(reply.cached_tokens < client.engine["block_size"], f"the engine had cached {what}")
    expect_equal(reply.expected_cached_tokens, 0, f"the router's cached tokens for {what}")


async def _expect_warm(client: Client, prompt: list[int], **fields: Any) -> None:
    size, counts = client.engine["block_size"], (0, 0)
    fields = {"dyn": client.targets[0]} | fields

    async def agree() -> bool:
        nonlocal counts
        reply = await client.complete(prompt, max_tokens=1, **fields)
        counts = reply.cached_tokens, reply.expected_cached_tokens
        return all(counts) and abs(counts[0] - counts[1]) <= size

    agreed = await eventually(agree, _EVENTS_S)
    expect(agreed, f"the engine found {counts[0]} cached tokens; the router expected {counts[1]}")


async def _new_prompt(client: Client) -> list[int]:
    length = _BLOCKS * client.engine["block_size"] + 3
    skip_unless(length < client.engine["context_length"] - 16, "the context has too few blocks")
    return (await client.tokenize(secrets.token_hex(4 * length)))[:length]


def _has_cache(client: Client) -> bool:
    return bool(client.engine["cache_knowledge"] != "none")

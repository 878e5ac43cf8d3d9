"""Helpers for servers that offload their KV cache to host memory or disk."""

from random import Random

from tests.support.server import wait_until


def make_prompt(seed, num_tokens):
    """Return random token ids. Prompts with different seeds share no prefix."""
    return Random(seed).choices(range(1000, 20000), k=num_tokens)


def complete_greedily(server, prompt, max_tokens=6, **fields):
    """Complete a prompt greedily. Return the output's token ids and the prompt's cached tokens."""
    fields = {"temperature": 0, "ignore_eos": True, "return_token_ids": True} | fields
    response = server.complete(prompt, max_tokens=max_tokens, **fields)
    assert response.is_success, response.text
    body = response.json()
    return body["choices"][0]["token_ids"], body["usage"]["prompt_tokens_details"]["cached_tokens"]


def explain_overlap(server, prompt, **fields):
    """Return the tokens of a prompt that the router expects the first rank to have, by source."""
    response = server.http.post("/dyn/explain", json={"prompt": prompt, **fields})
    return response.json()["ranks"][0]["overlap_tokens"]


def sum_tier_stat(server, tier, name):
    """Return the sum over all ranks of one field of a tier's `TierStats`."""
    ranks = [rank for worker in server.workers() for rank in worker["ranks"]]
    return sum(rank["tiers"].get(tier, {}).get(name, 0) for rank in ranks)


def wait_for_tier_stat(server, tier, name, at_least):
    wait_until(lambda: sum_tier_stat(server, tier, name) >= at_least)


def disk_flags(directory, size="1GiB"):
    return "--dyn-kv-disk-dir", directory, "--dyn-kv-disk-size", size

"""Asks a server with KV tiers for prompts that its engine's cache cannot all hold."""

from random import Random

from tests.support.server import wait_until


def prompt_of(number, tokens):
    return Random(number).choices(range(1000, 20000), k=tokens)


def ask(server, prompt, max_tokens=6, **fields):
    """The greedy answer's tokens, and how many of the prompt's were not computed."""
    fields = {"temperature": 0, "ignore_eos": True, "return_token_ids": True} | fields
    response = server.complete(prompt, max_tokens=max_tokens, **fields)
    assert response.is_success, response.text
    body = response.json()
    return body["choices"][0]["token_ids"], body["usage"]["prompt_tokens_details"]["cached_tokens"]


def overlap(server, prompt, **fields):
    """By tier, what the router expects of the first target."""
    response = server.http.post("/dyn/explain", json={"prompt": prompt, **fields})
    return response.json()["ranks"][0]["overlap_tokens"]


def counted(server, tier, name):
    ranks = [rank for worker in server.workers() for rank in worker["ranks"]]
    return sum(rank["tiers"].get(tier, {}).get(name, 0) for rank in ranks)


def wait_for_count(server, tier, name, least):
    wait_until(lambda: counted(server, tier, name) >= least)


def disk_flags(folder, size="1GiB"):
    return "--dyn-kv-disk-dir", folder, "--dyn-kv-disk-size", size

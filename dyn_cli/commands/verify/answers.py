"""Checks of how answers come, and how they end."""

import re
import time
from collections.abc import AsyncIterator

from dyn_cli.commands.verify.client import COUNTING, Client, Json, Reply, eventually
from dyn_cli.commands.verify.verdict import expect, expect_equal, skip_unless
from dyn_cli.core.tasks import wait_all, wait_first

_SHORT_QUESTION = "What is the capital of France? Answer in one word."
_PAST_ENGINE_DEFAULTS = 136  # tokens; SGLang would stop at 128, and TensorRT-LLM at 32
_ABORT_S = (2, 30)


async def streaming(client: Client) -> None:
    whole = await client.complete(max_tokens=32)
    async with client.stream(max_tokens=32) as events:
        choices = [event["choices"][0] async for event in events]
    expect_equal([n for c in choices for n in c["token_ids"]], whole.token_ids, "streamed tokens")
    expect_equal("".join(choice["text"] for choice in choices), whole.text, "streamed text")
    expect(len(choices) > 1, "the whole answer came in one piece")


async def determinism(client: Client) -> None:
    alone = await client.complete()
    for reply in await wait_all(*(client.complete() for _ in range(4))):
        expect_equal(reply.token_ids, alone.token_ids, "a greedy answer in a batch")


async def usage(client: Client) -> None:
    reply, prompt = await client.complete(), await client.tokenize(COUNTING)
    counts = reply.body["usage"]
    expect_equal(counts["prompt_tokens"], len(prompt), "prompt_tokens")
    expect_equal(counts["completion_tokens"], len(reply.token_ids), "completion_tokens")
    expect(reply.cached_tokens <= len(prompt), "more tokens were cached than the prompt has")
    # An answer goes on from its own beginning, unless tokens were repeated or lost on the way out.
    rest = await client.complete(prompt + reply.token_ids[:4], max_tokens=4)
    if rest.token_ids != reply.token_ids[:4]:  # which means that the prompt plays no part
        expect_equal(rest.token_ids, reply.token_ids[4:8], "the answer after its first tokens")


async def max_tokens(client: Client) -> None:
    skip_unless(client.takes("ignore_eos"), "the backend refuses ignore_eos")
    room = client.max_tokens_cap or client.engine["context_length"] // 2
    for limit in (1, min(_PAST_ENGINE_DEFAULTS, room)):
        reply = await client.complete(max_tokens=limit)
        expect_equal((len(reply.token_ids), reply.finish), (limit, "length"), "length and reason")


async def n(client: Client) -> None:
    one, choices = await client.complete(), (await client.complete(n=3)).body["choices"]
    expect_equal([choice["token_ids"] for choice in choices], [one.token_ids] * 3, "greedy choices")


async def stop(client: Client) -> None:
    before, word = await _middle_of_an_answer(client)
    reply = await client.complete(stop=["never written", word])
    expect_equal((reply.text, reply.finish), (before, "stop"), "text and reason")


async def include_stop_str_in_output(client: Client) -> None:
    before, word = await _middle_of_an_answer(client)
    reply = await client.complete(stop=word, include_stop_str_in_output=True)
    expect_equal(reply.text, before + word, "text")


async def stop_token_ids(client: Client) -> None:
    whole = (await client.complete()).token_ids
    last = whole[len(whole) // 2]
    wanted = whole[: whole.index(last) + 1], "stop"
    for ignore_eos in {False, client.takes("ignore_eos")}:
        reply = await client.complete(stop_token_ids=[last], ignore_eos=ignore_eos)
        expect_equal((reply.token_ids, reply.finish), wanted, "tokens and reason")


async def skip_special_tokens(client: Client) -> None:
    prompt = await _chat_prompt(client)
    shown = {"skip_special_tokens": False, "include_stop_str_in_output": True}
    reply = await client.complete(prompt, ignore_eos=False, max_tokens=32, **shown)
    whole = (await client.post("/detokenize", tokens=reply.token_ids)).body["prompt"]
    expect_equal(reply.text.strip(), whole.strip(), "text with special tokens")


async def ignore_eos(client: Client) -> None:
    length = len((await _natural_answer(client)).token_ids) + 4
    reply = await client.chat(_SHORT_QUESTION, ignore_eos=True, max_tokens=length)
    expect_equal((len(reply.token_ids), reply.finish), (length, "length"), "length and reason")


async def min_tokens(client: Client) -> None:
    least = len((await _natural_answer(client)).token_ids) + 4
    reply = await client.chat(_SHORT_QUESTION, ignore_eos=False, min_tokens=least, max_tokens=least)
    expect_equal(len(reply.token_ids), least, "length")


async def structured_outputs(client: Client) -> str:
    """No model writes these by chance."""
    schema = {"type": "array", "items": {"enum": [7, "x"]}, "minItems": 2, "maxItems": 2}
    free: Json = {"ignore_eos": False, "max_tokens": 128}
    for backend in client.engine["grammar_backends"] or [None]:
        asked = {"regex": "[a-c]{2}-[0-9]", "backend": backend}
        reply = await client.complete(structured_outputs=asked, **free)
        expect(re.fullmatch("[a-c]{2}-[0-9]", reply.text), f"{backend} let {reply.text!r} through")
        expect_equal(reply.finish, "stop", "the reason")
        reply = await client.complete(
            structured_outputs={"json": schema, "backend": backend}, **free
        )
        text = "".join(reply.text.split())
        expect(re.fullmatch(r'\[(7|"x"),(7|"x")]', text), f"{backend} let {reply.text!r} through")
    return " and ".join(client.engine["grammar_backends"])


async def speculation_metrics(client: Client) -> str:
    """Of the checks so far, and of one prompt that any drafter can guess."""
    await client.complete("red green blue " * 8, max_tokens=24)

    async def counts() -> list[Json]:
        workers = (await client.get("/dyn/status"))["workers"]
        return [rank["speculation"] for w in workers for rank in w["ranks"] if rank["speculation"]]

    skip_unless(await eventually(counts, 1), "no rank reports any speculation")
    first = (await counts())[0]
    expect(first["drafts"] and first["accepted_tokens"] <= first["drafted_tokens"], f"odd: {first}")
    return f"{first['accepted_tokens']} of {first['drafted_tokens']} drafted tokens were accepted"


async def abort(client: Client) -> None:
    skip_unless(client.takes("ignore_eos"), "the backend refuses ignore_eos")
    length = client.engine["context_length"] - len(await client.tokenize(COUNTING))
    length = min(length, client.max_tokens_cap or length)
    count, was_running = 0, False

    async def idle() -> bool:
        return not (await client.total("engine_running") or await client.total("engine_waiting"))

    async def under_way() -> bool:
        nonlocal was_running
        return (was_running := count > 8 and not await idle())

    async def read(events: AsyncIterator[Json]) -> None:
        nonlocal count
        async for event in events:
            count += len(event["choices"][0]["token_ids"])

    await eventually(idle, _ABORT_S[1])
    async with client.stream(max_tokens=length) as events:
        started = time.monotonic()
        await wait_first(read(events), eventually(under_way, _ABORT_S[1]))
        skip_unless(was_running, "the engine never reported the request as running")
        rest_s = (time.monotonic() - started) * (length - count) / count
    # An engine that runs on must not get the time to finish.
    skip_unless(rest_s > _ABORT_S[0], "the engine fills its context too soon to tell")
    patience_s = min(max(_ABORT_S[0], rest_s / 4), _ABORT_S[1])
    expect(await eventually(idle, patience_s), "the engine runs on after the client has left")
    expect_equal(await client.total("active_requests"), 0, "the router's open requests")


async def _middle_of_an_answer(client: Client) -> tuple[str, str]:
    """A few characters, and the text before their first place."""
    text = (await client.complete()).text
    word = text[len(text) // 2 :][:4]
    expect(word, "the answer has no text")
    return text.partition(word)[0], word


async def _chat_prompt(client: Client) -> list[int]:
    await client.chat(_SHORT_QUESTION, max_tokens=1)
    messages = [{"role": "user", "content": _SHORT_QUESTION}]
    return list((await client.post("/tokenize", messages=messages)).body["tokens"])


async def _natural_answer(client: Client) -> Reply:
    limit = min(512, client.engine["context_length"] // 2)
    reply = await client.chat(_SHORT_QUESTION, ignore_eos=False, max_tokens=limit)
    skip_unless(reply.finish == "stop", f"the model did not end its answer in {limit} tokens")
    return reply

"""Checks of how responses are streamed, counted, constrained and ended."""

import re
import time
from collections.abc import AsyncIterator

from dyn_cli.commands.verify.client import (
    COUNTING_PROMPT,
    ConformanceClient,
    JsonObject,
    poll_until,
)
from dyn_cli.commands.verify.results import expect, expect_equal, skip_unless
from dyn_cli.core.tasks import wait_all, wait_first

_SHORT_QUESTION = "What is the capital of France? Answer in one word."
# More than any engine's own default for max_tokens: SGLang's is 128, and TensorRT-LLM's is 32.
_LONG_RESPONSE_TOKENS = 136
_MIN_ABORT_WAIT_S = 2
_MAX_TOKENS_FOR_BUDGET_OF_4 = 24  # with the opening markup, and the end of a character
_MAX_ABORT_WAIT_S = 30


async def check_streaming(client: ConformanceClient) -> None:
    """Check that a stream has the same output as a whole response, in more than one chunk."""
    whole = await client.complete(max_tokens=32)
    async with client.stream(max_tokens=32) as chunks:
        choices = [chunk["choices"][0] async for chunk in chunks]
    expect_equal([n for c in choices for n in c["token_ids"]], whole.token_ids, "streamed tokens")
    expect_equal("".join(choice["text"] for choice in choices), whole.text, "streamed text")
    expect(len(choices) > 1, "the whole response arrived in one chunk")


async def check_determinism(client: ConformanceClient) -> None:
    """Check that a greedy response is the same alone and in a batch."""
    alone = await client.complete()
    for response in await wait_all(*(client.complete() for _ in range(4))):
        expect_equal(response.token_ids, alone.token_ids, "a greedy response in a batch")


async def check_usage(client: ConformanceClient) -> None:
    """Check the token counts, and that no token is repeated or lost between engine and client."""
    response, prompt = await client.complete(), await client.tokenize(COUNTING_PROMPT)
    usage, output = response.body["usage"], response.token_ids
    expect_equal(usage["prompt_tokens"], len(prompt), "prompt_tokens")
    expect_equal(usage["completion_tokens"], len(output), "completion_tokens")
    expect(response.cached_tokens <= len(prompt), "more tokens were cached than the prompt has")
    # With the output's first tokens appended to the prompt, the model must continue that output.
    continuation = await client.complete(prompt + output[:4], max_tokens=4)
    ignores_prompt = continuation.token_ids == output[:4]  # as a toy backend may
    if not ignores_prompt:
        expect_equal(continuation.token_ids, output[4:8], "the continuation of a response")


async def check_max_tokens(client: ConformanceClient) -> None:
    skip_unless(client.accepts("ignore_eos"), "the backend does not support ignore_eos")
    longest = client.max_tokens_cap or client.engine["context_length"] // 2
    for limit in (1, min(_LONG_RESPONSE_TOKENS, longest)):
        response = await client.complete(max_tokens=limit)
        actual = len(response.token_ids), response.finish_reason
        expect_equal(actual, (limit, "length"), "length and finish_reason")


async def check_n(client: ConformanceClient) -> None:
    single = await client.complete()
    choices = (await client.complete(n=3)).body["choices"]
    expect_equal([c["token_ids"] for c in choices], [single.token_ids] * 3, "greedy choices")


async def check_stop(client: ConformanceClient) -> None:
    before, stop = await _pick_stop_string(client)
    response = await client.complete(stop=["never written", stop])
    actual = response.text, response.finish_reason
    expect_equal(actual, (before, "stop"), "text and finish_reason")


async def check_include_stop_str_in_output(client: ConformanceClient) -> None:
    before, stop = await _pick_stop_string(client)
    response = await client.complete(stop=stop, include_stop_str_in_output=True)
    expect_equal(response.text, before + stop, "text")


async def check_stop_token_ids(client: ConformanceClient) -> None:
    """Check that a stop token ends the response, with and without `ignore_eos`."""
    for ignore_eos in {False, client.accepts("ignore_eos")}:
        # Each value needs its own reference, because an end-of-sequence token may come first.
        output = (await client.complete(ignore_eos=ignore_eos)).token_ids
        expect(output, "the response has no tokens")
        stop_id = output[len(output) // 2]
        expected = output[: output.index(stop_id) + 1], "stop"
        response = await client.complete(stop_token_ids=[stop_id], ignore_eos=ignore_eos)
        actual = response.token_ids, response.finish_reason
        expect_equal(actual, expected, "tokens and finish_reason")


async def check_skip_special_tokens(client: ConformanceClient) -> None:
    """Check that special tokens can be shown. A chat prompt makes the model generate one."""
    await client.chat(_SHORT_QUESTION, max_tokens=1)  # skips the check if the model cannot chat
    messages = [{"role": "user", "content": _SHORT_QUESTION}]
    prompt = (await client.post("/tokenize", messages=messages)).body["tokens"]
    show_all = {"skip_special_tokens": False, "include_stop_str_in_output": True}
    response = await client.complete(prompt, ignore_eos=False, max_tokens=32, **show_all)
    expected = (await client.post("/detokenize", tokens=response.token_ids)).body["prompt"]
    expect_equal(response.text.strip(), expected.strip(), "text with special tokens")


async def check_truncate_prompt_tokens(client: ConformanceClient) -> None:
    prompt = await client.tokenize(f"Here are some numbers: {COUNTING_PROMPT}")
    response = await client.complete(prompt, truncate_prompt_tokens=8)
    expect_equal(response.body["usage"]["prompt_tokens"], 8, "prompt_tokens")
    expect_equal(response.token_ids, (await client.complete(prompt[-8:])).token_ids, "tokens")


async def check_thinking_token_budget(client: ConformanceClient) -> None:
    await _require_reasoning(client)
    response = await client.chat(_SHORT_QUESTION, thinking_token_budget=4, max_tokens=48)
    num_tokens = response.body["usage"]["completion_tokens_details"]["reasoning_tokens"]
    expect(num_tokens <= _MAX_TOKENS_FOR_BUDGET_OF_4, f"the model reasoned for {num_tokens} tokens")
    expect(response.choice["message"]["content"], "no answer followed the reasoning")


async def check_include_reasoning(client: ConformanceClient) -> None:
    await _require_reasoning(client)
    response = await client.chat(_SHORT_QUESTION, include_reasoning=False, max_tokens=32)
    expect(not response.choice["message"].get("reasoning"), "the response has the reasoning")


async def check_ignore_eos(client: ConformanceClient) -> None:
    length = await _measure_natural_length(client) + 4
    response = await client.chat(_SHORT_QUESTION, ignore_eos=True, max_tokens=length)
    actual = len(response.token_ids), response.finish_reason
    expect_equal(actual, (length, "length"), "length and finish_reason")


async def check_min_tokens(client: ConformanceClient) -> None:
    length = await _measure_natural_length(client) + 4
    response = await client.chat(
        _SHORT_QUESTION, ignore_eos=False, min_tokens=length, max_tokens=length
    )
    expect_equal(len(response.token_ids), length, "length")


async def check_structured_outputs(client: ConformanceClient) -> str:
    """Check each grammar backend with a regex and a schema that no model matches by chance."""
    regex = "[a-c]{2}-[0-9]"
    schema = {"type": "array", "items": {"enum": [7, "x"]}, "minItems": 2, "maxItems": 2}
    fields: JsonObject = {"ignore_eos": False, "max_tokens": 128}
    for backend in client.engine["grammar_backends"] or [None]:
        name = backend or "the engine"
        constraint = {"regex": regex, "backend": backend}
        response = await client.complete(structured_outputs=constraint, **fields)
        matches = re.fullmatch(regex, response.text)
        expect(matches, f"{name} allowed {response.text!r}, which does not match the regex")
        expect_equal(response.finish_reason, "stop", "finish_reason")

        constraint = {"json": schema, "backend": backend}
        response = await client.complete(structured_outputs=constraint, **fields)
        matches = re.fullmatch(r'\[(7|"x"),(7|"x")]', "".join(response.text.split()))
        expect(matches, f"{name} allowed {response.text!r}, which does not match the schema")
    return " and ".join(client.engine["grammar_backends"])


async def check_speculation_metrics(client: ConformanceClient) -> str:
    """Check the speculative decoding counters, after a prompt that any drafter can predict."""
    await client.complete("red green blue " * 8, max_tokens=24)

    async def fetch_counters() -> list[JsonObject]:
        return [rank["speculation"] for rank in await client.fetch_ranks() if rank["speculation"]]

    skip_unless(await poll_until(fetch_counters, 1), "no rank reports speculative decoding")
    counters = (await fetch_counters())[0]
    accepted, drafted = counters["accepted_tokens"], counters["drafted_tokens"]
    expect(counters["drafts"] and accepted <= drafted, f"implausible counters: {counters}")
    return f"{accepted} of {drafted} draft tokens were accepted"


async def check_abort(client: ConformanceClient) -> None:
    """Check that the engine stops generating when the client disconnects."""
    skip_unless(client.accepts("ignore_eos"), "the backend does not support ignore_eos")
    max_tokens = client.engine["context_length"] - len(await client.tokenize(COUNTING_PROMPT))
    max_tokens = min(max_tokens, client.max_tokens_cap or max_tokens)
    received_tokens, was_running = 0, False

    async def is_idle() -> bool:
        ranks = await client.fetch_ranks()
        return not any(rank["engine_running"] or rank["engine_waiting"] for rank in ranks)

    async def is_running() -> bool:
        nonlocal was_running
        was_running = received_tokens > 8 and not await is_idle()
        return was_running

    async def count_tokens(chunks: AsyncIterator[JsonObject]) -> None:
        nonlocal received_tokens
        async for chunk in chunks:
            received_tokens += len(chunk["choices"][0]["token_ids"])

    await poll_until(is_idle, _MAX_ABORT_WAIT_S)
    async with client.stream(max_tokens=max_tokens) as chunks:
        started_at = time.monotonic()
        await wait_first(count_tokens(chunks), poll_until(is_running, _MAX_ABORT_WAIT_S))
        skip_unless(was_running, "the engine never reported the request as running")
        seconds_per_token = (time.monotonic() - started_at) / received_tokens
        remaining_s = seconds_per_token * (max_tokens - received_tokens)
    # The wait must end well before an engine that ignores the abort would finish by itself.
    skip_unless(remaining_s > _MIN_ABORT_WAIT_S, "the response ends too soon to test an abort")
    wait_s = min(max(_MIN_ABORT_WAIT_S, remaining_s / 4), _MAX_ABORT_WAIT_S)
    has_stopped = await poll_until(is_idle, wait_s)
    expect(has_stopped, "the engine kept generating after the client disconnected")
    active_requests = sum(rank["active_requests"] for rank in await client.fetch_ranks())
    expect_equal(active_requests, 0, "the router's count of active requests")


async def _require_reasoning(client: ConformanceClient) -> None:
    message = (await client.chat(_SHORT_QUESTION, max_tokens=32)).choice["message"]
    skip_unless(message.get("reasoning") and not message["content"], "the model does not reason")


async def _pick_stop_string(client: ConformanceClient) -> tuple[str, str]:
    """Pick a stop string from the greedy response. Return the text before it, and the string."""
    text = (await client.complete()).text
    stop = text[len(text) // 2 :][:4]
    expect(stop, "the response has no text")
    return text.partition(stop)[0], stop


async def _measure_natural_length(client: ConformanceClient) -> int:
    """Return the number of tokens after which the model ends its response to a short question."""
    limit = min(512, client.engine["context_length"] // 2)
    response = await client.chat(_SHORT_QUESTION, ignore_eos=False, max_tokens=limit)
    has_ended = response.finish_reason == "stop"
    skip_unless(has_ended, f"the model did not end its response within {limit} tokens")
    return len(response.token_ids)

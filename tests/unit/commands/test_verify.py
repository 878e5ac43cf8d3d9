"""The conformance client and checks, against canned responses."""

import json

import httpx

from dyn_cli.commands.verify.checks import run_check
from dyn_cli.commands.verify.client import ConformanceClient
from dyn_cli.core.features import Features

STATUS = {
    "models": [{"max_tokens_cap": None}],
    "workers": [{"id": "worker-0", "engine": {"refuses": {}}, "ranks": [{"dp_rank": 0}]}],
}


def connect_to(handler):
    http = httpx.AsyncClient(transport=httpx.MockTransport(handler), base_url="http://server")
    return ConformanceClient(http, STATUS, Features())


def client_that_receives(**response):
    return connect_to(lambda _: httpx.Response(200, **response))


async def test_a_model_that_ends_its_response_early_passes_the_stop_token_check():
    def complete(request):
        body, eos_id = json.loads(request.content), 2
        stop_ids = body.get("stop_token_ids", []) + ([] if body["ignore_eos"] else [eos_id])
        length = min(stop_ids, default=body["max_tokens"] - 1) + 1  # the model counts from 0
        choice = {"token_ids": [*range(length)], "finish_reason": "stop" if stop_ids else "length"}
        return httpx.Response(200, json={"choices": [choice]})

    assert (await run_check("stop_token_ids", connect_to(complete))).result == "pass"


async def test_a_stream_may_hold_keep_alive_comments_and_unicode_line_separators():
    client = client_that_receives(text=': ping\n\ndata: {"text": "a\u2028b"}\n\ndata: [DONE]\n\n')
    async with client.stream() as chunks:
        assert [chunk async for chunk in chunks] == [{"text": "a\u2028b"}]


async def test_too_few_prompt_logprobs_fail_their_check():
    body = {"tokens": [1, 2, 3], "choices": [{"prompt_logprobs": [None, {"2": {}}]}]}
    result = await run_check("prompt_logprobs", client_that_receives(json=body))
    assert (result.result, result.detail) == (
        "FAIL",
        "the number of prompt logprobs: expected 3, got 2",
    )

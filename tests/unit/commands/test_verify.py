"""The conformance client and checks, against canned responses."""

import httpx

from dyn_cli.commands.verify.checks import run_check
from dyn_cli.commands.verify.client import ConformanceClient
from dyn_cli.core.features import Features

STATUS = {
    "models": [{"max_tokens_cap": None}],
    "workers": [{"id": "worker-0", "engine": {"refuses": {}}, "ranks": [{"dp_rank": 0}]}],
}


def client_that_receives(**response):
    transport = httpx.MockTransport(lambda _: httpx.Response(200, **response))
    http = httpx.AsyncClient(transport=transport, base_url="http://server")
    return ConformanceClient(http, STATUS, Features())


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

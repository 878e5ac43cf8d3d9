"""The HTTP client with which the conformance checks send their requests."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import httpx

from dyn_cli.commands.verify.results import CheckNotPassed
from dyn_cli.core.features import Features

JsonObject = dict[str, Any]

# Every model is sure of how this goes on, so numerical differences between batches do not change
# its greedy tokens.
COUNTING_PROMPT = "1, 2, 3, 4, 5,"
_POLL_INTERVAL_S = 0.1
# These override the model's default sampling parameters. No backend rejects a neutral value.
_NEUTRAL_SAMPLING = {
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}


@dataclass(frozen=True, slots=True)
class ConformanceResponse:
    """A successful response. The properties read the first choice of a completion."""

    body: JsonObject
    headers: httpx.Headers

    @property
    def choice(self) -> JsonObject:
        first: JsonObject = self.body["choices"][0]
        return first

    @property
    def token_ids(self) -> list[int]:
        return list(self.choice["token_ids"])

    @property
    def text(self) -> str:
        return str(self.choice["text"])

    @property
    def finish_reason(self) -> str:
        return str(self.choice["finish_reason"])

    @property
    def cached_tokens(self) -> int:
        """The number of prompt tokens that the engine found in its cache."""
        return int(self.body["usage"]["prompt_tokens_details"]["cached_tokens"])

    @property
    def expected_cached_tokens(self) -> int:
        """The number of prompt tokens that the router expected the engine to have cached."""
        return int(self.headers["x-dyn-expected-cached-tokens"])

    @property
    def target(self) -> JsonObject:
        """The rank that served the request, in the form of the request field `dyn`."""
        return {
            "worker": self.headers["x-dyn-worker"],
            "dp_rank": int(self.headers["x-dyn-dp-rank"]),
        }


class ConformanceClient:
    """Sends requests to the server under test. An error response ends the running check."""

    def __init__(self, http: httpx.AsyncClient, status: JsonObject, features: Features) -> None:
        """`status` is the server's `/dyn/status`, and `features` is what its backend declares."""
        self._http = http
        self.features = features
        self.field_under_test: str | None = None
        """The request field that the running check tests, if it tests one."""
        self.max_tokens_cap: int | None = status["models"][0]["max_tokens_cap"]
        self.engine: JsonObject = status["workers"][0]["engine"]
        self.targets: list[JsonObject] = [
            {"worker": worker["id"], "dp_rank": rank["dp_rank"]}
            for worker in status["workers"]
            for rank in worker["ranks"]
        ]
        """Every rank, in the form in which the request field `dyn` pins a request to it."""
        self._defaults = _NEUTRAL_SAMPLING | {"max_tokens": 12, "return_token_ids": True}
        for name, value in {"temperature": 0, "ignore_eos": True}.items():
            if self.accepts(name):
                self._defaults[name] = value

    def accepts(self, field: str) -> bool:
        """Return whether the engine accepts requests that use `field`."""
        return field not in self.engine["refuses"]

    async def complete(
        self, prompt: str | list[int] = COUNTING_PROMPT, **fields: Any
    ) -> ConformanceResponse:
        """Request a completion: by default greedy and of a fixed length, if the backend can."""
        return await self.post("/v1/completions", **self._defaults | {"prompt": prompt} | fields)

    async def chat(self, content: str, **fields: Any) -> ConformanceResponse:
        """Request a chat completion, or skip the check if the model has no chat template."""
        messages = [{"role": "user", "content": content}]
        if (await self._http.post("/tokenize", json={"messages": messages})).status_code == 400:
            raise CheckNotPassed("skipped", "the model has no usable chat template")
        return await self.post("/v1/chat/completions", messages=messages, **self._defaults | fields)

    @asynccontextmanager
    async def stream(self, **fields: Any) -> AsyncIterator[AsyncIterator[JsonObject]]:
        """Stream the chunks of a completion. Leaving the block disconnects from the server."""
        body = self._defaults | {"prompt": COUNTING_PROMPT, "stream": True} | fields
        async with self._http.stream("POST", "/v1/completions", json=body) as response:
            if response.is_error:
                await response.aread()
            self._raise_for_status(response)
            yield _iter_chunks(response)

    async def post(self, path: str, **body: Any) -> ConformanceResponse:
        response = await self._http.post(path, json=body)
        self._raise_for_status(response)
        return ConformanceResponse(response.json(), response.headers)

    async def upload(self, path: str, file: bytes) -> JsonObject:
        response = await self._http.post(path, files={"file": file})
        self._raise_for_status(response)
        return dict(response.json())

    async def get(self, path: str) -> JsonObject:
        response = await self._http.get(path)
        self._raise_for_status(response)
        return dict(response.json())

    async def is_healthy(self) -> bool:
        try:
            return (await self._http.get("/health", timeout=10)).is_success
        except httpx.TransportError:
            return False

    async def tokenize(self, text: str) -> list[int]:
        return list((await self.post("/tokenize", prompt=text)).body["tokens"])

    async def fetch_ranks(self) -> list[JsonObject]:
        """Return the current statistics of every rank, from `/dyn/status`."""
        workers = (await self.get("/dyn/status"))["workers"]
        return [rank for worker in workers for rank in worker["ranks"]]

    def _raise_for_status(self, response: httpx.Response) -> None:
        """End the check if the response is an error. Only an unexpected error is a failure."""
        if not response.is_error:
            return
        error = response.json()["error"]
        if response.status_code == 400:
            if not self.accepts(error["param"]):
                raise CheckNotPassed("refused", error["message"])
            if error["param"] in ("prompt", "max_tokens"):
                raise CheckNotPassed("skipped", "the context is too short for this check")
            # When the engine itself rejects a field, only its message names that field.
            if self.field_under_test in re.findall(r"\w+", error["message"]):
                raise CheckNotPassed("refused", error["message"])
        raise CheckNotPassed("FAIL", f"HTTP {response.status_code}: {error['message']}")


async def poll_until(condition: Callable[[], Awaitable[object]], timeout_s: float) -> bool:
    """Return whether `condition` becomes true within `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not await condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(_POLL_INTERVAL_S)
    return True


async def _iter_chunks(response: httpx.Response) -> AsyncIterator[JsonObject]:
    """Yield the JSON of each server-sent event, and fail the check unless `[DONE]` ends them."""
    # httpx's `aiter_lines` would also split at U+2028, which JSON allows inside a string.
    partial_line = b""
    async for received in response.aiter_bytes():
        *lines, partial_line = (partial_line + received).split(b"\n")
        for line in lines:
            if line == b"data: [DONE]":
                return
            if not line.startswith(b"data: "):  # a blank line, or a keep-alive comment
                continue
            chunk = json.loads(line.removeprefix(b"data: "))
            if "error" in chunk:
                message = chunk["error"]["message"]
                raise CheckNotPassed("FAIL", f"the stream ended with an error: {message}")
            yield chunk
    raise CheckNotPassed("FAIL", "the stream ended without [DONE]")

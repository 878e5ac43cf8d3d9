"""The requests that the checks are made of."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import httpx

from dyn_cli.commands.verify.verdict import Unmet
from dyn_cli.core.features import Features

Json = dict[str, Any]

# Any model is sure of what follows, so rounding that varies with the batch changes no greedy token.
COUNTING = "1, 2, 3, 4, 5,"
_POLL_S = 0.1
# These replace the model's defaults. No backend refuses a neutral value.
_NEUTRAL = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
_NEUTRAL |= {"presence_penalty": 0, "frequency_penalty": 0}


@dataclass(frozen=True, slots=True)
class Reply:
    body: Json
    headers: httpx.Headers

    @property
    def choice(self) -> Json:
        first: Json = self.body["choices"][0]
        return first

    @property
    def token_ids(self) -> list[int]:
        return list(self.choice["token_ids"])

    @property
    def text(self) -> str:
        return str(self.choice["text"])

    @property
    def finish(self) -> str:
        return str(self.choice["finish_reason"])

    @property
    def cached_tokens(self) -> int:
        return int(self.body["usage"]["prompt_tokens_details"]["cached_tokens"])

    @property
    def expected_cached_tokens(self) -> int:
        return int(self.headers["x-dyn-expected-cached-tokens"])

    @property
    def target(self) -> Json:
        return {
            "worker": self.headers["x-dyn-worker"],
            "dp_rank": int(self.headers["x-dyn-dp-rank"]),
        }


class Client:
    def __init__(self, http: httpx.AsyncClient, status: Json, features: Features) -> None:
        self._http = http
        self.features = features
        self.under_test: str | None = None
        """The request field that the running check is for."""
        self.max_tokens_cap: int | None = status["models"][0]["max_tokens_cap"]
        self.engine: Json = status["workers"][0]["engine"]
        self.targets: list[Json] = [
            {"worker": worker["id"], "dp_rank": rank["dp_rank"]}
            for worker in status["workers"]
            for rank in worker["ranks"]
        ]
        wanted = {"temperature": 0, "ignore_eos": True}
        self._defaults = _NEUTRAL | {"max_tokens": 12, "return_token_ids": True}
        self._defaults |= {name: value for name, value in wanted.items() if self.takes(name)}

    def takes(self, field: str) -> bool:
        return field not in self.engine["refuses"]

    async def complete(self, prompt: str | list[int] = COUNTING, **fields: Any) -> Reply:
        """Greedy and of a fixed length, as far as the backend allows, unless `fields` differ."""
        return await self.post("/v1/completions", **self._defaults | {"prompt": prompt} | fields)

    async def chat(self, question: str, **fields: Any) -> Reply:
        """Skips the check if the model cannot chat."""
        await self._require_template(messages := [{"role": "user", "content": question}])
        return await self.post("/v1/chat/completions", messages=messages, **self._defaults | fields)

    @asynccontextmanager
    async def stream(self, **fields: Any) -> AsyncIterator[AsyncIterator[Json]]:
        """The events of a completion. Leaving the block hangs up."""
        body = self._defaults | {"prompt": COUNTING, "stream": True} | fields
        async with self._http.stream("POST", "/v1/completions", json=body) as response:
            if response.is_error:
                await response.aread()
            self._check(response)
            yield _events(response)

    async def post(self, route: str, **body: Any) -> Reply:
        response = await self._http.post(route, json=body)
        self._check(response)
        return Reply(response.json(), response.headers)

    async def get(self, route: str) -> Json:
        self._check(response := await self._http.get(route))
        return dict(response.json())

    async def is_serving(self) -> bool:
        try:
            return (await self._http.get("/health", timeout=10)).is_success
        except httpx.TransportError:
            return False

    async def tokenize(self, text: str) -> list[int]:
        return list((await self.post("/tokenize", prompt=text)).body["tokens"])

    async def total(self, field: str) -> int:
        """Over all ranks in /dyn/status."""
        workers = (await self.get("/dyn/status"))["workers"]
        return sum(int(rank[field]) for worker in workers for rank in worker["ranks"])

    async def _require_template(self, messages: list[dict[str, str]]) -> None:
        if (await self._http.post("/tokenize", json={"messages": messages})).status_code == 400:
            raise Unmet("skipped", "the model cannot chat")

    def _check(self, response: httpx.Response) -> None:
        if not response.is_error:
            return
        error = response.json()["error"]
        if response.status_code == 400 and not self.takes(error["param"]):
            raise Unmet("refused", error["message"])
        if response.status_code == 400 and error["param"] in ("prompt", "max_tokens"):
            raise Unmet("skipped", "the context is too short for this check")
        if response.status_code == 400 and self.under_test in re.findall(r"\w+", error["message"]):
            raise Unmet("refused", error["message"])  # by the engine itself
        raise Unmet("FAIL", f"HTTP {response.status_code}: {error['message']}")


async def eventually(condition: Callable[[], Awaitable[object]], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not await condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(_POLL_S)
    return True


async def _events(response: httpx.Response) -> AsyncIterator[Json]:
    async for line in response.aiter_lines():
        if line == "data: [DONE]":
            return
        if line:
            if "error" in (event := json.loads(line.removeprefix("data: "))):
                raise Unmet("FAIL", f"the stream broke off: {event['error']['message']}")
            yield event
    raise Unmet("FAIL", "the stream ended without [DONE]")

"""Sends conversations to the server, from a fixed number of clients or on a schedule."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

import msgspec

from dyn_cli.commands.bench.client import StreamingClient
from dyn_cli.commands.bench.conversation import BenchConversation, Json
from dyn_cli.commands.bench.response import TimedResponse
from dyn_cli.commands.bench.single_requests import WholeResponse
from dyn_cli.core.tasks import task_group, wait_all

_STREAMING_FIELDS = {"stream": True, "stream_options": {"include_usage": True}}


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadGenerator:
    """Turns conversations into streamed requests, and passes each response to `on_response`."""

    client: StreamingClient
    fields: Mapping[str, Any]
    """Fields for the body of every request. A value of None removes its field."""
    on_response: Callable[[TimedResponse], None]
    use_completions: bool = False
    think_s: float = 0
    """The mean pause before each follow-up message."""
    random: Random = field(default_factory=Random)

    async def run_closed_loop(
        self, conversations: Iterable[BenchConversation], concurrency: int
    ) -> None:
        """Keep `concurrency` conversations going, and start the next one when one ends."""
        remaining = iter(conversations)

        async def run_client() -> None:
            for conversation in remaining:
                await self._run_conversation(conversation)

        await wait_all(*(run_client() for _ in range(concurrency)))

    async def run_open_loop(self, conversations: Iterable[BenchConversation]) -> None:
        """Start each conversation at its `start_s`, so that a slow server gets the same load."""
        loop = asyncio.get_running_loop()
        started_at = loop.time()
        async with task_group() as tasks:
            for conversation in conversations:
                await asyncio.sleep(started_at + conversation.start_s - loop.time())
                tasks.create_task(self._run_conversation(conversation))

    async def _run_conversation(self, conversation: BenchConversation) -> None:
        """Send every turn, even after a failure, so that all runs send as many requests."""
        single = conversation.single_request
        if single:
            body, content_type = single.encode({**self.fields, "ignore_eos": None})
            self.on_response(await self.client.post(single.path, body, content_type, WholeResponse))
            return
        messages = list(conversation.first_messages)
        response = await self._send(conversation, messages)
        for follow_up in conversation.follow_ups:
            if self.think_s:
                await asyncio.sleep(self.random.uniform(0, 2 * self.think_s))
            messages += follow_up.build_messages(response.text)
            response = await self._send(conversation, messages)

    async def _send(self, conversation: BenchConversation, messages: list[Json]) -> TimedResponse:
        body: dict[str, Any]
        if self.use_completions:
            path, body = "/v1/completions", {"prompt": "\n".join(m["content"] for m in messages)}
        else:
            path, body = "/v1/chat/completions", {"messages": messages}
            body["tools"] = conversation.tools or None
        body |= {"max_tokens": conversation.max_tokens, **_STREAMING_FIELDS, **self.fields}
        body = {name: value for name, value in body.items() if value is not None}
        response = await self.client.post(path, msgspec.json.encode(body))
        self.on_response(response)
        return response


def schedule_poisson_arrivals(
    conversations: Iterable[BenchConversation], requests_per_s: float, seed: int
) -> Iterator[BenchConversation]:
    """Give the conversations random start times. The rate counts each turn as a request."""
    random, start_s = Random(seed), 0.0
    for conversation in conversations:
        yield replace(conversation, start_s=start_s)
        start_s += random.expovariate(requests_per_s / (1 + len(conversation.follow_ups)))

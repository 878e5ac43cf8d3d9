"""Sends conversations, from a fixed number of clients or at their own times."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

import msgspec

from dyn_cli.commands.bench.answer import Answer
from dyn_cli.commands.bench.client import StreamingClient
from dyn_cli.commands.bench.workloads import Conversation
from dyn_cli.core.tasks import task_group, wait_all

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


@dataclass(frozen=True, slots=True, kw_only=True)
class Load:
    client: StreamingClient
    fields: Mapping[str, Any]
    """Of every body. One that is None is left out."""
    record: Callable[[Answer], None]
    chat: bool = True
    think_s: float = 0
    random: Random = field(default_factory=Random)

    async def with_clients(self, conversations: Iterable[Conversation], clients: int) -> None:
        remaining = iter(conversations)

        async def client() -> None:
            for conversation in remaining:
                await self._hold(conversation)

        await wait_all(*(client() for _ in range(clients)))

    async def when_due(self, conversations: Iterable[Conversation]) -> None:
        """However many are still open, so a slow server does not lighten its own load."""
        now = asyncio.get_running_loop().time
        start = now()
        async with task_group() as tasks:
            for conversation in conversations:
                await asyncio.sleep(start + conversation.due_s - now())
                tasks.create_task(self._hold(conversation))

    async def _hold(self, conversation: Conversation) -> None:
        """It goes on after a failure, so that every run sends the same number of requests."""
        messages = [{"role": "system", "content": conversation.system}] * bool(conversation.system)
        for turn, question in enumerate(conversation.questions):
            if turn and self.think_s:
                await asyncio.sleep(self.random.uniform(0, 2 * self.think_s))
            messages.append({"role": "user", "content": question})
            answer = await self._ask(messages, conversation.max_tokens)
            self.record(answer)
            messages.append({"role": "assistant", "content": answer.text})

    async def _ask(self, messages: list[dict[str, str]], max_tokens: int) -> Answer:
        body: dict[str, Any]
        if self.chat:
            path, body = "/v1/chat/completions", {"messages": messages}
        else:
            path, body = "/v1/completions", {"prompt": "\n".join(m["content"] for m in messages)}
        body |= {"max_tokens": max_tokens, **_STREAMED, **self.fields}
        sent = {name: value for name, value in body.items() if value is not None}
        return await self.client.ask(path, msgspec.json.encode(sent))


def at_rate(
    conversations: Iterable[Conversation], per_s: float, seed: int
) -> Iterator[Conversation]:
    """Poisson arrivals, of `per_s` requests and so of fewer conversations."""
    random, due_s = Random(seed), 0.0
    for conversation in conversations:
        yield replace(conversation, due_s=due_s)
        due_s += random.expovariate(per_s / len(conversation.questions))

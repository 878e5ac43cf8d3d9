"""A backend for dyn that answers every prompt with a greeting."""

import asyncio
from collections.abc import AsyncGenerator, Sequence

from dyn_cli import api


class HelloEngine:
    def __init__(self, launch: api.EngineLaunch) -> None:
        text = api.Text("Hello, world! Nice to meet you.", add_special_tokens=False)
        self._greeting = api.default_preprocessor(launch.card).encode(text).token_ids
        self._running = 0
        self.info = api.EngineInfo(
            backend="hello", version="1.0", context_length=2048, vocab_size=2**20
        )

    async def generate(self, request: api.Request) -> AsyncGenerator[api.EngineOutput, None]:
        self._running += 1
        try:  # dyn closes this generator when the client leaves, and at max_tokens
            while True:
                for token_id in self._greeting:
                    await asyncio.sleep(0.005)
                    yield api.EngineOutput([token_id])
                if not request.sampling.ignore_eos:
                    yield api.EngineOutput([], finish="stop")
                    return
        finally:
            self._running -= 1

    async def run(self, publish: api.PublishEvents) -> None:
        """An engine with a cache would publish its events here."""

    def load(self) -> list[api.RankLoad]:
        return [api.RankLoad(running=self._running)]

    def close(self) -> None:
        pass


def probe(args: Sequence[str], visible_gpus: int) -> api.Probe:
    if args:
        raise api.ConfigError(f"The hello backend has no flag {args[0]}.")
    return api.Probe(weights=())


BACKEND = api.Backend(
    name="hello",
    api_version=1,
    features=api.Features(honoured={"ignore_eos"}, inert={"temperature"}),
    probe=probe,
    start=HelloEngine,
)

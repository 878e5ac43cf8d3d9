"""An example backend for dyn that responds to every prompt with a greeting.

Install this package next to dyn, then run `dyn serve MODEL --backend hello`. dyn provides the HTTP
APIs, the tokenizer and the router. A backend only turns prompt token ids into output token ids.
"""

import asyncio
from collections.abc import AsyncGenerator, Sequence

from dyn_cli import api

GREETING = "Hello, world! Nice to meet you."


class HelloEngine:
    """An implementation of the `api.Engine` protocol. Each worker process creates one."""

    def __init__(self, launch: api.EngineLaunch) -> None:
        # A real backend imports its engine and loads the weights here. It must not import the
        # engine at the top of this module, because dyn's launcher imports the module too.
        preprocessor = api.default_preprocessor(launch.card)
        self._greeting = preprocessor.encode(api.Text(GREETING, add_special_tokens=False)).token_ids
        self._num_running = 0
        self.info = api.EngineInfo(
            backend="hello", version="1.0", context_length=2048, vocab_size=2**20
        )

    async def generate(self, request: api.Request) -> AsyncGenerator[api.EngineOutput, None]:
        """Yield the greeting token by token, and repeat it if the request sets `ignore_eos`."""
        self._num_running += 1
        try:
            while True:
                for token_id in self._greeting:
                    await asyncio.sleep(0.005)  # stands in for a decode step
                    yield api.EngineOutput([token_id])
                if not request.sampling.ignore_eos:
                    yield api.EngineOutput([], finish="stop")
                    return
        finally:
            # dyn closes this generator when the client disconnects and at `max_tokens`. A real
            # backend aborts the request in its engine here.
            self._num_running -= 1

    async def run(self, publish: api.PublishEvents) -> None:
        """Do background work. An engine with a prefix cache would publish its KV events here."""

    def load(self) -> list[api.RankLoad]:
        """Report the number of requests on each data-parallel rank. This engine has one rank."""
        return [api.RankLoad(running=self._num_running)]

    def close(self) -> None:
        """Release the engine's resources when the worker stops."""


def probe(args: Sequence[str], visible_gpus: int) -> api.Probe:
    """Validate the engine's flags before any worker starts, and report what a worker needs."""
    if args:
        raise api.ConfigError(f"The hello backend has no flag {args[0]}.")
    return api.Probe(weights=())  # no GPUs, and no weight files to download


BACKEND = api.Backend(
    name="hello",
    # Write the number itself, not `api.API_VERSION`, so that dyn can detect a mismatch.
    api_version=1,
    # `honoured` lists the features that the engine supports, and `inert` those that it accepts but
    # ignores. dyn rejects a request that uses any other feature.
    features=api.Features(honoured={"ignore_eos"}, inert={"temperature"}),
    probe=probe,
    start=HelloEngine,
)

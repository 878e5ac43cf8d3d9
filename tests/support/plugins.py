"""Backends that tests install as plug-ins. Each is `sim` with something changed."""

import asyncio
import dataclasses
import itertools
import os
import threading
from contextlib import aclosing
from pathlib import Path

from msgspec.structs import replace

from dyn_cli import api
from dyn_cli.backends import sim
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.features import FEATURES
from dyn_cli.core.tasks import wait_first

MALFORMED_OUTPUT_PROMPT = [13]  # `FaultyEngine` responds with an invalid finish reason
CRASH_PROMPT = [666]  # crashes `FragileEngine`
HANG_PROMPT = [667]  # hangs `FragileEngine`


def install_plugins(directory, **entry_points):
    """Write package metadata for these plug-ins, and return the environment that finds them.

    Each keyword is a backend's name, and its value is the name of a `Backend` in this module.
    """
    info = directory / "plugin-2.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 2.0\n")
    lines = [f"{name} = {__name__}:{target}" for name, target in entry_points.items()]
    (info / "entry_points.txt").write_text("\n".join(["[dyn.backends]", *lines]))
    return {"PYTHONPATH": os.pathsep.join([str(directory), str(Path(__file__).parents[2])])}


class FaultyEngine:
    """An engine with the adapter bugs that the `FAULTS` environment variable lists."""

    def __init__(self, launch):
        self._sim = sim.BACKEND.start(launch)
        self._faults = os.environ.get("FAULTS", "").split()
        self._count, self._orphans = itertools.count(), set()
        self.info, self.load = self._sim.info, self._sim.load
        if "no_blocks" in self._faults:
            self.info = replace(self.info, block_size=0)

    def _apply_request_faults(self, request):
        sampling = request.sampling
        if "own_default" in self._faults:
            sampling = replace(sampling, max_tokens=min(sampling.max_tokens, 128))
        if "drops_fields" in self._faults:
            sampling = replace(sampling, min_tokens=0, logprobs=None, prompt_logprobs=None)
        if "random" in self._faults:
            request = replace(request, token_ids=[*request.token_ids, next(self._count)])
        if "any_rank" in self._faults:
            request = replace(request, dp_rank=0)
        if "no_salt" in self._faults:
            request = replace(request, cache_salt=None)
        return replace(request, sampling=sampling)

    async def generate(self, request):
        if "dies" in self._faults:
            os._exit(1)
        if request.token_ids == MALFORMED_OUTPUT_PROMPT:
            yield api.EngineOutput([1], finish="eos")
        request, token_ids = self._apply_request_faults(request), []
        if "no_abort" in self._faults and request.sampling.max_tokens > 1000:
            self._orphans.add(asyncio.create_task(_drain(self._sim.generate(request))))
        async with aclosing(self._sim.generate(request)) as outputs:
            async for output in outputs:
                earlier = token_ids if "cumulative" in self._faults else []
                token_ids = [*earlier, *output.token_ids]
                yield replace(output, token_ids=token_ids)

    async def run(self, publish):
        await self._sim.run((lambda *_: None) if "no_events" in self._faults else publish)

    def close(self):
        if "hangs" in self._faults:
            threading.Event().wait()


class FragileEngine:
    """An engine that crashes or hangs on certain prompts and, like vLLM, cannot resume output."""

    def __init__(self, launch):
        self._sim = sim.BACKEND.start(launch)
        self._hung = asyncio.Event()
        self.info = replace(self._sim.info, resumes=False, isolates_slow_grammars=False)
        self.load, self.close = self._sim.load, self._sim.close

    def generate(self, request):
        assert not request.generated
        if request.token_ids == CRASH_PROMPT:
            os._exit(1)
        if request.token_ids == HANG_PROMPT:
            self._hung.set()
        return self._sim.generate(request)

    async def run(self, publish):
        await wait_first(self._hung.wait(), self._sim.run(publish))


async def _drain(outputs):
    async with aclosing(outputs):
        async for _ in outputs:
            pass


def _start_with_adapter_on_worker_1(launch):
    engine = sim.BACKEND.start(launch)
    if launch.scratch_dir.name == "worker-1":
        engine.info = replace(engine.info, adapters=("pirate",))
    return engine


def _derive_from_sim(name, **changes):
    # Unlike sim, an ordinary plug-in leaves these three fields at their defaults.
    defaults = {
        "probe_imports_engine": True,
        "validate_outputs": True,
        "supports_kv_offload": False,
    }
    return dataclasses.replace(sim.BACKEND, name=name, **defaults | changes)


FAULTY = _derive_from_sim("faulty", start=FaultyEngine)
FRAGILE = _derive_from_sim("fragile", start=FragileEngine)
BOASTFUL = _derive_from_sim("boastful", features=api.Features(honoured=set(FEATURES)))
ADAPTED = _derive_from_sim("adapted", start=_start_with_adapter_on_worker_1)
FUTURE = _derive_from_sim("future", api_version=api.API_VERSION + 1)
DATED = _derive_from_sim(
    "dated", start=FaultyEngine, requires={"msgspec": "msgspec"}, tested=("0.1", "0.2")
)


def _start_picky(launch):
    async def reject(name, path):
        raise ConfigError("This engine takes no adapter.")

    engine = sim.BACKEND.start(launch)
    engine.load_adapter = reject
    return engine


PICKY = dataclasses.replace(sim.BACKEND, name="picky", start=_start_picky)

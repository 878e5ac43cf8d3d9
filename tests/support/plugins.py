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
from dyn_cli.core.features import FEATURES
from dyn_cli.core.tasks import wait_first


def install(folder, **entry_points):
    """Variables under which dyn finds these backends, given by their names in this module."""
    (info := folder / "plugin-2.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 2.0\n")
    lines = [f"{name} = {__name__}:{target}" for name, target in entry_points.items()]
    (info / "entry_points.txt").write_text("\n".join(["[dyn.backends]", *lines]))
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[2])])}


class Faulty:
    """Has the faults that $FAULTS names."""

    def __init__(self, launch):
        self._sim = sim.BACKEND.start(launch)
        self._faults = os.environ["FAULTS"].split()
        self._count, self._orphans = itertools.count(), set()
        self.info, self.load = self._sim.info, self._sim.load
        if "no_blocks" in self._faults:
            self.info = replace(self.info, block_size=0)

    def _as_the_engine_sees(self, request):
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
        if request.token_ids == [13]:
            yield api.EngineOutput([1], finish="eos")
        request, so_far = self._as_the_engine_sees(request), []
        if "no_abort" in self._faults and request.sampling.max_tokens > 1000:
            self._orphans.add(asyncio.create_task(_drain(self._sim.generate(request))))
        async with aclosing(self._sim.generate(request)) as outputs:
            async for output in outputs:
                so_far = (
                    [*so_far, *output.token_ids]
                    if "cumulative" in self._faults
                    else output.token_ids
                )
                yield replace(output, token_ids=so_far)

    async def run(self, publish):
        await self._sim.run((lambda *_: None) if "no_events" in self._faults else publish)

    def close(self):
        if "hangs" in self._faults:
            threading.Event().wait()


POISON, TRAP = [666], [667]


class Fragile:
    """Like vLLM, it cannot resume. One prompt kills it, and after another it never steps again."""

    def __init__(self, launch):
        self._sim = sim.BACKEND.start(launch)
        self._hung = asyncio.Event()
        self.info = replace(self._sim.info, resumes=False)
        self.load, self.close = self._sim.load, self._sim.close

    def generate(self, request):
        assert not request.generated
        if request.token_ids == POISON:
            os._exit(1)
        if request.token_ids == TRAP:
            self._hung.set()
        return self._sim.generate(request)

    async def run(self, publish):
        await wait_first(self._hung.wait(), self._sim.run(publish))


async def _drain(outputs):
    async with aclosing(outputs):
        async for _ in outputs:
            pass


def _with_an_adapter_on_worker_1(launch):
    engine = sim.BACKEND.start(launch)
    if launch.scratch_dir.name == "worker-1":
        engine.info = replace(engine.info, adapters=("pirate",))
    return engine


def _like_sim(name, **changes):
    return dataclasses.replace(sim.BACKEND, name=name, **changes)


FAULTY = _like_sim("faulty", start=Faulty)
FRAGILE = _like_sim("fragile", start=Fragile)
BOASTFUL = _like_sim("boastful", features=api.Features(honoured=set(FEATURES)))
ADAPTED = _like_sim("adapted", start=_with_an_adapter_on_worker_1)
FUTURE = _like_sim("future", api_version=api.API_VERSION + 1)
DATED = _like_sim("dated", requires={"msgspec": "msgspec"}, tested=("0.1", "0.2"))

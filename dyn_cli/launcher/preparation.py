"""All that happens to a pool before its workers start, and so before any weights load."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from dyn_cli.core.backend import Probe
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.features import check_default_sampling
from dyn_cli.core.tasks import task_group
from dyn_cli.launcher.children import Children
from dyn_cli.launcher.frontends import Frontends
from dyn_cli.launcher.interpreter import Interpreter
from dyn_cli.launcher.model_source import ModelSource
from dyn_cli.launcher.offload import check_tiers
from dyn_cli.launcher.placement import Placement, place
from dyn_cli.launcher.plan import Pool
from dyn_cli.launcher.stages import Stages, choose_stages
from dyn_cli.launcher.surroundings import Surroundings
from dyn_cli.link.control import HelperPlan, Phase, Probed, ServeModel
from dyn_cli.link.helper import HelperJob
from dyn_cli.processing.survey import survey
from dyn_cli.worker.jobs import ProbeJob


@dataclass(frozen=True, slots=True)
class PreparedPool:
    pool: Pool
    python: Interpreter
    stages: Stages
    placements: Sequence[Placement]


class Preparation:
    def __init__(self, pool: Pool, children: Children, around: Surroundings) -> None:
        self._pool = pool
        self._children = children
        self._around = around
        self._display = around.display
        self._python = Interpreter.find(pool.settings.python)
        self._source = ModelSource(pool.settings, children)

    async def run(self, frontends: Frontends, startup_timeout_s: float) -> PreparedPool:
        installation = await asyncio.to_thread(self._python.require, self._pool.backend)
        for warning in installation.warnings:
            self._display.say(f"Warning: {warning}")
        if tiers := self._pool.settings.tiers:
            for notice in await asyncio.to_thread(list, check_tiers(tiers)):
                self._display.say(notice)
        self._display.phase("model", Phase(f"resolving {self._pool.settings.model}"))
        async with task_group() as tasks:
            introducing = tasks.create_task(self._introduce(frontends, startup_timeout_s))
            probe, placements = await self._probe()
        stages = introducing.result()
        await self._source.fetch_weights(stages.card, probe.weights)
        self._display.phase("model", Phase("on disk"), done=True)
        return PreparedPool(self._pool, self._python, stages, placements)

    async def _introduce(self, frontends: Frontends, startup_timeout_s: float) -> Stages:
        """Tells the frontends of the model, and waits until they can preprocess for it."""
        backend, settings = self._pool.backend, self._pool.settings.processing
        card = await self._source.card()
        check_default_sampling(card, backend.name, backend.features.refusals())
        found = await asyncio.to_thread(survey, card)
        engine_problem = await asyncio.to_thread(
            lambda: self._python.problem_with(self._python.inspect(backend, processors=True))
        )
        stages = choose_stages(card, found, settings, backend, engine_problem)
        for notice in stages.notices:
            self._display.say(notice)

        helpers = None
        if (stage := stages.preprocessor).code != "dyn":
            self._display.phase("frontend", Phase("starting the preprocessor"))
            must_chat = stage.reason == found.template_problem and bool(card.chat_templates)
            helpers = HelperPlan(
                job=HelperJob(
                    backend=backend.name, card=stages.card, stage=stage, must_chat=must_chat
                ),
                python=self._python.path,
                count=settings.helpers,
                startup_timeout_s=startup_timeout_s,
            )
        await frontends.serve_model(
            ServeModel(
                card=stages.card,
                preprocessor=stage,
                postprocessor=stages.postprocessor,
                helpers=helpers,
                stop_in_reasoning=settings.stop_in_reasoning,
            )
        )
        self._display.phase("frontend", Phase("listening"), done=True)
        return stages

    async def _probe(self) -> tuple[Probe, list[Placement]]:
        pool, machine, name = self._pool, self._around.machine, self._pool.backend.name
        self._display.phase(name, Phase("checking its arguments"))
        job = ProbeJob(backend=name, engine_args=pool.user_args, visible_gpus=len(machine.gpus))
        answer = await self._children.ask(
            name, "dyn_cli.worker.probe", job, Probed, self._python.path
        )
        names = Counter([*pool.settings.names, *answer.probe.adapters])
        if (commonest := names.most_common(1)[0])[1] > 1:
            raise ConfigError(f"Two models or adapters are named {commonest[0]}. Rename one.")
        gpus = answer.probe.gpus_per_worker
        placements = place(len(pool.worker_ids), gpus, machine, self._around.environ)
        self._display.phase(name, Phase("arguments accepted"), done=True)
        return answer.probe, placements

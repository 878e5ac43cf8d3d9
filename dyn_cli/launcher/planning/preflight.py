"""All that happens to pools before their workers start, and so before any weights load."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from dyn_cli.config.settings import ServerSettings
from dyn_cli.core.backend import Probe
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.features import check_default_sampling
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.tasks import task_group
from dyn_cli.ipc.control import HelperPoolSpec, ModelSpec, ProbeResult, StartupPhase
from dyn_cli.ipc.helper import HelperJob
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.devices.gpu_request import GpuRequest, resolve_gpu_request
from dyn_cli.launcher.executors.ray.job import RAY_MODULE, ray_job
from dyn_cli.launcher.models.source import ModelSource
from dyn_cli.launcher.planning.compatibility import check_kinship
from dyn_cli.launcher.planning.interpreter import Interpreter
from dyn_cli.launcher.planning.pools import PoolPlan
from dyn_cli.launcher.planning.processors import choose_stages
from dyn_cli.launcher.process_manager import ProcessManager
from dyn_cli.processing.model_kind import check_generates_text, describe_unserved_abilities
from dyn_cli.processing.model_support import inspect_model_support
from dyn_cli.worker.jobs import ProbeJob

Introduce = Callable[[ModelSpec], Awaitable[None]]


@dataclass(frozen=True, slots=True, eq=False)
class PreparedPool:
    pool: PoolPlan
    python: Interpreter
    model: ModelSpec
    probe: Probe
    gpus: GpuRequest
    """What each worker needs on this machine. Under Ray, that is nothing."""

    @property
    def name(self) -> str:
        return self.pool.settings.name

    @property
    def card(self) -> ModelCard:
        return self.model.card


class Preflight:
    def __init__(
        self, settings: ServerSettings, children: ProcessManager, around: LaunchContext
    ) -> None:
        self._settings = settings
        self._startup_timeout_s = settings.fault_tolerance.startup_timeout_s
        self._children = children
        self._around = around
        self._console = around.console
        self._prepared: list[PreparedPool] = []

    async def check(self, pools: Sequence[PoolPlan], introduce: Introduce) -> list[PreparedPool]:
        """`introduce` gets each model once, while the engine's arguments are being checked."""
        # A missing or unsupported engine in any pool must cost no download.
        pythons = [await asyncio.to_thread(self._interpreter, pool) for pool in pools]
        for pool, python in zip(pools, pythons, strict=True):
            self._console.show_phase("model", StartupPhase(f"resolving {pool.settings.model}"))
            async with task_group() as tasks:
                resolving = tasks.create_task(self._resolve(pool, python, introduce))
                probe = await self._probe(pool, python)
            model, gpus = resolving.result(), self._gpu_request(pool, probe)
            if probe.weights:  # a backend that loads none needs only the tokenizer
                check_generates_text(model.card)
            self._prepared.append(PreparedPool(pool, python, model, probe, gpus))
        self._check_names()
        return self._prepared

    async def fetch_weights(self) -> None:
        for each in () if self._settings.ray else self._prepared:  # each node fetches its own
            source = ModelSource(each.pool.settings, self._children)
            await source.fetch_weights(each.card, each.probe.weights)
        self._console.show_phase("model", StartupPhase("on disk"), done=True)

    def _gpu_request(self, pool: PoolPlan, probe: Probe) -> GpuRequest:
        if not self._settings.ray:
            return resolve_gpu_request(pool.settings, probe, self._around.machine)
        if probe.devices:
            raise ConfigError(
                f"{probe.devices_flag} cannot be combined with --dyn-ray, because Ray chooses each "
                "worker's GPUs. Remove one of them."
            )
        return GpuRequest(pool.settings.name, 0)

    def _interpreter(self, pool: PoolPlan) -> Interpreter:
        if self._settings.ray:  # here it would run only a preprocessor, so it need not be here
            with suppress(ConfigError):
                return Interpreter.find(pool.settings.python)
            return Interpreter.find(None)
        python = Interpreter.find(pool.settings.python)
        for warning in python.require(pool.backend).warnings:
            self._console.say(f"Warning: {warning}")
        return python

    async def _resolve(
        self, pool: PoolPlan, python: Interpreter, introduce: Introduce
    ) -> ModelSpec:
        model = await self._model(pool, python)
        kin = next((p for p in self._prepared if {*p.card.names} & {*model.card.names}), None)
        if kin:
            check_kinship(kin.name, kin.model, pool.settings.name, model)
        else:
            await introduce(model)
        return model

    async def _model(self, pool: PoolPlan, python: Interpreter) -> ModelSpec:
        backend, settings = pool.backend, pool.settings.processing
        card = await ModelSource(pool.settings, self._children).card()
        check_default_sampling(card, backend.name, backend.features.refusals())
        found = await asyncio.to_thread(inspect_model_support, card)
        engine_problem = await asyncio.to_thread(
            lambda: python.problem_with(python.inspect(backend, processors=True))
        )
        is_remote = self._settings.ray and card.chat_templates  # then the helper or worker says
        stages = choose_stages(
            card, found, settings, backend, None if is_remote else engine_problem
        )
        for warning in describe_unserved_abilities(card):
            self._console.say(f"Warning: {warning}")
        for notice in stages.notices:
            self._console.say(notice)
        helpers = None
        if (stage := stages.preprocessor).code != "dyn":
            must_chat = stage.reason == found.template_problem and bool(card.chat_templates)
            job = HelperJob(
                backend=backend.name, card=stages.card, stage=stage, must_chat=must_chat
            )
            helpers = HelperPoolSpec(
                job=job,
                python=python.path,
                count=settings.helpers,
                startup_timeout_s=self._startup_timeout_s,
            )
        return ModelSpec(
            card=stages.card,
            preprocessor=stage,
            postprocessor=stages.postprocessor,
            helpers=helpers,
            stop_in_reasoning=settings.stop_in_reasoning,
            allow_auto_truncate=pool.settings.allow_auto_truncate,
        )

    async def _probe(self, pool: PoolPlan, python: Interpreter) -> Probe:
        name, gpus = pool.backend.name, len(self._around.machine.gpus)
        self._console.show_phase(name, StartupPhase("checking its arguments"))
        job = ProbeJob(backend=name, engine_args=pool.user_args, visible_gpus=gpus)
        if self._settings.ray:
            remote = ray_job(self._settings, pool, job, Probe())
            probe = (await self._children.ask("ray", RAY_MODULE, remote, ProbeResult)).probe
        elif not pool.backend.probe_imports_engine:
            probe = pool.backend.probe(pool.user_args, gpus)
        else:
            module = "dyn_cli.worker.subprocesses.probe"
            probe = (await self._children.ask(name, module, job, ProbeResult, python.path)).probe
        self._console.show_phase(name, StartupPhase("arguments accepted"), done=True)
        return probe

    def _check_names(self) -> None:
        """Pools of one model may each have the same adapter."""
        by_model: dict[str, Counter[str]] = {}
        for each in self._prepared:
            names = Counter([*each.card.names, *each.probe.adapters])
            by_model[each.card.name] = by_model.get(each.card.name, Counter()) | names
        ((name, uses),) = sum(by_model.values(), Counter[str]()).most_common(1)
        if uses > 1:
            raise ConfigError(f"Two models or adapters are named {name}. Rename one.")

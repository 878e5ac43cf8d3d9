"""The checks that each pool passes before any weights are downloaded or loaded."""

import re
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from importlib.util import find_spec

from dyn_cli.backends.registry import GGUF_BACKEND
from dyn_cli.core.backend import Backend, Probe
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.features import check_default_sampling
from dyn_cli.core.media import MediaKind
from dyn_cli.core.model_card import GGUF_WEIGHTS, ModelCard
from dyn_cli.core.tasks import run_in_thread, task_group
from dyn_cli.ipc.control import HelperPoolSpec, ModelSpec, StartupPhase
from dyn_cli.ipc.helper import HelperJob
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.devices.gpu_request import GpuRequest
from dyn_cli.launcher.executors.base import Executor
from dyn_cli.launcher.models.gguf_names import is_gguf_model
from dyn_cli.launcher.models.source import ModelSource
from dyn_cli.launcher.planning.compatibility import check_pools_compatible
from dyn_cli.launcher.planning.interpreter import Interpreter
from dyn_cli.launcher.planning.pools import PoolPlan, PoolState, PreparedPool
from dyn_cli.launcher.planning.processors import choose_processors
from dyn_cli.processing.media_placeholders import list_media_kinds
from dyn_cli.processing.model_support import inspect_model_support
from dyn_cli.processing.task_files import check_architecture

RegisterModel = Callable[[ModelSpec], Awaitable[None]]


class Preflight:
    """One run of the checks, which turns each `PoolPlan` into a `PreparedPool`."""

    def __init__(self, context: LaunchContext, executor: Executor) -> None:
        self._context = context
        self._console = context.console
        self._executor = executor
        self._prepared: list[PreparedPool] = []

    async def check(
        self,
        pools: Sequence[PoolPlan],
        register_model: RegisterModel | None = None,
        *,
        starts_early: bool = False,
    ) -> list[PreparedPool]:
        """Check each pool's engine, arguments and model, downloading only the model's small files.

        `register_model` gets each model once, while the engine is still parsing its arguments.
        With `starts_early`, the processes that parse them go on to become the pools' workers.
        """
        for pool in pools:
            if not self._executor.is_local and is_gguf_model(pool.settings.model):
                raise ConfigError(
                    f"{pool.settings.model} is a GGUF model, which dyn cannot serve on Ray. Remove "
                    "--dyn-ray, or run `dyn worker` on each host."
                )
        # A missing or unsupported engine in any pool must cost no download.
        pythons = [await run_in_thread(self._executor.find_interpreter, p) for p in pools]
        if starts_early:
            await self._executor.start_early(pools, pythons)
        for pool, python in zip(pools, pythons, strict=True):
            self._console.show_phase("model", StartupPhase(f"resolving {pool.settings.model}"))
            if is_gguf_model(pool.settings.model):
                # A GGUF model's small files are inside its weights, which must wait for the probe.
                probe, gpus = await self._probe(pool, python)
                model = await self._resolve_model(pool, python, register_model)
            else:
                async with task_group() as tasks:
                    resolving = tasks.create_task(self._resolve_model(pool, python, register_model))
                    probe, gpus = await self._probe(pool, python)
                model = resolving.result()
            if probe.weights:  # a backend that loads no weights needs only the tokenizer
                await run_in_thread(check_architecture, model.card)
                _check_task(model.card, pool.backend)
            if self._context.settings.role != "worker":  # only a frontend decodes audio
                _check_audio_decoder(model.card)
            self._prepared.append(
                PreparedPool(pool, python, model, probe, gpus, PoolState(pool.settings.workers))
            )
        self._check_unique_names()
        return self._prepared

    async def _probe(self, pool: PoolPlan, python: Interpreter) -> tuple[Probe, GpuRequest]:
        name = pool.backend.name
        self._console.show_phase(name, StartupPhase("checking its arguments"))
        try:
            probe, gpus = await self._executor.probe(pool, python)
        except ConfigError as error:
            _name_flag_origins(error, pool)
            raise
        _check_weight_format(pool, probe)
        self._console.show_phase(name, StartupPhase("arguments accepted"), done=True)
        return probe, gpus

    async def _resolve_model(
        self, pool: PoolPlan, python: Interpreter, register_model: RegisterModel | None
    ) -> ModelSpec:
        model = await self._build_model_spec(pool, python)
        names = set(model.card.names)
        earlier = next((other for other in self._prepared if names & set(other.card.names)), None)
        if earlier:
            check_pools_compatible(earlier.name, earlier.model, pool.settings.name, model)
        elif register_model:
            await register_model(model)
        return model

    async def _build_model_spec(self, pool: PoolPlan, python: Interpreter) -> ModelSpec:
        backend, settings = pool.backend, pool.settings.processing
        source = ModelSource(pool.settings, self._context.processes)
        card = await source.fetch_card(self._context.run_dir)
        check_default_sampling(card, backend.name, backend.features.refusals())
        support = await run_in_thread(inspect_model_support, card)
        engine_problem = await run_in_thread(self._find_engine_problem, pool, python, card)
        processors = choose_processors(card, support, settings, backend, engine_problem)
        for kind in await run_in_thread(list_media_kinds, card):
            problem = _find_media_problem(kind, processors.card, backend)
            if problem:
                self._console.warning(
                    f"{card.name} also takes {kind} input, but {problem}. A new message with "
                    f"{kind} input gets HTTP 400."
                )
        for message in processors.messages:
            self._console.log(message)
        preprocessor, helpers = processors.preprocessor, None
        if preprocessor.code != "dyn":
            # If the engine's preprocessor is used only because dyn cannot render the template, it
            # must prove at its start that it can.
            must_chat = (
                bool(card.chat_templates) and preprocessor.reason == support.template_problem
            )
            job = HelperJob(
                backend=backend.name,
                card=processors.card,
                preprocessor=preprocessor,
                must_chat=must_chat,
            )
            helpers = HelperPoolSpec(
                job=job,
                python=python.path,
                count=settings.helpers,
                startup_timeout_s=self._context.settings.fault_tolerance.startup_timeout_s,
            )
        return ModelSpec(
            card=processors.card,
            preprocessor=preprocessor,
            postprocessor=processors.postprocessor,
            helpers=helpers,
            stop_in_reasoning=settings.stop_in_reasoning,
            allow_auto_truncate=pool.settings.allow_auto_truncate,
            media_access=pool.settings.media_access,
        )

    def _find_engine_problem(
        self, pool: PoolPlan, python: Interpreter, card: ModelCard
    ) -> str | None:
        """Return the reason why the engine's own processors cannot run, if one is known now."""
        # The engine may be installed only on other hosts, so leave it to the helper or worker to
        # report a problem. A model without a template can instead use dyn's own preprocessor.
        if card.chat_templates and not self._executor.is_local:
            return None
        return python.describe_problem(python.inspect(pool.backend, processors=True))

    def _check_unique_names(self) -> None:
        """Reject a name that is used twice, except by the pools of one model."""
        by_model: dict[str, Counter[str]] = {}
        for pool in self._prepared:
            names = Counter([*pool.card.names, *pool.probe.adapters])
            by_model[pool.card.name] = by_model.get(pool.card.name, Counter()) | names
        ((name, uses),) = sum(by_model.values(), Counter[str]()).most_common(1)
        if uses > 1:
            raise ConfigError(f"Two models or LoRA adapters are named {name}. Rename one of them.")


def _check_weight_format(pool: PoolPlan, probe: Probe) -> None:
    """Reject a GGUF model on a backend for Hugging Face's format, and the reverse."""
    model, backend = pool.settings.model, pool.backend.name
    if not is_gguf_model(model):
        if probe.weights == (GGUF_WEIGHTS,):
            raise ConfigError(
                f"The {backend} backend loads only GGUF models, and {model} does not name one. "
                "Pass a file such as model.gguf, or a repository and a quantization such as "
                "org/repo:Q4_K_M."
            )
    elif probe.weights and GGUF_WEIGHTS not in probe.weights:
        raise ConfigError(
            f"{model} is a GGUF model, which dyn does not load with the {backend} backend. Pass "
            f"--backend {GGUF_BACKEND}, or name the model's safetensors repository."
        )


def _name_flag_origins(error: ConfigError, pool: PoolPlan) -> None:
    """Add the file and line of each flag that an engine's error names, if a file has set it."""
    words = set(re.findall(r"--[\w.-]*\w", str(error)))
    from_files = (flag for flag in pool.flags if flag not in pool.settings.command_line_flags)
    places = [f"{f.args[0]} is set at {f.origin}." for f in from_files if f.args[0] in words]
    error.args = (" ".join([str(error), *places]),)


def _check_task(card: ModelCard, backend: Backend) -> None:
    """Reject a model whose task the backend lacks, unless the model can also generate text."""
    if card.task not in ("generate", *backend.features.honoured) and not card.chat_templates:
        raise ConfigError(
            f"The task of {card.name} is `{card.task}`, which the {backend.name} backend does not "
            "support. Pass --backend vllm or --backend transformers."
        )


def _check_audio_decoder(card: ModelCard) -> None:
    """Reject a speech recognition model if every request to it would fail."""
    if card.task == "transcribe" and not find_spec("av"):
        raise ConfigError(
            f"{card.name} is a speech recognition model, which needs dyn's `audio` extra. "
            f"Run `pip install av` for {sys.executable}."
        )


def _find_media_problem(kind: MediaKind, card: ModelCard, backend: Backend) -> str | None:
    if kind not in backend.features.honoured:
        return f"the {backend.name} backend does not"
    if kind not in card.media:
        return "dyn finds no placeholder for it in the model's chat template and tokenizer.json"
    return None

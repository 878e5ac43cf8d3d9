"""Pools, which are groups of identical workers, and the choice of their backend and arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from dyn_cli.backends.registry import (
    FALLBACK_BACKEND,
    GGUF_BACKEND,
    PREFERRED_BACKENDS,
    load_backend,
)
from dyn_cli.config.engine_flags import merge_engine_flags, remove_server_flags
from dyn_cli.config.settings import PoolSettings, ServerSettings
from dyn_cli.config.sources import EngineFlag
from dyn_cli.core.backend import Backend, Probe
from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.revision import ModelRevision
from dyn_cli.core.scaling import WorkerRange
from dyn_cli.ipc.control import ModelSpec
from dyn_cli.launcher.devices.gpu_request import GpuRequest
from dyn_cli.launcher.devices.machine import Machine
from dyn_cli.launcher.models.gguf_names import is_gguf_model
from dyn_cli.launcher.planning.interpreter import Installation, Interpreter


@dataclass(frozen=True, slots=True)
class PoolPlan:
    """A pool's backend and engine flags, which are known before anything is started."""

    settings: PoolSettings
    backend: Backend
    flags: Sequence[EngineFlag]
    notices: Sequence[str]

    @property
    def user_args(self) -> list[str]:
        """The engine arguments that the user gave, in the config file or on the command line."""
        return [arg for flag in self.flags for arg in flag.args]

    def build_engine_args(self, model: str, tokenizer: str | None) -> list[str]:
        """Return the user's arguments, preceded by those of dyn's options that the engine needs.

        Workers get local directories as `model` and `tokenizer`, so that none downloads them again.
        """
        tokenizer_mode = self.settings.tokenizer_mode
        options: dict[str, str | bool | None] = {
            "model": model,
            "tokenizer": tokenizer,
            "tokenizer-mode": None if tokenizer_mode == "auto" else tokenizer_mode,
            "trust-remote-code": self.settings.trust_remote_code,
            "download-dir": self.settings.download_dir,
        }
        args = []
        for name, flag in self.backend.takes.items():
            value = options[name]
            if value:
                args += [flag] if value is True else [flag, value]
        return args + self.user_args


@dataclass(slots=True)
class PoolState:
    """What commands have asked of a pool since its launch, and what its workers have shown."""

    limits: WorkerRange
    revision: ModelRevision = field(default_factory=ModelRevision)
    """The weights and adapters that every worker gets before it serves."""
    untried_adapters: set[str] = field(default_factory=set)
    """The adapters that were loaded while no worker served, and may yet be rejected."""
    is_updating: bool = False
    """Whether a command is changing the workers' revision, during which none may be stopped."""
    engine: EngineInfo | None = None
    """The info of the worker that started last, as it was before any revision."""
    startup_s: float = 0


@dataclass(frozen=True, slots=True, eq=False)
class PreparedPool:
    """A pool that has passed its preflight checks.

    Prepared pools compare by identity. A reload prepares new ones, and so replaces every worker.
    """

    plan: PoolPlan
    python: Interpreter
    model: ModelSpec
    probe: Probe
    gpus: GpuRequest
    """The GPUs that each worker needs on this machine. A worker on Ray needs none here."""
    state: PoolState

    @property
    def name(self) -> str:
        return self.plan.settings.name

    @property
    def card(self) -> ModelCard:
        return self.model.card


DesiredReplicas = Mapping[PreparedPool, int]
"""The number of workers that each pool should have."""


def plan_pools(
    settings: ServerSettings, machine: Machine, environ: Mapping[str, str]
) -> list[PoolPlan]:
    """Choose each pool's backend, and merge its engine flags from all sources."""
    return [_plan_pool(pool, settings, machine, environ) for pool in settings.pools]


def _plan_pool(
    pool: PoolSettings, settings: ServerSettings, machine: Machine, environ: Mapping[str, str]
) -> PoolPlan:
    notices = list(pool.file_notices)
    if pool.model_is_default:
        notices.append(f"No model was given, so dyn uses its default, {pool.model}.")
    name = pool.backend
    if name is None and is_gguf_model(pool.model):
        name = GGUF_BACKEND
        notices.append(f"Using the {name} backend, because the model is in GGUF format.")
    elif name is None:
        name, reason = _choose_backend(Interpreter.find(pool.python), machine, environ)
        notices.append(
            f"Using the {name} backend, because {reason}. Pass --backend to choose another."
        )
    backend = load_backend(name)
    if settings.tiers and not backend.supports_kv_offload:
        raise ConfigError(
            f"The {name} backend does not support KV cache offloading. Remove the --dyn-kv-* "
            "options."
        )
    gpus = len(set(pool.gpus) or machine.gpus)
    flags = _fill_in_gpu_count(pool.file_flags, gpus // pool.workers.high)
    for overrides in (pool.pool_flags, pool.command_line_flags):
        flags = merge_engine_flags(flags, overrides, backend.aliases)
    flags, flag_notices = remove_server_flags(flags, backend)
    return PoolPlan(pool, backend, flags, [*notices, *flag_notices])


def _fill_in_gpu_count(flags: Sequence[EngineFlag], gpus: int) -> list[EngineFlag]:
    """Resolve flags that mean "all GPUs". With fewer than two GPUs, such a flag is dropped."""
    return [
        replace(flag, args=(flag.args[0], str(gpus))) if flag.counts_gpus else flag
        for flag in flags
        if gpus > 1 or not flag.counts_gpus
    ]


def _choose_backend(
    python: Interpreter, machine: Machine, environ: Mapping[str, str]
) -> tuple[str, str]:
    """Return the name of the fastest backend that can run here, and the reason for the choice."""
    backends = {next(iter(b.requires)): b for b in map(load_backend, PREFERRED_BACKENDS)}
    reason = "it is the default and no other engine is installed"
    for module, version in python.find_versions(backends).items():
        backend = backends[module]
        if Installation(backend, version, ()).is_known_to_fail:
            reason = f"the installed {module} {version} is too old for dyn"
        elif machine.gpus or not backend.needs_gpu(version, environ):
            return backend.name, f"{module} {version} is installed"
        else:
            reason = f"the installed {module} needs a GPU and none is visible"
    return FALLBACK_BACKEND, reason

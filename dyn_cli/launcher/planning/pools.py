"""Pools, which are groups of identical workers, and the choice of their backend and arguments."""

from collections.abc import Collection, Mapping, Sequence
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
from dyn_cli.core.kv_transfer import WorkerRole, describe_mismatch
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.model_tasks import ModelTask, choose_task
from dyn_cli.core.revision import ModelRevision
from dyn_cli.core.scaling import WorkerRange
from dyn_cli.core.sizes import format_size
from dyn_cli.ipc.control import ModelSpec
from dyn_cli.launcher.devices.gpu_request import GpuRequest
from dyn_cli.launcher.devices.machine import Machine
from dyn_cli.launcher.models.gguf_names import is_gguf_model
from dyn_cli.launcher.planning.interpreter import Installation, Interpreter
from dyn_cli.launcher.planning.split import (
    choose_role,
    find_sharing_problem,
    read_default_host_budget,
    read_split_flags,
    size_default_host_tier,
)


@dataclass(frozen=True, slots=True)
class PoolPlan:
    """A pool's backend and engine flags, which are known before anything is started."""

    settings: PoolSettings
    backend: Backend
    flags: Sequence[EngineFlag]
    notices: Sequence[str]
    role: WorkerRole = "both"
    shares_kv: bool = False
    """Whether the workers serve their host tiers, if they have any, to other workers."""
    default_host_budget: int = 0
    """The bytes for all workers' host tiers, if the split needs those and the server has none."""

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

    @property
    def task(self) -> ModelTask:
        return choose_task(self.probe.task, self.card.task)


DesiredReplicas = Mapping[PreparedPool, int]
"""The number of workers that each pool should have."""


def plan_pools(
    settings: ServerSettings, machine: Machine, environ: Mapping[str, str]
) -> list[PoolPlan]:
    """Choose each pool's backend, and merge its engine flags from all sources."""
    plans = [_plan_pool(pool, settings, machine, environ) for pool in settings.pools]
    return (
        [_check_counterpart(plan, plans) for plan in plans] if settings.role == "serve" else plans
    )


def check_handoff_formats(pools: Collection[PreparedPool]) -> None:
    """Raise `ConfigError` if a started pool can exchange KV with no pool of the other role."""
    formats = {pool: pool.state.engine.handoff_format for pool in pools if pool.state.engine}
    started = [pool for pool in formats if formats[pool] and pool.plan.role != "both"]
    for pool in started:
        others = [p for p in started if p.card.name == pool.card.name]
        pairs = [
            (pool, other) if pool.plan.role == "prefill" else (other, pool)
            for other in others
            if other.plan.role != pool.plan.role
        ]
        mismatches = [describe_mismatch(formats[prefill], formats[d]) for prefill, d in pairs]
        if pairs and all(mismatches):
            prefill, decode = pairs[0]
            raise ConfigError(
                f"The pool {decode.name} cannot use the KV cache of the pool {prefill.name}: "
                f"{mismatches[0]}"
            )


def _check_counterpart(plan: PoolPlan, plans: Sequence[PoolPlan]) -> PoolPlan:
    """Require a pool of the other role for the same model, in a server that no worker can join."""
    needed = {"prefill": "decode", "decode": "prefill"}.get(plan.role)
    name = plan.settings.names[0]
    if not needed or any(p.role == needed and p.settings.names[0] == name for p in plans):
        return plan
    if plan.settings.role:
        raise ConfigError(
            f"{plan.settings.resolved['dyn-role'].origin}: {name} has {plan.role} workers, but no "
            f"{needed} workers. Use --dyn-prefill-workers, or add a pool with dyn-role: {needed}."
        )
    notice = f"The engine's flags name the role {plan.role}, but {name} has no {needed} workers."
    return replace(plan, role="both", notices=[*plan.notices, notice])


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
    try:
        backend = load_backend(name)
    except ConfigError as error:
        raise ConfigError(f"{pool.resolved['backend'].origin}: {error}") from error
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
    plan = _plan_kv_transfer(PoolPlan(pool, backend, flags, [*notices, *flag_notices]), settings)
    _check_nodes(plan, settings)
    return plan


def _plan_kv_transfer(plan: PoolPlan, settings: ServerSettings) -> PoolPlan:
    split = read_split_flags(plan.backend, plan.flags)
    problem = find_sharing_problem(settings, plan.backend)
    plan = replace(plan, role=choose_role(plan.settings, split), shares_kv=not problem)
    if plan.role == "both" or split.has_own_transport:
        return plan
    if problem:
        raise ConfigError(
            f"The prefill/decode split moves KV between the workers' host tiers, but {problem}. "
            "Change that, or remove --dyn-prefill-workers or --dyn-role."
        )
    if settings.tiers:
        return plan
    budget = read_default_host_budget()
    tiers = size_default_host_tier(budget, sum(pool.workers.high for pool in settings.pools))
    notice = (
        f"The prefill/decode split moves KV through {format_size(tiers.host.bytes)} of host memory "
        "for each worker, which bounds the length of a prompt's KV. --dyn-kv-host-size changes it."
    )
    return replace(plan, default_host_budget=budget, notices=[*plan.notices, notice])


def _check_nodes(plan: PoolPlan, settings: ServerSettings) -> None:
    if plan.settings.nodes.count == 1:
        return
    origin = plan.settings.resolved["nnodes"].origin
    if not plan.backend.follow:
        raise ConfigError(
            f"{origin}: the {plan.backend.name} backend cannot spread an engine over several "
            "hosts. Remove --nnodes, or pass --backend vllm or --backend sglang."
        )
    if settings.tiers or plan.default_host_budget:
        fix = "Remove the --dyn-kv-* options" if settings.tiers else "Use vLLM's NixlConnector"
        raise ConfigError(
            f"{origin}: dyn's KV tiers do not work for an engine on several hosts. {fix}."
        )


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

"""From a pool's settings to its backend and engine arguments. Nothing is started here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from dyn_cli.backends.registry import DEFAULT, FASTER_THAN_DEFAULT, load_backend
from dyn_cli.config.engine_flags import merge_engine_flags, remove_server_flags
from dyn_cli.config.settings import PoolSettings, ServerSettings
from dyn_cli.config.sources import EngineFlag
from dyn_cli.core.backend import Backend
from dyn_cli.core.errors import ConfigError
from dyn_cli.launcher.devices.machine import Machine
from dyn_cli.launcher.planning.interpreter import Installation, Interpreter


@dataclass(frozen=True, slots=True)
class PoolPlan:
    settings: PoolSettings
    backend: Backend
    flags: Sequence[EngineFlag]
    notices: Sequence[str]

    @property
    def user_args(self) -> list[str]:
        return [arg for flag in self.flags for arg in flag.args]

    def engine_args(self, model: str, tokenizer: str | None) -> list[str]:
        """Workers get local folders for `model` and `tokenizer`, so that none downloads again."""
        ours: dict[str, str | bool | None] = {
            "model": model,
            "tokenizer": tokenizer,
            "tokenizer-mode": mode if (mode := self.settings.tokenizer_mode) != "auto" else None,
            "trust-remote-code": self.settings.trust_remote_code,
            "download-dir": self.settings.download_dir,
        }
        args = []
        for name, flag in self.backend.takes.items():
            if value := ours[name]:
                args += [flag] if value is True else [flag, value]
        return args + self.user_args


def plan_pools(
    settings: ServerSettings, machine: Machine, environ: Mapping[str, str]
) -> list[PoolPlan]:
    pools: list[PoolPlan] = []
    for pool in settings.pools:
        notices = [f"No model was named, so this is {pool.model}."] if pool.model_is_default else []
        name = pool.backend
        if name is None:
            name, reason = _best_backend(Interpreter.find(pool.python), machine, environ)
            notices.append(f"Using the {name} backend, because {reason}. --backend picks another.")
        backend = load_backend(name)
        if settings.tiers and not backend.supports_kv_offload:
            raise ConfigError(f"The {name} backend has no KV tiers. Leave out --dyn-kv-*.")
        gpus = len(set(pool.gpus) or machine.gpus)
        file_flags = _with_gpus_counted(pool.file_flags, gpus // pool.workers)
        file_flags = merge_engine_flags(file_flags, pool.pool_flags, backend.aliases)
        merged = merge_engine_flags(file_flags, pool.command_line_flags, backend.aliases)
        flags, needless = remove_server_flags(merged, backend)
        pools.append(PoolPlan(pool, backend, flags, [*pool.file_notices, *notices, *needless]))
    return pools


def _with_gpus_counted(flags: Sequence[EngineFlag], gpus: int) -> list[EngineFlag]:
    """With one GPU or none, such a flag asks for nothing."""
    return [
        replace(flag, args=(flag.args[0], str(gpus))) if flag.counts_gpus else flag
        for flag in flags
        if gpus > 1 or not flag.counts_gpus
    ]


def _best_backend(
    python: Interpreter, machine: Machine, environ: Mapping[str, str]
) -> tuple[str, str]:
    """A name, and the reason for it."""
    backends = {next(iter(b.requires)): b for b in map(load_backend, FASTER_THAN_DEFAULT)}
    reason = "it is the default and no other engine is installed"
    for module, version in python.installed(backends).items():
        backend = backends[module]
        if Installation(backend, version, ()).is_known_to_fail:
            reason = f"the installed {module} {version} is too old for dyn"
            continue
        if machine.gpus or not backend.needs_gpu(version, environ):
            return backend.name, f"{module} {version} is installed"
        reason = f"the installed {module} needs a GPU and none is visible"
    return DEFAULT, reason

"""The output of `--dry-run`: every setting with its origin, and each worker's engine arguments."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dyn_cli.config.options import OPTIONS, list_options
from dyn_cli.config.settings import ServerSettings
from dyn_cli.config.sources import OptionValue
from dyn_cli.launcher.planning.pools import PoolPlan

_MASK = "***"
_SECRET_FLAG = re.compile(r"--([a-z]+[-_])*(hf[-_]?token|api[-_]?keys?|secret|password)")


def format_dry_run(settings: ServerSettings, pools: Sequence[PoolPlan]) -> str:
    """Return the report as text, or as JSON with `--json`. Secrets are masked."""
    report = _build_report(settings, pools)
    if settings.json:
        return json.dumps(report, indent=2)
    lines = _format_table(report)
    for pool in report["pools"][1:]:
        lines += ["", f"Pool {pool['name']}:", *_format_table(pool)]
    lines.append("")
    for worker in report["workers"]:
        role = f" ({worker['role']})" if "role" in worker else ""
        command = shlex.join([worker["backend"], *worker["engine_args"]])
        lines.append(f"{worker['id']}{role}: {command}")
    return "\n".join(lines)


def _format_table(report: dict[str, Any]) -> list[str]:
    rows = [
        (name, _format_value(s["value"]), s["origin"]) for name, s in report["settings"].items()
    ]
    rows += [
        (flag["args"][0], shlex.join(flag["args"][1:]), flag["origin"])
        for flag in report["engine_flags"]
    ]
    name_width = max(len(name) for name, _, _ in rows)
    return [f"{name:{name_width}}  {value:36}  {origin}" for name, value, origin in rows]


def _describe_options(resolved: Mapping[str, OptionValue], names: Iterable[str]) -> dict[str, Any]:
    """Return the value and origin of each named option."""

    def mask(name: str) -> object:
        given = resolved[name].value
        if not (given and OPTIONS[name].secret):
            return given
        return _MASK if isinstance(given, str) else [_MASK] * len(given)

    return {name: {"value": mask(name), "origin": resolved[name].origin} for name in names}


def _build_pool_report(pool: PoolPlan, names: Iterable[str]) -> dict[str, Any]:
    resolved = _describe_options(pool.settings.resolved, names)
    resolved["backend"]["value"] = pool.backend.name
    resolved["served-model-name"]["value"] = pool.settings.names
    flags = [{"args": _mask_secrets(flag.args), "origin": flag.origin} for flag in pool.flags]
    return {"settings": resolved, "engine_flags": flags}


def _build_report(settings: ServerSettings, pools: Sequence[PoolPlan]) -> dict[str, Any]:
    names = [option.name for option in list_options(settings.role) if not option.command_line_only]
    if not pools:  # dyn frontend
        empty: dict[str, Any] = {
            key: [] for key in ("engine_flags", "engine_args", "workers", "pools")
        }
        return {"settings": _describe_options(settings.resolved, names), **empty}
    pool_options = [name for name, option in OPTIONS.items() if option.scope == "pool"]
    workers = [
        {
            "id": f"worker-{number}",
            "pool": pool.settings.name,
            **({} if pool.role == "both" else {"role": pool.role}),
            "backend": pool.backend.name,
            "engine_args": _mask_secrets(
                pool.build_engine_args(pool.settings.model, pool.settings.tokenizer)
            ),
        }
        for number, pool in enumerate(p for p in pools for _ in range(p.settings.workers.low or 1))
    ]
    return {
        **_build_pool_report(pools[0], names),
        "engine_args": workers[0]["engine_args"],
        "workers": workers,
        "pools": [
            {"name": pool.settings.name, **_build_pool_report(pool, pool_options)} for pool in pools
        ],
    }


def _mask_secrets(args: Sequence[str]) -> list[str]:
    """Return the arguments with the values of the engine's own secret flags hidden."""
    shown = list(args)
    for n, arg in enumerate(args):
        flag, equals, _ = arg.partition("=")
        if _SECRET_FLAG.fullmatch(flag):
            if equals:
                shown[n] = f"{flag}={_MASK}"
            elif shown[n + 1 :] and not shown[n + 1].startswith("--"):
                shown[n + 1] = _MASK
    return shown


def _format_value(value: object) -> str:
    if value in (None, (), [], ""):
        return "-"
    if isinstance(value, tuple | list):
        return " ".join(value)
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value)

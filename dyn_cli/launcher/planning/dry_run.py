"""What `--dry-run` prints."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dyn_cli.config.options import COMMAND_LINE_ONLY, OPTIONS, POOL_OPTIONS, ROLE_OPTIONS
from dyn_cli.config.settings import ServerSettings
from dyn_cli.config.sources import OptionValue
from dyn_cli.launcher.planning.pools import PoolPlan

_MASK = "***"
_SECRET_FLAG = re.compile(r"--([a-z]+[-_])*(hf[-_]?token|api[-_]?keys?|secret|password)")


def describe(settings: ServerSettings, pools: Sequence[PoolPlan]) -> str:
    report = _report(settings, pools)
    if settings.json:
        return json.dumps(report, indent=2)
    lines = _table(report)
    for pool in report["pools"][1:]:
        lines += ["", f"Pool {pool['name']}:", *_table(pool)]
    lines.append("")
    lines += [
        f"{w['id']}: {shlex.join([w['backend'], *w['engine_args']])}" for w in report["workers"]
    ]
    return "\n".join(lines)


def _table(report: dict[str, Any]) -> list[str]:
    rows = [(name, _text(s["value"]), s["origin"]) for name, s in report["settings"].items()]
    rows += [
        (flag["args"][0], shlex.join(flag["args"][1:]), flag["origin"])
        for flag in report["engine_flags"]
    ]
    name_width = max(len(name) for name, _, _ in rows)
    return [f"{name:{name_width}}  {value:36}  {origin}" for name, value, origin in rows]


def _shown(resolved: Mapping[str, OptionValue], names: Iterable[str]) -> dict[str, Any]:
    def value(name: str) -> object:
        if not ((given := resolved[name].value) and OPTIONS[name].secret):
            return given
        return _MASK if isinstance(given, str) else [_MASK] * len(given)

    return {name: {"value": value(name), "origin": resolved[name].origin} for name in names}


def _pool_report(pool: PoolPlan, names: Iterable[str]) -> dict[str, Any]:
    resolved = _shown(pool.settings.resolved, names)
    resolved["backend"]["value"] = pool.backend.name
    resolved["served-model-name"]["value"] = pool.settings.names
    flags = [{"args": _masked(flag.args), "origin": flag.origin} for flag in pool.flags]
    return {"settings": resolved, "engine_flags": flags}


def _report(settings: ServerSettings, pools: Sequence[PoolPlan]) -> dict[str, Any]:
    taken = ROLE_OPTIONS[settings.role] - set(COMMAND_LINE_ONLY)
    names = [name for name in OPTIONS if name in taken]
    if not pools:
        nothing: dict[str, Any] = {
            key: [] for key in ("engine_flags", "engine_args", "workers", "pools")
        }
        return {"settings": _shown(settings.resolved, names), **nothing}
    own = [name for name in OPTIONS if name in POOL_OPTIONS]
    workers = [
        {
            "id": f"worker-{number}",
            "pool": pool.settings.name,
            "backend": pool.backend.name,
            "engine_args": _masked(pool.engine_args(pool.settings.model, pool.settings.tokenizer)),
        }
        for number, pool in enumerate(p for p in pools for _ in range(p.settings.workers))
    ]
    return {
        **_pool_report(pools[0], names),
        "engine_args": workers[0]["engine_args"],
        "workers": workers,
        "pools": [{"name": pool.settings.name, **_pool_report(pool, own)} for pool in pools],
    }


def _masked(args: Sequence[str]) -> list[str]:
    """Engines have secrets of their own."""
    shown = list(args)
    for n, arg in enumerate(args):
        flag, equals, _ = arg.partition("=")
        if _SECRET_FLAG.fullmatch(flag):
            if equals:
                shown[n] = f"{flag}={_MASK}"
            elif shown[n + 1 :] and not shown[n + 1].startswith("--"):
                shown[n + 1] = _MASK
    return shown


def _text(value: object) -> str:
    if value in (None, (), [], ""):
        return "-"
    if isinstance(value, tuple | list):
        return " ".join(value)
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value)

"""What `--dry-run` prints."""

import json
import re
import shlex
from collections.abc import Sequence
from typing import Any

from dyn_cli.config.options import COMMAND_LINE_ONLY, OPTIONS
from dyn_cli.config.settings import Settings
from dyn_cli.launcher.plan import Pool

_MASK = "***"
_SECRET_FLAG = re.compile(r"--([a-z]+[-_])*(hf[-_]token|api[-_]key|secret|password)")


def describe(settings: Settings, pools: Sequence[Pool]) -> str:
    report = _report(settings, pools)
    if settings.json:
        return json.dumps(report, indent=2)
    rows = [(name, _text(s["value"]), s["origin"]) for name, s in report["settings"].items()]
    rows += [
        (flag["args"][0], shlex.join(flag["args"][1:]), flag["origin"])
        for flag in report["engine_flags"]
    ]
    name_width = max(len(name) for name, _, _ in rows)
    lines = [f"{name:{name_width}}  {value:36}  {origin}" for name, value, origin in rows]
    lines.append("")
    lines += [
        f"{w['id']}: {shlex.join([w['backend'], *w['engine_args']])}" for w in report["workers"]
    ]
    return "\n".join(lines)


def _report(settings: Settings, pools: Sequence[Pool]) -> dict[str, Any]:
    resolved = {
        name: {
            "value": [_MASK] * len(setting.value) if OPTIONS[name].secret else setting.value,
            "origin": setting.origin,
        }
        for name, setting in settings.resolved.items()
        if name not in COMMAND_LINE_ONLY
    }
    resolved["backend"]["value"] = pools[0].backend.name
    resolved["served-model-name"]["value"] = pools[0].settings.names
    workers = [
        {
            "id": worker_id,
            "backend": pool.backend.name,
            "engine_args": _masked(pool.engine_args(pool.settings.model, pool.settings.tokenizer)),
        }
        for pool in pools
        for worker_id in pool.worker_ids
    ]
    return {
        "settings": resolved,
        "engine_flags": [
            {"args": _masked(flag.args), "origin": flag.origin} for flag in pools[0].flags
        ],
        "engine_args": workers[0]["engine_args"],
        "workers": workers,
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

"""Starts the tree, runs the checks and prints their table."""

import asyncio
import json
import sys
from collections import Counter
from collections.abc import Mapping, Sequence

import httpx
import msgspec

from dyn_cli.backends.registry import load_backend
from dyn_cli.commands.verify.client import Client, Json
from dyn_cli.commands.verify.served import served
from dyn_cli.commands.verify.suite import CHECKS, run_check
from dyn_cli.commands.verify.verdict import Verdict
from dyn_cli.config import command_line
from dyn_cli.config.options import NOT_FOR_VERIFY, OPTIONS
from dyn_cli.config.resolution import resolve_settings
from dyn_cli.config.settings import ServerSettings
from dyn_cli.core.errors import ConfigError
from dyn_cli.launcher.console.plain import write_line


def verify(args: Sequence[str], environ: Mapping[str, str]) -> bool:
    """False if a check failed."""
    settings = resolve_settings(args, environ)
    for name in NOT_FOR_VERIFY:
        if settings.resolved[name].origin == command_line.ORIGIN:
            raise ConfigError(f"--{name} has no meaning for dyn verify, which serves only itself.")
    if len(settings.pools) > 1:
        raise ConfigError("dyn verify takes one backend, and the file has several pools.")
    split = args.index("--") if "--" in args else len(args)
    serve_args = [*command_line.without_secrets(args[:split]), "--no-json", *args[split:]]
    for option in OPTIONS.values():
        if option.secret and isinstance(secret := settings.resolved[option.name].value, str):
            environ = {**environ, option.variable: secret}
    if keys := settings.http.api_keys:
        environ = {**environ, "DYN_API_KEY": json.dumps(keys)}
    engine, verdicts = asyncio.run(_run(serve_args, settings, environ))
    counts = Counter(verdict.result for verdict in verdicts)
    if settings.json:
        report = {"engine": engine, "passed": not counts["FAIL"], "checks": verdicts}
        write_line(sys.stdout, msgspec.json.encode(report).decode())
    else:
        tally = ", ".join(f"{count} {result}" for result, count in counts.items())
        write_line(sys.stdout, f"\n{engine['backend']} {engine['version']}: {tally}")
    return not counts["FAIL"]


async def _run(
    args: Sequence[str], settings: ServerSettings, environ: Mapping[str, str]
) -> tuple[Json, list[Verdict]]:
    verdicts: list[Verdict] = []

    def record(verdict: Verdict) -> None:
        verdicts.append(verdict)
        if not settings.json:
            write_line(sys.stdout, f"{verdict.check:28}{verdict.result:9}{verdict.detail}".rstrip())

    keys = settings.http.api_keys
    async with served(args, environ) as tree:
        async with httpx.AsyncClient(
            base_url=await tree.url(),
            headers={"authorization": f"Bearer {keys[0]}"} if keys else {},
            verify=False,  # it is our own child, and its certificate is not for loopback
            timeout=None,  # each check has a deadline
            trust_env=False,
        ) as http:
            status = (await http.get("/dyn/status")).json()
            backend = load_backend(status["workers"][0]["engine"]["backend"])
            client = Client(http, status, backend.features)
            for name in CHECKS:
                record(verdict := await run_check(name, client))
                if verdict.result == "FAIL" and not await client.is_serving():
                    record(Verdict("the other checks", "skipped", "nothing serves any more"))
                    break
        record(await tree.stop())
    if any(verdict.result == "FAIL" for verdict in verdicts):
        write_line(sys.stderr, "\n".join(["The tree's last lines:", *tree.tail]))
    return client.engine, verdicts

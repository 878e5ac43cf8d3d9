"""Starts the server under test, runs every check, and prints the report."""

import asyncio
import json
import sys
from collections import Counter
from collections.abc import Mapping, Sequence

import httpx
import msgspec

from dyn_cli.backends.registry import load_backend
from dyn_cli.commands.verify.checks import list_checks, run_check
from dyn_cli.commands.verify.client import ConformanceClient, JsonObject
from dyn_cli.commands.verify.results import ConformanceResult
from dyn_cli.commands.verify.server import start_server
from dyn_cli.config.command_line import remove_secrets
from dyn_cli.config.options import OPTIONS
from dyn_cli.config.resolution import resolve_settings
from dyn_cli.config.settings import ServerSettings
from dyn_cli.config.sources import COMMAND_LINE_ORIGIN
from dyn_cli.core.errors import ConfigError
from dyn_cli.launcher.console.plain import write_line


def run_verify(args: Sequence[str], environ: Mapping[str, str]) -> bool:
    """Run the suite against `dyn serve ARGS`, and return whether no check failed."""
    settings = resolve_settings(args, environ)
    _check_settings(settings)
    # Secrets reach the server through its environment, since any user can read a command line.
    split = args.index("--") if "--" in args else len(args)
    serve_args = [*remove_secrets(args[:split]), "--no-json", *args[split:]]
    serve_environ = {**environ, **_collect_secrets(settings)}

    engine, results = asyncio.run(_run_suite(serve_args, serve_environ, settings))
    counts = Counter(result.result for result in results)
    passed = not counts["FAIL"]
    if settings.json:
        report = {"engine": engine, "passed": passed, "checks": results}
        write_line(sys.stdout, msgspec.json.encode(report).decode())
    else:
        summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        write_line(sys.stdout, f"\n{engine['backend']} {engine['version']}: {summary}")
    return passed


def _check_settings(settings: ServerSettings) -> None:
    for name, setting in settings.resolved.items():
        if setting.origin == COMMAND_LINE_ORIGIN and "verify" not in OPTIONS[name].commands:
            raise ConfigError(
                f"--{name} has no meaning for dyn verify, which runs a private server for the "
                "checks. Leave it out."
            )
    if len(settings.pools) > 1:
        raise ConfigError(
            "dyn verify tests one backend, but the config file has several pools. Verify each "
            "pool's settings separately."
        )


def _collect_secrets(settings: ServerSettings) -> dict[str, str]:
    """Return the secret options that are set, as environment variables."""
    secrets = {}
    for option in OPTIONS.values():
        value = settings.resolved[option.name].value
        if option.secret and isinstance(value, str):
            secrets[option.env_var] = value
    if settings.http.api_keys:
        secrets[OPTIONS["api-key"].env_var] = json.dumps(settings.http.api_keys)
    return secrets


async def _run_suite(
    args: Sequence[str], environ: Mapping[str, str], settings: ServerSettings
) -> tuple[JsonObject, list[ConformanceResult]]:
    """Return the engine's description and the results. In text mode, print each as it is known."""
    results: list[ConformanceResult] = []

    def record(result: ConformanceResult) -> None:
        results.append(result)
        if not settings.json:
            write_line(sys.stdout, f"{result.check:28}{result.result:9}{result.detail}".rstrip())

    api_keys = settings.http.api_keys
    async with start_server(args, environ) as server:
        async with httpx.AsyncClient(
            base_url=await server.wait_until_ready(),
            headers={"authorization": f"Bearer {api_keys[0]}"} if api_keys else {},
            verify=False,  # the server is our own child, and its certificate is not for loopback
            timeout=None,  # each check has its own deadline
            trust_env=False,
        ) as http:
            status = (await http.get("/dyn/status")).json()
            backend = load_backend(status["workers"][0]["engine"]["backend"])
            client = ConformanceClient(http, status, backend.features)
            for name in list_checks(client.engine):
                result = await run_check(name, client)
                record(result)
                if result.result == "FAIL" and not await client.is_healthy():
                    record(ConformanceResult("the other checks", "skipped", "the server is down"))
                    break
        record(await server.stop())
    if any(result.result == "FAIL" for result in results):
        write_line(sys.stderr, "\n".join(["The end of the server's log:", *server.log_tail]))
    return client.engine, results

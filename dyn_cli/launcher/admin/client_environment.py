"""The environment that points SDKs, Claude Code and Codex at the server of `dyn run`.

A user's own setting is kept if the server can honor it. Most that it cannot, such as the name of a
hosted model, come from a shell profile and would only get a 404.
"""

import json
import os
import shlex
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from dyn_cli.ipc.admin import ServerInfo
from dyn_cli.launcher.discovery.base import WorkerDirectory

_CLAUDE_MODEL_VARIABLES = (
    "ANTHROPIC_MODEL",
    "ANTHROPIC_SMALL_FAST_MODEL",
    *(f"ANTHROPIC_DEFAULT_{family}_MODEL" for family in ("HAIKU", "SONNET", "OPUS", "FABLE")),
)
_CLAUDE_OPTIONAL_MODEL_VARIABLES = ("CLAUDE_CODE_SUBAGENT_MODEL",)
# With one of these, Claude Code would ignore ANTHROPIC_BASE_URL and send the work to that cloud.
_CLAUDE_PROVIDER_VARIABLES = tuple(
    f"CLAUDE_CODE_USE_{provider}"
    for provider in (
        "BEDROCK",
        "VERTEX",
        "FOUNDRY",
        "MANTLE",
        "ANTHROPIC_AWS",
        "ANTHROPIC_GOOGLE_CLOUD",
    )
)
# Codex's own default of 90% leaves a small context no room for the summary that compacts it.
_CODEX_COMPACTION_SHARE = 0.8
# Codex underestimates a tool's output, so a few parallel calls could overflow a small context.
_CODEX_TOOL_OUTPUT_SHARE, _CODEX_MAX_TOOL_OUTPUT_TOKENS = 1 / 32, 10_000
# Claude Code keeps its output limit free in the context, and its default would fill a small one.
_CLAUDE_OUTPUT_SHARE, _CLAUDE_MAX_OUTPUT_TOKENS = 1 / 8, 32_000


def list_context_lengths(directory: WorkerDirectory) -> dict[str, int]:
    """Return the context length of each served name and LoRA adapter, the default model's first."""
    lengths: dict[str, int] = {}
    for model in directory.models.values():
        workers = (w for w in directory.workers.values() if w.model == model.card.name)
        engines = [worker.engine for worker in workers if worker.engine]
        if engines:
            names = [*model.card.names, *(name for engine in engines for name in engine.adapters)]
            lengths |= dict.fromkeys(names, min(engine.context_length for engine in engines))
    return lengths


def build_client_environment(
    environ: Mapping[str, str],
    server: ServerInfo,
    context_lengths: Mapping[str, int],
    scratch_dir: Path,
    log: Callable[[str], None],
) -> dict[str, str]:
    """Return `environ` with the server's address, key and models added."""
    key = server.api_key or "unused"  # the OpenAI and Anthropic clients do not start without a key
    env = {
        **environ,
        "DYN_URL": server.url,
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": key,
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_API_KEY": key,
    }
    if context_lengths:
        _configure_claude_code(env, context_lengths, log)
        _configure_codex(env, context_lengths, scratch_dir)
    return env


def _configure_claude_code(
    env: dict[str, str], context_lengths: Mapping[str, int], log: Callable[[str], None]
) -> None:
    for name in _CLAUDE_PROVIDER_VARIABLES:
        if env.pop(name, None):
            log(f"The command runs without {name}, which would make Claude Code bypass dyn.")
    for name in (*_CLAUDE_MODEL_VARIABLES, *_CLAUDE_OPTIONAL_MODEL_VARIABLES):
        if name in env and env[name] not in context_lengths:
            log(f"The command does not get {name}={env.pop(name)}: dyn serves no such model.")
    main_model = env.get("ANTHROPIC_MODEL", next(iter(context_lengths)))
    for name in _CLAUDE_MODEL_VARIABLES:
        env.setdefault(name, main_model)
    context_length = context_lengths[main_model]
    env.setdefault("CLAUDE_CODE_MAX_CONTEXT_TOKENS", str(context_length))
    output_tokens = min(int(context_length * _CLAUDE_OUTPUT_SHARE), _CLAUDE_MAX_OUTPUT_TOKENS)
    env.setdefault("CLAUDE_CODE_MAX_OUTPUT_TOKENS", str(output_tokens))


def _configure_codex(
    env: dict[str, str], context_lengths: Mapping[str, int], scratch_dir: Path
) -> None:
    """Put a `codex` on the PATH that runs the real one with dyn's settings as flags.

    Codex reads its provider only from flags and from config.toml, which is the user's to edit.
    """
    path = env.get("PATH", os.defpath)
    codex = shutil.which("codex", path=path)
    if codex is None:
        return
    model, context_length = next(iter(context_lengths.items()))
    settings = {
        "model": model,
        "model_provider": "dyn",
        "model_providers.dyn.name": "dyn",
        "model_providers.dyn.base_url": env["OPENAI_BASE_URL"],
        "model_providers.dyn.env_key": "OPENAI_API_KEY",
        "model_context_window": context_length,
        "model_auto_compact_token_limit": int(context_length * _CODEX_COMPACTION_SHARE),
        "tool_output_token_limit": min(
            int(context_length * _CODEX_TOOL_OUTPUT_SHARE), _CODEX_MAX_TOOL_OUTPUT_TOKENS
        ),
        "web_search": "disabled",
    }
    command = [str(Path(codex).absolute())]
    for name, value in settings.items():
        command += ["-c", f"{name}={json.dumps(value, ensure_ascii=False)}"]  # also valid TOML
    wrapper = scratch_dir / "bin" / "codex"
    wrapper.parent.mkdir()
    wrapper.write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n'))
    wrapper.chmod(0o700)
    env["PATH"] = f"{wrapper.parent}{os.pathsep}{path}"

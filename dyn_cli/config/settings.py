"""Resolves the three sources into frozen settings. Flags beat variables, which beat the file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from dyn_cli.config.command_line import read_command_line
from dyn_cli.config.layer import EngineFlag, Layer, Setting, read_variables
from dyn_cli.config.options import OPTIONS
from dyn_cli.config.yaml_file import read_config_file
from dyn_cli.core.errors import ConfigError

DEFAULT = "default"


class HttpSettings(Struct, frozen=True, kw_only=True):
    host: str
    port: int
    api_keys: tuple[str, ...]
    ssl_certfile: str | None
    ssl_keyfile: str | None
    root_path: str
    allowed_origins: tuple[str, ...]
    allowed_methods: tuple[str, ...]
    allowed_headers: tuple[str, ...]
    allow_credentials: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolSettings:
    """Identical workers: one model on one engine."""

    model: str
    model_is_default: bool
    names: tuple[str, ...]
    revision: str | None
    tokenizer: str | None
    tokenizer_revision: str | None
    download_dir: str | None
    trust_remote_code: bool
    chat_template: str | None
    template_kwargs: Mapping[str, Any] | None
    generation_config: str
    generation_overrides: Mapping[str, Any] | None
    backend: str | None
    python: str | None
    workers: int
    file_flags: Sequence[EngineFlag]
    command_line_flags: Sequence[EngineFlag]


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    http: HttpSettings
    pools: tuple[PoolSettings, ...]
    router: str
    ready_file: str | None
    startup_timeout_s: float
    stall_timeout_s: float
    drain_timeout_s: float
    dry_run: bool
    json: bool
    resolved: Mapping[str, Setting]
    """Every option by name, with its origin."""


def resolve(args: Sequence[str], environ: Mapping[str, str]) -> Settings:
    command_line, variables = read_command_line(args), read_variables(environ)
    config = (variables.settings | command_line.settings).get("config")
    file = read_config_file(config.value) if config else Layer()
    defaults = {name: Setting(option.default, DEFAULT) for name, option in OPTIONS.items()}
    resolved = defaults | file.settings | variables.settings | command_line.settings
    _check_combination(resolved, command_line)

    value = {name: setting.value for name, setting in resolved.items()}
    pool = PoolSettings(
        model=value["model"],
        model_is_default=resolved["model"].origin == DEFAULT,
        names=tuple(dict.fromkeys(value["served-model-name"] or [value["model"]])),
        revision=value["revision"],
        tokenizer=value["tokenizer"],
        tokenizer_revision=value["tokenizer-revision"],
        download_dir=value["download-dir"],
        trust_remote_code=value["trust-remote-code"],
        chat_template=value["chat-template"],
        template_kwargs=value["default-chat-template-kwargs"],
        generation_config=value["generation-config"],
        generation_overrides=value["override-generation-config"],
        backend=value["backend"],
        python=value["dyn-python"],
        workers=value["dyn-workers"],
        file_flags=file.engine_flags,
        command_line_flags=command_line.engine_flags,
    )
    http = HttpSettings(
        host=value["host"],
        port=value["port"],
        api_keys=value["api-key"],
        ssl_certfile=value["ssl-certfile"],
        ssl_keyfile=value["ssl-keyfile"],
        root_path=value["root-path"],
        allowed_origins=value["allowed-origins"],
        allowed_methods=value["allowed-methods"],
        allowed_headers=value["allowed-headers"],
        allow_credentials=value["allow-credentials"],
    )
    return Settings(
        http=http,
        pools=(pool,),
        router=value["dyn-router"],
        ready_file=value["dyn-ready-file"],
        startup_timeout_s=value["dyn-startup-timeout"],
        stall_timeout_s=value["dyn-stall-timeout"],
        drain_timeout_s=value["dyn-drain-timeout"],
        dry_run=value["dry-run"],
        json=value["json"],
        resolved=resolved,
    )


_NEEDS = {
    "json": "dry-run",
    "ssl-keyfile": "ssl-certfile",
    "allow-credentials": "allowed-origins",
}


def _check_combination(resolved: Mapping[str, Setting], command_line: Layer) -> None:
    for name, needed in _NEEDS.items():
        if resolved[name].value and not resolved[needed].value:
            raise ConfigError(f"{resolved[name].origin}: --{name} works only with --{needed}.")
    if (frontends := resolved["dyn-frontends"]).value > 1:
        raise ConfigError(f"{frontends.origin}: --dyn-frontends above 1 is not supported yet.")
    if resolved["model"].origin == DEFAULT:
        for name, setting in command_line.settings.items():
            if OPTIONS[name].arity == "many" and len(setting.value) > 1:
                raise ConfigError(
                    f"{setting.origin}: no MODEL is given, and --{name} takes every word after "
                    f"it. Put MODEL first: dyn serve MODEL --{name} ..."
                )

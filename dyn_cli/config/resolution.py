"""Resolves the three sources into frozen settings. Flags beat variables, which beat the file."""

import copy
import json
import os.path
from collections.abc import Mapping, Sequence
from typing import Any

from dyn_cli.config.cluster import ServerRole, build_cluster_settings
from dyn_cli.config.command_line import ORIGIN, read_command_line
from dyn_cli.config.engine_aliases import read_vllm_api_key, with_implied_settings
from dyn_cli.config.http import build_api_settings, build_http_settings
from dyn_cli.config.limits import FaultToleranceSettings, RequestLimits, from_options
from dyn_cli.config.lmi_file import read_lmi_file
from dyn_cli.config.options import OPTIONS
from dyn_cli.config.settings import (
    DEFAULT,
    KvOffloadSettings,
    PoolSettings,
    ProcessingSettings,
    ProcessorSettings,
    ServerSettings,
)
from dyn_cli.config.sources import OptionValue, SettingsSource, parse_value, read_environment
from dyn_cli.config.yaml_file import read_config_file, read_text
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.kv_offload import TierCapacity

_HOST_BYTES_BEFORE_A_DISK = 4 * 2**30


def resolve_settings(
    args: Sequence[str], environ: Mapping[str, str], role: ServerRole = "serve"
) -> ServerSettings:
    command_line, variables = read_command_line(args), read_environment(environ)
    config = (variables.settings | command_line.settings).get("config")
    file = _read_file(config.value) if config else SettingsSource()
    pools = tuple(
        _pool(name, file, own, variables, command_line, environ)
        for name, own in (file.pools or {"default": SettingsSource()}).items()
    )
    resolved = pools[0].resolved
    value = {name: setting.value for name, setting in resolved.items()}
    api_keys = (*value["api-key"], *_keys_in(value["dyn-api-key-file"]))
    return ServerSettings(
        http=build_http_settings(value, api_keys),
        api=build_api_settings(value),
        role=role,
        cluster=build_cluster_settings(role, resolved, command_line.engine_flags),
        pools=() if role == "frontend" else pools,
        tiers=_tiers(resolved),
        frontends=value["dyn-frontends"],
        name=value["dyn-name"],
        detach=value["dyn-detach"],
        log_format=value["dyn-log-format"],
        router=value["dyn-router"],
        token_cache_size=value["dyn-token-cache-size"],
        ready_file=value["dyn-ready-file"],
        fault_tolerance=from_options(FaultToleranceSettings, value),
        limits=from_options(RequestLimits, value),
        dry_run=value["dry-run"],
        json=value["json"],
        resolved=resolved,
    )


def _pool(
    name: str,
    file: SettingsSource,
    own: SettingsSource,
    variables: SettingsSource,
    command_line: SettingsSource,
    environ: Mapping[str, str],
) -> PoolSettings:
    resolved = {key: OptionValue(option.default, DEFAULT) for key, option in OPTIONS.items()}
    for layer in (file, own, variables, command_line):
        resolved |= with_implied_settings(layer.settings)
    if not (resolved["api-key"].value or resolved["dyn-api-key-file"].value):
        resolved |= read_vllm_api_key(environ)
    for key, keys in command_line.dotted.items():
        text = json.dumps(_overlaid(resolved[key].value or {}, keys))
        resolved[key] = OptionValue(parse_value(OPTIONS[key], text, ORIGIN), ORIGIN)
    _check_combination(resolved, command_line)
    value = {key: setting.value for key, setting in resolved.items()}
    return PoolSettings(
        name=name,
        model=value["model"],
        model_is_default=resolved["model"].origin == DEFAULT,
        names=tuple(dict.fromkeys(value["served-model-name"] or [value["model"]])),
        revision=value["revision"],
        tokenizer=value["tokenizer"],
        tokenizer_revision=value["tokenizer-revision"],
        tokenizer_mode=value["tokenizer-mode"],
        download_dir=value["download-dir"],
        hf_token=value["hf-token"],
        trust_remote_code=value["trust-remote-code"],
        chat_template=value["chat-template"],
        chat_template_name=value["hf-chat-template-name"],
        content_format=value["chat-template-content-format"],
        template_kwargs=value["default-chat-template-kwargs"],
        generation_config=value["generation-config"],
        generation_overrides=value["override-generation-config"],
        preferred_sampling=value["preferred-sampling-params"],
        max_logprobs=value["max-logprobs"],
        allow_auto_truncate=value["allow-auto-truncate"],
        processing=_processing(value),
        backend=value["backend"],
        python=value["dyn-python"],
        workers=value["dyn-workers"],
        gpus=tuple(gpu for listed in value["dyn-gpus"] for gpu in listed.split(",")),
        log_speculation=value["dyn-log-speculation"],
        log_outputs=value["enable-log-outputs"],
        log_deltas=value["enable-log-deltas"],
        grammar_backend=value["dyn-grammar-backend"],
        grammar_timeout_s=value["dyn-grammar-timeout"],
        file_notices=file.notices,
        file_flags=file.engine_flags,
        pool_flags=own.engine_flags,
        resolved=resolved,
        command_line_flags=command_line.engine_flags,
    )


def _read_file(name: str) -> SettingsSource:
    return read_lmi_file(name) if name.lower().endswith(".properties") else read_config_file(name)


def _keys_in(name: str | None) -> list[str]:
    if name is None:
        return []
    lines = map(str.strip, read_text(name, "--dyn-api-key-file").splitlines())
    if keys := [line for line in lines if line and not line.startswith("#")]:
        return keys
    raise ConfigError(f"--dyn-api-key-file: {name} has no key. Put one on each line.")


def _overlaid(base: Mapping[str, Any], keys: Mapping[tuple[str, ...], Any]) -> dict[str, Any]:
    result = copy.deepcopy(dict(base))
    for (*parents, last), value in keys.items():
        inner = result
        for key in parents:
            if not isinstance(inner.get(key), dict):
                inner[key] = {}
            inner = inner[key]
        inner[last] = value
    return result


def _processing(value: Mapping[str, Any]) -> ProcessingSettings:
    return ProcessingSettings(
        pre=ProcessorSettings(value["dyn-backend-preprocessor"], value["dyn-preprocessor"]),
        post=ProcessorSettings(value["dyn-backend-postprocessor"], value["dyn-postprocessor"]),
        helpers=value["dyn-preprocessor-helpers"],
        tool_parser=value["tool-call-parser"] if value["enable-auto-tool-choice"] else "none",
        reasoning_parser=value["reasoning-parser"],
        tool_parser_plugin=value["tool-parser-plugin"],
        reasoning_parser_plugin=value["reasoning-parser-plugin"],
        stop_in_reasoning=value["dyn-stop-in-reasoning"],
    )


def _tiers(resolved: Mapping[str, OptionValue]) -> KvOffloadSettings | None:
    """A size of 0 turns its tier off, so that a flag can undo the file."""
    host_size, host_blocks, disk_size, disk_blocks, folder = (
        resolved[f"dyn-kv-{name}"]
        for name in ("host-size", "host-blocks", "disk-size", "disk-blocks", "disk-dir")
    )
    host, disk = (
        TierCapacity() if size.value == 0 else TierCapacity(size.value or 0, blocks.value or 0)
        for size, blocks in ((host_size, host_blocks), (disk_size, disk_blocks))
    )
    if disk == TierCapacity():
        if folder.value and disk_size.value is None:
            raise ConfigError(f"{folder.origin}: --dyn-kv-disk-dir needs --dyn-kv-disk-size.")
        return None if host == TierCapacity() else KvOffloadSettings(host, disk, None)
    if not folder.value:
        origin = (disk_blocks if disk.blocks else disk_size).origin
        raise ConfigError(f"{origin}: a disk tier needs a folder. Add --dyn-kv-disk-dir.")
    if host == TierCapacity():
        if host_size.value == 0:
            raise ConfigError(
                f"{host_size.origin}: blocks reach the disk through host memory, so "
                "--dyn-kv-host-size cannot be 0. Raise it, or set --dyn-kv-disk-size 0 too."
            )
        host = TierCapacity(_HOST_BYTES_BEFORE_A_DISK)
    return KvOffloadSettings(host, disk, folder.value)


_NEEDS = {
    "ssl-keyfile": "ssl-certfile",
    "ssl-keyfile-password": "ssl-certfile",
    "ssl-ciphers": "ssl-certfile",
    "enable-ssl-refresh": "ssl-certfile",
    "ssl-ca-certs": "ssl-certfile",
    "ssl-cert-reqs": "ssl-ca-certs",
    "allow-credentials": "allowed-origins",
    "dyn-link-keyfile": "dyn-link-certfile",
    "dyn-etcd-keyfile": "dyn-etcd-certfile",
}
_CONFLICTS = {
    ("dyn-gpus", "dyn-ray"): "Ray chooses each worker's GPUs",
    ("uds", "ssl-certfile"): "dyn serves TLS only on a port",
    ("hf-chat-template-name", "chat-template"): "both choose the chat template",
}


def _check_combination(resolved: Mapping[str, OptionValue], command_line: SettingsSource) -> None:
    for name, needed in _NEEDS.items():
        if resolved[name].value and not resolved[needed].value:
            raise ConfigError(f"{resolved[name].origin}: --{name} works only with --{needed}.")
    for stage in ("preprocessor", "postprocessor"):
        if resolved[f"dyn-{stage}"].value and (clash := resolved[f"dyn-backend-{stage}"]).value:
            raise ConfigError(
                f"{clash.origin}: --dyn-backend-{stage} and --dyn-{stage} both name the code for "
                "one stage. Keep one."
            )
    for (name, other), reason in _CONFLICTS.items():
        if resolved[name].value and resolved[other].value:
            raise ConfigError(
                f"{resolved[name].origin}: --{name} cannot be combined with --{other}, because "
                f"{reason}. Remove one of them."
            )
    mode, fingerprint = resolved["fingerprint-mode"], resolved["fingerprint-value"]
    if (mode.value == "custom") != bool(fingerprint.value):
        raise ConfigError(
            f"{(fingerprint if fingerprint.value else mode).origin}: --fingerprint-mode custom and "
            "--fingerprint-value work only together. Pass both, or neither."
        )
    if (model := resolved["model"]).value.startswith("s3://"):
        raise ConfigError(f"{model.origin}: dyn does not read S3. Pass a local copy as MODEL.")
    if model.origin == DEFAULT:
        for name, setting in command_line.settings.items():
            if OPTIONS[name].arity == "many" and any(map(_looks_like_a_model, setting.value[1:])):
                raise ConfigError(
                    f"{setting.origin}: no MODEL is given, and --{name} takes every word after "
                    f"it. Put MODEL first: dyn serve MODEL --{name} ..."
                )


def _looks_like_a_model(word: str) -> bool:
    return ("/" in word and "://" not in word) or os.path.isdir(word)  # noqa: PTH112 (never raises)

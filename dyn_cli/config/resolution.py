"""Merges the sources of settings, validates the result, and builds a `ServerSettings`.

From highest precedence to lowest: the command line, environment variables, a pool's own keys in the
config file, the file's top-level keys, and the defaults.
"""

import copy
import dataclasses
import json
import os.path
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from msgspec import Struct

from dyn_cli.config.cluster import ServerRole, build_cluster_settings, check_role
from dyn_cli.config.command_line import read_command_line
from dyn_cli.config.engine_aliases import (
    add_implied_options,
    read_keep_alive_timeout,
    read_vllm_api_key,
)
from dyn_cli.config.http import ApiSettings, HttpSettings
from dyn_cli.config.limits import AutoscalingSettings, FaultToleranceSettings, RequestLimits
from dyn_cli.config.nodes import build_node_settings, list_needless_node_options
from dyn_cli.config.options import OPTIONS
from dyn_cli.config.settings import (
    KvOffloadSettings,
    PoolSettings,
    ProcessingSettings,
    ProcessorSettings,
    ServerSettings,
)
from dyn_cli.config.sources import (
    COMMAND_LINE_ORIGIN,
    DEFAULT_ORIGIN,
    OptionValue,
    SettingsSource,
    parse_value,
    read_environment,
    read_text_file,
)
from dyn_cli.config.tracing import build_tracing_settings
from dyn_cli.config.yaml_file import read_yaml_file
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.kv_offload import TierCapacity
from dyn_cli.core.media import MediaAccess
from dyn_cli.core.scaling import WorkerRange

_StructT = TypeVar("_StructT", bound=Struct)

# Blocks reach the disk through host memory, so a disk tier always needs a host tier.
_DEFAULT_HOST_BYTES_WITH_DISK = 4 * 2**30

# Each option here works only together with the option that it maps to.
_REQUIRED_OPTIONS = {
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
# Pairs of options that exclude each other, with the reason.
_CONFLICTING_OPTIONS = {
    ("dyn-backend-preprocessor", "dyn-preprocessor"): "both choose the preprocessor",
    ("dyn-backend-postprocessor", "dyn-postprocessor"): "both choose the postprocessor",
    ("dyn-gpus", "dyn-ray"): "Ray chooses each worker's GPUs",
    ("uds", "ssl-certfile"): "dyn serves TLS only on a port",
    ("hf-chat-template-name", "chat-template"): "both choose the chat template",
}


def resolve_settings(
    args: Sequence[str], environ: Mapping[str, str], role: ServerRole = "serve"
) -> ServerSettings:
    """Return the settings for `dyn ROLE ARGS`, or raise `ConfigError`."""
    command_line = read_command_line(args)
    environment = read_environment(environ)
    config_path = (environment.options | command_line.options).get("config")
    file = _read_config_file(config_path.value) if config_path else SettingsSource()

    pools = []
    for name, pool_source in (file.pools or {"default": SettingsSource()}).items():
        resolved = _merge_sources([file, pool_source, environment, command_line], environ)
        _check_combinations(resolved)
        _check_model(resolved["model"], command_line)
        pool = _build_pool_settings(name, resolved, file, pool_source, command_line)
        pools += _split_pool(pool) if resolved["dyn-prefill-workers"].value else [pool]

    resolved = pools[0].resolved  # server-wide options have the same value in every pool
    check_role(role, resolved, command_line.engine_flags)
    _check_scaling(role, pools)
    if role != "frontend":
        _check_pools(pools)
    values = {name: setting.value for name, setting in resolved.items()}
    api_keys = (*values["api-key"], *_read_api_key_file(values["dyn-api-key-file"]))
    return ServerSettings(
        http=_build_struct(HttpSettings, values | {"api-keys": api_keys}),
        api=_build_struct(ApiSettings, values),
        role=role,
        cluster=build_cluster_settings(role, resolved),
        pools=() if role == "frontend" else tuple(pools),
        tiers=_build_kv_offload_settings(resolved),
        shares_kv=values["dyn-kv-sharing"],
        kv_port=values["dyn-kv-port"],
        frontends=values["dyn-frontends"],
        adds_frontends=resolved["dyn-frontends"].origin == DEFAULT_ORIGIN,
        name=values["dyn-name"],
        detach=values["dyn-detach"],
        log_format=values["dyn-log-format"],
        log_level=values["dyn-log-level"],
        log_max_size=values["dyn-log-max-size"],
        tracing=build_tracing_settings(values["otlp-traces-endpoint"], environ),
        autoscaling=_build_struct(AutoscalingSettings, values),
        router=values["dyn-router"],
        min_split_tokens=values["dyn-min-split-tokens"],
        token_cache_size=values["dyn-token-cache-size"],
        ready_file=values["dyn-ready-file"],
        fault_tolerance=_build_struct(FaultToleranceSettings, values),
        limits=_build_struct(RequestLimits, values),
        dry_run=values["dry-run"],
        json=values["json"],
        resolved=resolved,
    )


def check_config_has_settings(settings: ServerSettings) -> None:
    """Reject a config file that has only comments, which a reload must not take for a wish."""
    path = settings.resolved["config"].value
    if path and not re.search(r"(?m)^\s*[^\s#!-]", read_text_file(path, "--config")):
        raise ConfigError(f"--config: {path} has no settings. Check the step that writes it.")


def _read_config_file(path: str) -> SettingsSource:
    if not path.lower().endswith(".properties"):
        return read_yaml_file(path)
    from dyn_cli.config.lmi_file import read_lmi_file  # javaproperties is slow to import

    return read_lmi_file(path)


def _read_api_key_file(path: str | None) -> list[str]:
    if path is None:
        return []
    lines = map(str.strip, read_text_file(path, "--dyn-api-key-file").splitlines())
    keys = [line for line in lines if line and not line.startswith("#")]
    if not keys:
        raise ConfigError(f"--dyn-api-key-file: {path} has no key. Put one API key on each line.")
    return keys


def _merge_sources(
    sources: Sequence[SettingsSource], environ: Mapping[str, str]
) -> Mapping[str, OptionValue]:
    """Return a value for every option. Later sources override earlier ones."""
    resolved = {name: OptionValue(o.default, DEFAULT_ORIGIN) for name, o in OPTIONS.items()}
    for source in sources:
        resolved |= add_implied_options(source.options)
        for name, overrides in source.json_overrides.items():
            text = json.dumps(_apply_json_overrides(resolved[name].value or {}, overrides))
            value = parse_value(OPTIONS[name], text, COMMAND_LINE_ORIGIN)
            resolved[name] = OptionValue(value, COMMAND_LINE_ORIGIN)
    if not (resolved["api-key"].value or resolved["dyn-api-key-file"].value):
        resolved |= read_vllm_api_key(environ)
    if resolved["dyn-keep-alive-timeout"].origin == DEFAULT_ORIGIN:
        resolved |= read_keep_alive_timeout(environ)
    return resolved


def _apply_json_overrides(
    base: Mapping[str, Any], overrides: Mapping[tuple[str, ...], Any]
) -> dict[str, Any]:
    """Return a copy of `base` in which each key path of `overrides` has its new value."""
    result = copy.deepcopy(dict(base))
    for (*parent_keys, last_key), value in overrides.items():
        parent = result
        for key in parent_keys:
            if not isinstance(parent.get(key), dict):
                parent[key] = {}
            parent = parent[key]
        parent[last_key] = value
    return result


def _check_combinations(resolved: Mapping[str, OptionValue]) -> None:
    """Reject options that conflict, or that lack another option that they need."""
    for name, required in _REQUIRED_OPTIONS.items():
        if resolved[name].value and not resolved[required].value:
            raise ConfigError(f"{resolved[name].origin}: --{name} works only with --{required}.")
    for (name, other), reason in _CONFLICTING_OPTIONS.items():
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


def _check_model(model: OptionValue, command_line: SettingsSource) -> None:
    """Reject a model on S3, and a MODEL argument that a list option has taken as its value."""
    if model.value.startswith("s3://"):
        raise ConfigError(
            f"{model.origin}: dyn cannot load a model from S3. Pass a local copy as MODEL."
        )
    if model.origin != DEFAULT_ORIGIN:
        return
    for name, setting in command_line.options.items():
        if OPTIONS[name].arity == "many" and any(map(_looks_like_model, setting.value[1:])):
            raise ConfigError(
                f"{setting.origin}: no MODEL is given, and --{name} takes every word after "
                f"it. Put MODEL first: dyn serve MODEL --{name} ..."
            )


def _looks_like_model(word: str) -> bool:
    # Unlike `Path.is_dir`, `os.path.isdir` never raises, however long or odd the word is.
    return ("/" in word and "://" not in word) or os.path.isdir(word)  # noqa: PTH112


def _check_scaling(role: ServerRole, pools: Sequence[PoolSettings]) -> None:
    for pool in pools:
        if role == "worker" and not pool.workers.is_fixed:
            raise ConfigError(
                f"{pool.resolved['dyn-workers'].origin}: dyn worker takes a fixed number of "
                "workers. To autoscale a cluster, scale on the metric dyn_wanted_workers."
            )
    origins = {pool.resolved["dyn-idle-timeout"].origin for pool in pools} - {DEFAULT_ORIGIN}
    if role == "serve" and origins and all(pool.workers.low for pool in pools):
        raise ConfigError(
            f"{min(origins)}: an idle timeout needs a pool that may have no worker. Add "
            "--dyn-workers 0..1, or another range from 0."
        )


def _check_pools(pools: Sequence[PoolSettings]) -> None:
    names = [pool.name for pool in pools]
    for pool in pools:
        if names.count(pool.name) > 1:
            raise ConfigError(
                f"--dyn-prefill-workers adds a pool named {pool.name}, which exists. Rename that."
            )
        is_alone = len(pools) == 1 and pool.workers.high == 1
        if pool.nodes.count > 1 and not (is_alone or pool.resolved["dyn-ray"].value):
            raise ConfigError(
                f"{pool.resolved['nnodes'].origin}: with --nnodes, each dyn command runs one host "
                "of one worker. For more workers, use --dyn-ray, or one dyn worker for each host."
            )


def _split_pool(pool: PoolSettings) -> list[PoolSettings]:
    """Return a pool as decode workers, and the pool that its `--dyn-prefill-workers` add."""
    count = pool.resolved["dyn-prefill-workers"]
    if pool.role not in (None, "decode"):
        raise ConfigError(
            f"{count.origin}: --dyn-prefill-workers makes the other workers decode workers, but "
            f"--dyn-role is {pool.role}. Remove one of them."
        )
    decode = {**pool.resolved, "dyn-role": OptionValue("decode", count.origin)}
    prefill = decode | {"dyn-role": OptionValue("prefill", count.origin), "dyn-workers": count}
    return [
        dataclasses.replace(pool, role="decode", resolved=decode),
        dataclasses.replace(
            pool,
            name="prefill" if pool.name == "default" else f"{pool.name}-prefill",
            role="prefill",
            workers=WorkerRange.parse(str(count.value)),
            resolved=prefill,
        ),
    ]


def _build_struct(cls: type[_StructT], values: Mapping[str, Any]) -> _StructT:
    """Fill each field from the option of its name: `stall_timeout_s` from `dyn-stall-timeout`."""
    by_field = {name.removeprefix("dyn-").replace("-", "_"): v for name, v in values.items()}
    return cls(**{field: by_field[field.removesuffix("_s")] for field in cls.__struct_fields__})


def _build_pool_settings(
    name: str,
    resolved: Mapping[str, OptionValue],
    file: SettingsSource,
    pool_source: SettingsSource,
    command_line: SettingsSource,
) -> PoolSettings:
    values = {key: setting.value for key, setting in resolved.items()}
    return PoolSettings(
        name=name,
        model=values["model"],
        model_is_default=resolved["model"].origin == DEFAULT_ORIGIN,
        names=tuple(dict.fromkeys(values["served-model-name"] or [values["model"]])),
        revision=values["revision"],
        tokenizer=values["tokenizer"],
        tokenizer_revision=values["tokenizer-revision"],
        tokenizer_mode=values["tokenizer-mode"],
        download_dir=values["download-dir"],
        hf_token=values["hf-token"],
        trust_remote_code=values["trust-remote-code"],
        chat_template=values["chat-template"],
        chat_template_name=values["hf-chat-template-name"],
        content_format=values["chat-template-content-format"],
        allow_control_tokens=values["dyn-allow-control-tokens"],
        template_kwargs=values["default-chat-template-kwargs"],
        generation_config=values["generation-config"],
        generation_overrides=values["override-generation-config"],
        preferred_sampling=values["preferred-sampling-params"],
        max_logprobs=values["max-logprobs"],
        media_access=MediaAccess(
            tuple(values["allowed-media-domains"]), values["allowed-local-media-path"]
        ),
        allow_auto_truncate=values["allow-auto-truncate"],
        processing=_build_processing_settings(values),
        backend=values["backend"],
        python=values["dyn-python"],
        workers=WorkerRange.parse(str(values["dyn-workers"])),
        role=values["dyn-role"],
        otlp_traces_endpoint=values["otlp-traces-endpoint"],
        nodes=build_node_settings(resolved),
        idle_timeout_s=values["dyn-idle-timeout"],
        gpus=tuple(gpu for listed in values["dyn-gpus"] for gpu in listed.split(",")),
        log_speculation=values["dyn-log-speculation"],
        log_outputs=values["enable-log-outputs"],
        log_deltas=values["enable-log-deltas"],
        grammar_backend=values["dyn-grammar-backend"],
        grammar_timeout_s=values["dyn-grammar-timeout"],
        file_notices=[*file.notices, *list_needless_node_options(resolved)],
        file_flags=file.engine_flags,
        pool_flags=pool_source.engine_flags,
        resolved=resolved,
        command_line_flags=command_line.engine_flags,
    )


def _build_processing_settings(values: Mapping[str, Any]) -> ProcessingSettings:
    return ProcessingSettings(
        pre=ProcessorSettings(values["dyn-backend-preprocessor"], values["dyn-preprocessor"]),
        post=ProcessorSettings(values["dyn-backend-postprocessor"], values["dyn-postprocessor"]),
        helpers=values["dyn-preprocessor-helpers"],
        tool_parser=values["tool-call-parser"] if values["enable-auto-tool-choice"] else "none",
        reasoning_parser=values["reasoning-parser"],
        tool_parser_plugin=values["tool-parser-plugin"],
        reasoning_parser_plugin=values["reasoning-parser-plugin"],
        stop_in_reasoning=values["dyn-stop-in-reasoning"],
    )


def _build_kv_offload_settings(resolved: Mapping[str, OptionValue]) -> KvOffloadSettings | None:
    """Return the sizes of the host and disk tiers, or None if KV cache offloading is off."""
    host_size, disk_size = resolved["dyn-kv-host-size"], resolved["dyn-kv-disk-size"]
    disk_dir = resolved["dyn-kv-disk-dir"]
    host = _build_tier_capacity(host_size.value, resolved["dyn-kv-host-blocks"].value)
    disk = _build_tier_capacity(disk_size.value, resolved["dyn-kv-disk-blocks"].value)
    if disk is None:
        if disk_dir.value and disk_size.value is None:
            raise ConfigError(f"{disk_dir.origin}: --dyn-kv-disk-dir needs --dyn-kv-disk-size.")
        return None if host is None else KvOffloadSettings(host, TierCapacity(), None)
    if not disk_dir.value:
        origin = (resolved["dyn-kv-disk-blocks"] if disk.blocks else disk_size).origin
        raise ConfigError(f"{origin}: a disk tier needs a directory. Add --dyn-kv-disk-dir.")
    if host_size.value == 0:
        raise ConfigError(
            f"{host_size.origin}: KV cache blocks reach the disk through host memory, so "
            "--dyn-kv-host-size cannot be 0. Raise it, or set --dyn-kv-disk-size 0 too."
        )
    if host is None:
        host = TierCapacity(_DEFAULT_HOST_BYTES_WITH_DISK)
    return KvOffloadSettings(host, disk, disk_dir.value)


def _build_tier_capacity(size: int | None, blocks: int | None) -> TierCapacity | None:
    """Return a tier's capacity, or None if the tier is off.

    A size of 0 turns the tier off whatever its block count, so that one flag can undo a file.
    """
    if size == 0 or not (size or blocks):
        return None
    return TierCapacity(size or 0, blocks or 0)

"""Startup checks and the disk cache identity, for adapters that support KV offload."""

import argparse
import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.kv_offload import OffloadConfig
from dyn_cli.core.paths import expand_user_path
from dyn_cli.kvcache.disk.identity import compute_weights_digest
from dyn_cli.kvcache.events.translation import MIN_BLOCK_SIZE

# Files in the worker's scratch directory.
_CONFIG_ERROR_FILE = "config-error"
_DIGESTS_FILE = "digests"


def build_offload_error(cause: str) -> ConfigError:
    """Build the error for a model or an engine setting that rules out KV offload."""
    return ConfigError(
        f"dyn cannot offload this KV cache: {cause}. Change that, or leave out the --dyn-kv-* "
        "options and any prefill/decode split, which uses the host tier."
    )


def check_prefix_caching(args: argparse.Namespace) -> None:
    """Reject `--no-enable-prefix-caching`. None is allowed: it leaves the choice to the engine."""
    if args.enable_prefix_caching is False:
        raise build_offload_error(
            "offload reuses cached prefixes, and --no-enable-prefix-caching turns reuse off"
        )


def check_block_size(block_size: int, flag: str) -> None:
    """Reject a block size below `MIN_BLOCK_SIZE`.

    The router indexes smaller blocks in groups, whose hashes would not match the offloaded blocks.
    """
    if block_size < MIN_BLOCK_SIZE:
        raise build_offload_error(f"{flag} is below {MIN_BLOCK_SIZE}")


def with_cache_identity(
    launch: EngineLaunch,
    engine: str,
    settings: Mapping[str, object],
    adapters: Mapping[str, str] | None = None,
    weights: Path | None = None,
) -> OffloadConfig:
    """Return the launch's offload config, with an identity for its blocks.

    Workers share blocks only if their identities are equal, so the identity covers all that
    can change the KV: the `engine` and its version, its `settings`, and the contents of the
    weights, of the LoRA `adapters` and of any file that a setting names. `weights` defaults to the
    model's directory.

    The identity's keys and values are part of the disk format: changing one orphans every cache.
    """
    offload = launch.offload
    assert offload
    if not offload.digest_dir:
        return offload
    launch.announce("identifying the weights")
    identity = {
        "engine": engine,
        "settings": json.dumps(settings, sort_keys=True, default=repr),
    }
    files = {"weights": weights or Path(launch.card.model_dir)}
    for name, value in settings.items():
        if "path" in name and isinstance(value, str) and expand_user_path(value).exists():
            files[name] = expand_user_path(value)
    for name, path in (adapters or {}).items():
        if expand_user_path(path).exists():
            files[f"adapter {name}"] = expand_user_path(path)
        elif offload.disk_dir:
            raise build_offload_error(
                f"the adapter {name} is not a local directory, so its contents could change"
            )
        else:  # Blocks in memory do not outlive the workers that downloaded the adapter.
            identity[f"adapter {name}"] = path
    identity |= {
        name: compute_weights_digest(path, offload.digest_dir) for name, path in files.items()
    }
    digests = {str(path): identity[name] for name, path in files.items()}
    Path(offload.path(_DIGESTS_FILE)).write_text(json.dumps(digests))
    return replace(offload, model=launch.card.name, identity=identity)


def check_cache_identity(offload: OffloadConfig) -> None:
    """Raise `ConfigError` if a file changed since `with_cache_identity` computed its digest.

    Call this once the engine has loaded, so that new weights never save blocks under an old digest.
    """
    if not offload.digest_dir:
        return
    for path, digest in json.loads(Path(offload.path(_DIGESTS_FILE)).read_text()).items():
        if compute_weights_digest(Path(path), offload.digest_dir) != digest:
            raise ConfigError(f"{path} changed while it was being loaded. Start the server again.")


def non_default_args(
    args: argparse.Namespace, defaults: argparse.Namespace, harmless: Collection[str]
) -> dict[str, object]:
    """Return the arguments that differ from their defaults, for the cache identity.

    Any argument is assumed to change the KV unless it is listed in `harmless`.
    """
    return {
        name: value
        for name, value in vars(args).items()
        if name not in harmless and value != getattr(defaults, name, None)
    }


@contextmanager
def record_config_error(offload: OffloadConfig) -> Iterator[None]:
    """Write any `ConfigError` raised in this block to a file, for the worker to report.

    Use this in an engine's child processes: the engine reports only that a child failed, not why.
    """
    try:
        yield
    except ConfigError as error:
        Path(offload.path(_CONFIG_ERROR_FILE)).write_text(str(error), "utf-8")
        raise


def read_recorded_config_error(offload: OffloadConfig) -> ConfigError | None:
    """Return the error that `record_config_error` saved in another process, if there is one."""
    with suppress(FileNotFoundError):
        return ConfigError(Path(offload.path(_CONFIG_ERROR_FILE)).read_text("utf-8"))
    return None

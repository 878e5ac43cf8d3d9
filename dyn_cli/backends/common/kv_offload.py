"""What the backends share in putting dyn's tiers under their engines."""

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

_REFUSAL = "refusal"
_DIGESTS = "digests"


def offload_error(cause: str) -> ConfigError:
    return ConfigError(
        f"dyn cannot offload this KV cache: {cause}. Change that, or leave out the --dyn-kv-* "
        "options."
    )


def check_prefix_caching(args: argparse.Namespace) -> None:
    """For the engines that have vLLM's flag, where None leaves the choice to the engine."""
    if args.enable_prefix_caching is False:
        raise offload_error("--no-enable-prefix-caching turns reuse off")


def check_block_size(block_size: int, flag: str) -> None:
    if block_size < MIN_BLOCK_SIZE:  # the router would merge pages, and not know the tiers' blocks
        raise offload_error(f"{flag} is below {MIN_BLOCK_SIZE}")


def with_cache_identity(
    launch: EngineLaunch,
    engine: str,
    settings: Mapping[str, object],
    adapters: Mapping[str, str] | None = None,
    weights: Path | None = None,
) -> OffloadConfig:
    """The launch's tiers, with what keeps their blocks on disk apart from any other engine's."""
    offload = launch.offload
    assert offload
    if not offload.disk_dir:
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
        if not expand_user_path(path).exists():
            raise offload_error(f"the adapter {name} is not a local folder, so it could change")
        files[f"adapter {name}"] = expand_user_path(path)
    identity |= {
        name: compute_weights_digest(path, offload.disk_dir) for name, path in files.items()
    }
    digests = {str(path): identity[name] for name, path in files.items()}
    Path(offload.path(_DIGESTS)).write_text(json.dumps(digests))
    return replace(offload, model=launch.card.name, identity=identity)


def check_identity(offload: OffloadConfig) -> None:
    """Once the engine has read what `identified` read before it."""
    if not offload.disk_dir:
        return
    for path, digest in json.loads(Path(offload.path(_DIGESTS)).read_text()).items():
        if compute_weights_digest(Path(path), offload.disk_dir) != digest:
            raise ConfigError(f"{path} changed while it was being loaded. Start again.")


def non_default_args(
    args: argparse.Namespace, defaults: argparse.Namespace, harmless: Collection[str]
) -> dict[str, object]:
    """What the user set. Any setting may change the KV, unless it is known not to."""
    return {
        name: value
        for name, value in vars(args).items()
        if name not in harmless and value != getattr(defaults, name, None)
    }


@contextmanager
def record_config_error(offload: OffloadConfig) -> Iterator[None]:
    """For code in an engine's own processes, whose errors it reports as a bare failure."""
    try:
        yield
    except ConfigError as error:
        Path(offload.path(_REFUSAL)).write_text(str(error))
        raise


def read_recorded_config_error(offload: OffloadConfig) -> ConfigError | None:
    with suppress(FileNotFoundError):
        return ConfigError(Path(offload.path(_REFUSAL)).read_text())
    return None

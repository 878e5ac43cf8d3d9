"""What the backends share in putting dyn's tiers under their engines."""

import argparse
import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.offload import Offload
from dyn_cli.kvcache.disk.identity import digest_of

_REFUSAL = "refusal"
MIN_BLOCK_SIZE = 16  # the router merges smaller pages, and would not know the tiers' blocks


def cannot_offload(cause: str) -> ConfigError:
    return ConfigError(
        f"dyn cannot offload this KV cache: {cause}. Change that, or leave out the --dyn-kv-* "
        "options."
    )


def check_block_size(block_size: int, flag: str) -> None:
    if block_size < MIN_BLOCK_SIZE:
        raise cannot_offload(f"{flag} is below {MIN_BLOCK_SIZE}")


def identified(
    launch: EngineLaunch,
    engine: str,
    settings: Mapping[str, object],
    adapters: Mapping[str, str] | None = None,
    weights: Path | None = None,
) -> Offload:
    """The launch's tiers, with what keeps their blocks on disk apart from any other engine's."""
    offload = launch.offload
    assert offload
    if not offload.disk_dir:
        return offload
    launch.announce("identifying the weights")
    identity = {
        "engine": engine,
        "settings": json.dumps(settings, sort_keys=True, default=repr),
        "weights": digest_of(weights or Path(launch.card.model_dir), offload.disk_dir),
    }
    for name, path in (adapters or {}).items():
        if not Path(path).expanduser().exists():
            raise cannot_offload(f"the adapter {name} is not a local folder, so it could change")
        identity[f"adapter {name}"] = digest_of(Path(path).expanduser(), offload.disk_dir)
    return replace(offload, identity=identity)


def chosen(
    args: argparse.Namespace, defaults: argparse.Namespace, harmless: Collection[str]
) -> dict[str, object]:
    """What the user set. Any setting may change the KV, unless it is known not to."""
    return {
        name: value
        for name, value in vars(args).items()
        if name not in harmless and value != getattr(defaults, name, None)
    }


@contextmanager
def passing_refusals_on(offload: Offload) -> Iterator[None]:
    """For code in an engine's own processes, whose errors it reports as a bare failure."""
    try:
        yield
    except ConfigError as error:
        Path(offload.path(_REFUSAL)).write_text(str(error))
        raise


def refusal_in(offload: Offload) -> ConfigError | None:
    with suppress(FileNotFoundError):
        return ConfigError(Path(offload.path(_REFUSAL)).read_text())
    return None

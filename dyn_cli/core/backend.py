"""What dyn must know about an engine before it runs: its needs, its flags and how to start it."""

from argparse import ArgumentParser
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import Struct

from dyn_cli.core.engine import Engine
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.features import Features
from dyn_cli.core.grammar import GrammarBackend
from dyn_cli.core.kv_offload import OffloadConfig
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import PostprocessorFactory, PreprocessorFactory

API_VERSION = 1

MISTRAL_WEIGHTS = "consolidated*.safetensors"
HUGGING_FACE_WEIGHTS = ("model*.safetensors", "*.safetensors", "pytorch_model*.bin", "*.bin")


@dataclass(frozen=True, slots=True)
class Needless:
    """A flag of the engine's own server that asks for nothing new. It gets a notice."""

    reason: str


@dataclass(frozen=True, slots=True)
class Refused:
    """A flag that dyn cannot honour, unless its value is one of `harmless`."""

    reason: str
    harmless: tuple[str, ...] = ()


class Probe(Struct, frozen=True, kw_only=True):
    """What the engine's own parser makes of its arguments."""

    gpus_per_worker: int = 0
    weights: tuple[str, ...] = HUGGING_FACE_WEIGHTS
    """File patterns in order of preference. The first that matches anything is downloaded."""
    adapters: tuple[str, ...] = ()
    """The names that the arguments give to LoRA adapters."""
    gpu_memory_fraction: float | None = None
    """The share of each GPU's total memory that a worker takes, if the arguments decide it.

    1 means that the worker leaves no room for another, as engines do by default.
    """
    gpu_memory_flag: str | None = None
    """The engine's flag that limits its GPU memory, for errors about a shared GPU."""
    devices: tuple[int | str, ...] = ()
    """The GPUs that the engine's own flags choose: positions among the visible GPUs, or UUIDs.

    dyn shows each worker only its own GPUs, so `start` must not pass those flags to the engine.
    """
    devices_flag: str | None = None
    """The flag that chose `devices`, for errors."""


@dataclass(frozen=True, slots=True)
class EngineLaunch:
    args: Sequence[str]
    card: ModelCard
    scratch_dir: Path
    """Private to this worker, and short enough for socket paths."""
    announce: Callable[[str], None]
    """Tells the user which phase the start is in."""
    wants_speculation: bool = False
    """The user asked for each request's `speculation`, which some engines must be told."""
    grammar_backends: tuple[GrammarBackend, ...] = ()
    """Those that are installed here and that the user allows, the best first."""
    offload: OffloadConfig | None = None
    """The KV tiers that the user asked for. Only dyn's own backends get any."""


def _takes_no_flags(args: Sequence[str], visible_gpus: int) -> Probe:
    if args:
        raise ConfigError(f"{args[0]} is not an option of dyn, and this backend has none.")
    return Probe()


@dataclass(frozen=True, slots=True, kw_only=True)
class Backend:
    """The launcher reads this, so the module that holds it must not import the engine.

    `probe` and `start` run in other processes, on the main thread and before any event loop. They
    import the engine themselves, and raise `ConfigError` for arguments that it rejects.
    """

    name: str
    api_version: int
    """The `API_VERSION` that it was written for. A plug-in spells the number out."""
    features: Features
    start: Callable[[EngineLaunch], Engine]
    probe: Callable[[Sequence[str], int], Probe] = _takes_no_flags
    """Takes the user's engine arguments and the number of visible GPUs. Loads no weights."""
    parser: Callable[[], ArgumentParser] | None = None
    """The one that reads those arguments, for `--help`. It may import the engine."""
    preprocessor: PreprocessorFactory | None = None
    """The engine's own, or else transformers'. It runs in a helper process that sees no GPU."""
    postprocessor: PostprocessorFactory | None = None
    """The engine's own, which may know parsers that dyn does not, or else transformers'."""
    requires: Mapping[str, str] = field(default_factory=dict)
    """Importable module to the package that provides it, the engine first."""
    tested: tuple[str, str] | None = None
    """The oldest and newest releases of that engine that are known to work, such as `1.2`."""
    caveat: str | None = None
    """A sentence that every launch prints."""
    needs_gpu: Callable[[str, Mapping[str, str]], bool] = lambda version, environ: False
    """Given the installed version and the variables. dyn then picks it only beside a GPU."""
    takes: Mapping[str, str] = field(default_factory=dict)
    """Those of dyn's options that the engine needs too, each with the engine's flag for it."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other spellings of the engine's flags, so that one on the command line beats the file."""
    server_flags: Mapping[str, Needless | Refused] = field(default_factory=dict)
    loads_parser_plugins: bool = False
    """Whether `postprocessor` imports the card's `parser_plugins`."""
    oldest_working: str | None = None
    """Releases of the engine before this one are known to fail, so dyn rejects them."""
    probe_imports_engine: bool = True
    """If False, the launcher calls `probe` itself, which saves starting a process for it."""
    validate_outputs: bool = True
    """Whether the worker checks the types of everything that the engine returns.

    The check turns an adapter's mistake into a clear error, and costs some CPU for each token.
    """
    supports_kv_offload: bool = False
    """Whether `start` sets up `EngineLaunch.offload`. If not, dyn rejects `--dyn-kv-*` flags."""

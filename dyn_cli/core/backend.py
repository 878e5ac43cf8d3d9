"""The `Backend` record, which tells dyn what an engine needs and how to start it."""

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
from dyn_cli.core.kv_transfer import SplitFlags, WorkerRole
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.model_tasks import ModelTask
from dyn_cli.core.nodes import EngineNode
from dyn_cli.core.processing import PostprocessorFactory, PreprocessorFactory

API_VERSION = 1
"""The version of the plug-in API. dyn loads only backends that were written for this version."""

MISTRAL_WEIGHTS = "consolidated*.safetensors"
HUGGING_FACE_WEIGHTS = ("model*.safetensors", "*.safetensors", "pytorch_model*.bin", "*.bin")


@dataclass(frozen=True, slots=True)
class Needless:
    """A flag of the engine's own server that has no effect under dyn.

    dyn accepts the flag and prints a notice with `reason`.
    """

    reason: str


@dataclass(frozen=True, slots=True)
class Refused:
    """A flag of the engine's own server that dyn does not support.

    dyn rejects the flag with `reason`, unless its value is one of `harmless`.
    """

    reason: str
    harmless: tuple[str, ...] = ()


class Probe(Struct, frozen=True, kw_only=True):
    """The resources that a worker will need, according to the engine's own argument parser."""

    gpus_per_worker: int = 0
    """The number of GPUs that one worker uses."""
    weights: tuple[str, ...] = HUGGING_FACE_WEIGHTS
    """Glob patterns of weight files, best first. dyn downloads the first that matches any file."""
    adapters: tuple[str, ...] = ()
    """The names of the LoRA adapters that the arguments load."""
    gpu_memory_fraction: float | None = None
    """The fraction of each GPU's total memory that a worker takes, if the arguments decide it.

    A value of 1 means that the worker leaves no room for another, which is the engines' default.
    """
    gpu_memory_flag: str | None = None
    """The engine's flag that limits its GPU memory. Errors about a shared GPU name this flag."""
    devices: tuple[int | str, ...] = ()
    """The GPUs that the engine's own flags choose: positions among the visible GPUs, or UUIDs.

    dyn shows each worker only its own GPUs, so `start` must not pass those flags to the engine.
    """
    devices_flag: str | None = None
    """The engine's flag that chose `devices`, for error messages."""
    task: ModelTask | None = None
    """The task that the arguments ask for, if they override the one in the model's files."""


@dataclass(frozen=True, slots=True)
class EngineLaunch:
    """The inputs of `Backend.start`."""

    args: Sequence[str]
    """The command-line arguments for the engine: the user's, and those in `Backend.takes`."""
    card: ModelCard
    """The model to load."""
    scratch_dir: Path
    """A directory that is private to this worker, with a path short enough for Unix sockets."""
    announce: Callable[[str], None]
    """A function that shows the user the current start-up phase, such as "loading weights"."""
    wants_speculation: bool = False
    """Whether the user asked for speculative decoding counts, which some engines must turn on."""
    grammar_backends: tuple[GrammarBackend, ...] = ()
    """The grammar libraries that are installed and that the user allows, best first."""
    offload: OffloadConfig | None = None
    """The KV offload tiers that the user asked for. See `Backend.supports_kv_offload`."""
    role: WorkerRole = "both"
    """The worker's part in the prefill/decode split. See `Backend.read_split_flags`."""
    host: str = "127.0.0.1"
    """The address at which other workers reach this one, for the engine's own KV transport."""
    node: EngineNode | None = None
    """This host's part in an engine that spans several. See `Backend.follow`."""
    otlp_traces_endpoint: str | None = None
    """Where an engine that has spans of its own should send them. See `Request.trace_headers`."""


def _reject_all_flags(args: Sequence[str], visible_gpus: int) -> Probe:
    if args:
        raise ConfigError(f"{args[0]} is not an option of dyn, and this backend takes no flags.")
    return Probe()


@dataclass(frozen=True, slots=True, kw_only=True)
class Backend:
    """The description of an engine: its requirements, its flags and the function that starts it.

    The launcher imports this record, so the module that holds it must not import the engine.
    `probe` and `start` run in other processes, on the main thread and before any event loop exists.
    They import the engine themselves, and raise `ConfigError` for arguments that the engine
    rejects.
    """

    name: str
    """The value of `--backend` that selects this backend."""
    api_version: int
    """The `API_VERSION` that the backend was written for. A plug-in writes the number itself."""
    features: Features
    """The request fields and abilities that the engine supports."""
    start: Callable[[EngineLaunch], Engine]
    """A function that loads the model and returns the running engine."""
    probe: Callable[[Sequence[str], int], Probe] = _reject_all_flags
    """A function of the user's engine arguments and the number of visible GPUs. It loads no
    weights.
    """
    parser: Callable[[], ArgumentParser] | None = None
    """A function that returns the engine's argument parser, for `--help`. It may import the engine.
    """
    preprocessor: PreprocessorFactory | None = None
    """A factory for the engine's own preprocessor, which runs in a helper process without GPUs.

    If the backend has none, `--dyn-backend-preprocessor` uses that of transformers.
    """
    postprocessor: PostprocessorFactory | None = None
    """A factory for the engine's own postprocessor, which may have parsers that dyn lacks.

    If the backend has none, `--dyn-backend-postprocessor` uses that of transformers.
    """
    requires: Mapping[str, str] = field(default_factory=dict)
    """The modules that must be importable, each with the package that provides it, the engine
    first.
    """
    tested: tuple[str, str] | None = None
    """The oldest and newest releases of the engine that are known to work, such as `1.2`."""
    caveat: str | None = None
    """A sentence that dyn prints at every launch of this backend."""
    needs_gpu: Callable[[str, Mapping[str, str]], bool] = lambda version, environ: False
    """A function of the installed version and the environment: whether this build needs a GPU.

    Without `--backend`, dyn chooses such a backend only on a machine that has a GPU.
    """
    takes: Mapping[str, str] = field(default_factory=dict)
    """The options of dyn that the engine needs too, each with the engine's flag for it."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other spellings of the engine's flags, so that the command line can override a config file.
    """
    server_flags: Mapping[str, Needless | Refused] = field(default_factory=dict)
    """The flags of the engine's own HTTP server, which dyn does not pass to the engine."""
    loads_parser_plugins: bool = False
    """Whether `postprocessor` imports the card's `parser_plugins`."""
    oldest_working: str | None = None
    """The oldest release of the engine that is not known to fail. dyn rejects earlier ones."""
    probe_imports_engine: bool = True
    """If False, the launcher calls `probe` itself, which saves starting a process for it."""
    validate_outputs: bool = True
    """Whether the worker checks the types of everything that the engine returns.

    The check turns an adapter's mistake into a clear error, and costs some CPU for each token.
    """
    supports_kv_offload: bool = False
    """Whether `start` sets up `EngineLaunch.offload`. If not, dyn rejects `--dyn-kv-*` flags."""
    gpu_count_flags: tuple[str, ...] | None = None
    """The engine's flags whose values multiply to a worker's GPUs, such as `("tp-size",)`.

    With this, a server's first workers run `probe` themselves and then `start`, which saves one
    import of the engine. `probe` then sees only one worker's GPUs. An engine that always uses one
    GPU has `()`. With None, `probe` runs in a process of its own.
    """
    uses_dyn_host_tier: bool = True
    """False if the engine keeps offloaded blocks itself, so that no other worker can pull them."""
    read_split_flags: Callable[[Mapping[str, str]], SplitFlags] = lambda flags: SplitFlags()
    """A function of the user's engine flags, each with its first value. It runs in the launcher."""
    follow: Callable[[EngineLaunch], None] | None = None
    """A function that runs a further host of an engine with `--nnodes`, until any of it fails."""

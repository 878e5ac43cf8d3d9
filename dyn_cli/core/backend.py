"""What dyn must know about an engine before it runs: its needs, its flags and how to start it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import Struct

from dyn_cli.core.card import ModelCard
from dyn_cli.core.engine import Engine
from dyn_cli.core.processing import PostprocessorFactory, PreprocessorFactory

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


@dataclass(frozen=True, slots=True)
class EngineLaunch:
    args: Sequence[str]
    card: ModelCard
    scratch_dir: Path
    """Private to this worker, and short enough for socket paths."""
    announce: Callable[[str], None]
    """Tells the user which phase the start is in."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Backend:
    """The launcher reads this, so the module that holds it must not import the engine.

    `probe` and `start` run in other processes, on the main thread and before any event loop. They
    import the engine themselves, and raise `ConfigError` for arguments that it rejects.
    """

    name: str
    probe: Callable[[Sequence[str], int], Probe]
    """Takes the user's engine arguments and the number of visible GPUs. Loads no weights."""
    start: Callable[[EngineLaunch], Engine]
    preprocessor: PreprocessorFactory
    """The engine's own. It runs in a helper process that sees no GPU."""
    postprocessor: PostprocessorFactory
    has_parsers: bool = False
    """Whether that postprocessor knows parser names that dyn does not."""
    processors_require: Mapping[str, str] = field(default_factory=dict)
    """What those two need beyond `requires`."""
    requires: Mapping[str, str] = field(default_factory=dict)
    """Importable module to the package that provides it, the engine first."""
    takes: Sequence[str] = ()
    """Which of dyn's own flags the engine needs too."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other spellings of the engine's flags, so that one on the command line beats the file."""
    server_flags: Mapping[str, Needless | Refused] = field(default_factory=dict)

"""The jobs of the processes that run in the engine's Python environment.

A job is the first message that a child process receives, and holds all of its settings.
"""

from msgspec import Struct

from dyn_cli.config.limits import FaultToleranceSettings
from dyn_cli.core.grammar import GrammarBackend, GrammarRule
from dyn_cli.core.kv_offload import OffloadConfig
from dyn_cli.core.kv_transfer import WorkerRole
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.nodes import EngineNode
from dyn_cli.core.revision import ModelRevision
from dyn_cli.ipc.control import ModelSpec
from dyn_cli.ipc.transport import LinkSettings
from dyn_cli.processing.parity import ParityCase


class ProbeJob(Struct, frozen=True, tag=True, kw_only=True):
    """Check the user's engine arguments with the engine's own parser."""

    backend: str
    engine_args: list[str]
    visible_gpus: int
    only_help: bool = False
    """Report the help text of the engine's flags instead."""
    preloads: bool = False
    """Also import what the engine needs to start, because the process is a spare worker."""


class ParityJob(Struct, frozen=True, kw_only=True):
    """Run the cases of `dyn check` through the engine's own processors."""

    backend: str
    card: ModelCard
    cases: list[ParityCase]


class WorkerJob(Struct, frozen=True, tag=True, kw_only=True):
    """Start an engine and serve it."""

    id: str
    backend: str
    engine_args: list[str]
    model: ModelSpec
    links: LinkSettings | None
    """How to listen for frontends on other hosts. If None, use a Unix socket in `scratch_dir`."""
    scratch_dir: str
    fault_tolerance: FaultToleranceSettings
    log_speculation: bool
    grammar_backend: str
    grammar_timeout_s: float
    offload: OffloadConfig | None
    log_outputs: bool = False
    log_deltas: bool = True
    hf_token: str | None = None
    revision: ModelRevision = ModelRevision()
    role: WorkerRole = "both"
    peer_port: int = 0
    """The first port on which to try serving the host tier to other hosts. 0 picks any."""
    node: EngineNode | None = None
    otlp_traces_endpoint: str | None = None

    @property
    def card(self) -> ModelCard:
        return self.model.card


class GrammarCompilerJob(Struct, frozen=True, kw_only=True):
    """Compile grammars with one library, for one model's vocabulary."""

    backend: GrammarBackend
    card: ModelCard
    vocab_size: int
    max_json_whitespace: int


class GrammarTask(Struct, frozen=True):
    """A rule for the grammar compiler, or without one, the order to give up on an earlier task."""

    id: int
    rule: GrammarRule | None

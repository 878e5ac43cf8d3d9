"""Loads the pre- or postprocessor that the launcher chose: dyn's, an engine's or a user's."""

from dyn_cli.backends.common import transformers_processing
from dyn_cli.backends.common.derived_parsers import add_derived_parsers
from dyn_cli.core.backend import Backend
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import Postprocessor, Preprocessor, ProcessorChoice
from dyn_cli.processing.plugins import load_plugin
from dyn_cli.processing.postprocessor import default_postprocessor
from dyn_cli.worker.handles import PostprocessorHandle


def load_preprocessor(choice: ProcessorChoice, backend: Backend, card: ModelCard) -> Preprocessor:
    """Load a user's or the engine's preprocessor. dyn's own runs in the frontend instead."""
    if choice.factory is None:
        return load_engine_preprocessor(backend, card)
    plugin: Preprocessor = load_plugin(
        "--dyn-preprocessor", choice.factory, card, "encode", "decode"
    )
    return plugin


def load_postprocessor(
    choice: ProcessorChoice, backend: Backend, card: ModelCard
) -> PostprocessorHandle:
    """Load a user's, the engine's or dyn's postprocessor. Only a user's output is validated."""
    if choice.factory is not None:
        plugin = load_plugin("--dyn-postprocessor", choice.factory, card, "begin")
        return PostprocessorHandle(plugin, validate=True)
    if choice.code == "engine":
        return PostprocessorHandle(load_engine_postprocessor(backend, card))
    return PostprocessorHandle(default_postprocessor(card))


def load_engine_preprocessor(backend: Backend, card: ModelCard) -> Preprocessor:
    """Load the backend's own preprocessor, or the one built on transformers if it has none."""
    return (backend.preprocessor or transformers_processing.create_preprocessor)(card)


def load_engine_postprocessor(backend: Backend, card: ModelCard) -> Postprocessor:
    """Load the backend's own postprocessor, or the one built on transformers if it has none."""
    if backend.postprocessor is None:
        return transformers_processing.create_postprocessor(card)
    return add_derived_parsers(backend.postprocessor, card)

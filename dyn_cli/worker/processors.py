"""Makes the preprocessor or postprocessor that a stage calls for."""

from typing import TypeVar

import msgspec

from dyn_cli.core.backend import Backend
from dyn_cli.core.card import ModelCard
from dyn_cli.core.processing import Answer, Postprocessor, Preprocessor, Stage
from dyn_cli.core.request import Delta, FinishReason, Request
from dyn_cli.processing.plugins import load_plugin
from dyn_cli.processing.postprocessor import default_postprocessor

Record = TypeVar("Record")


def load_preprocessor(stage: Stage, backend: Backend, card: ModelCard) -> Preprocessor:
    """For a helper process. dyn's own runs in the frontend."""
    if stage.factory is None:
        return backend.preprocessor(card)
    plugin: Preprocessor = load_plugin(
        "--dyn-preprocessor", stage.factory, card, "encode", "decode"
    )
    return plugin


def load_postprocessor(stage: Stage, backend: Backend, card: ModelCard) -> Postprocessor:
    if stage.factory is not None:
        return _CheckedPostprocessor(
            load_plugin("--dyn-postprocessor", stage.factory, card, "begin")
        )
    return backend.postprocessor(card) if stage.code == "engine" else default_postprocessor(card)


def checked(value: object, kind: type[Record]) -> Record:
    """A wrong type must fail its own request here, and not the connection that carries others."""
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(value), type=kind)
    except (msgspec.ValidationError, TypeError) as error:
        raise TypeError(f"expected a valid {kind.__name__}: {error}") from error


class _CheckedPostprocessor:
    def __init__(self, plugin: Postprocessor) -> None:
        self._plugin = plugin

    def begin(self, request: Request) -> Answer:
        return _CheckedAnswer(self._plugin.begin(request))


class _CheckedAnswer:
    def __init__(self, answer: Answer) -> None:
        self._answer = answer

    def push(self, token_ids: list[int], finish: FinishReason | None) -> Delta:
        delta = checked(self._answer.push(token_ids, finish), Delta)
        delta.finish = delta.finish or finish
        return delta

"""Makes the preprocessor or postprocessor that a stage calls for."""

import msgspec

from dyn_cli.backends.common import transformers_processing
from dyn_cli.core.backend import Backend
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import Answer, Postprocessor, Preprocessor, ProcessorChoice, Prompt
from dyn_cli.core.request import Delta, FinishReason, Request, Sampling
from dyn_cli.processing.plugins import load_plugin
from dyn_cli.processing.postprocessor import default_postprocessor
from dyn_cli.worker.plugins import checked


def engines_preprocessor(backend: Backend, card: ModelCard) -> Preprocessor:
    return (backend.preprocessor or transformers_processing.preprocessor)(card)


def engines_postprocessor(backend: Backend, card: ModelCard) -> Postprocessor:
    return (backend.postprocessor or transformers_processing.postprocessor)(card)


def load_preprocessor(stage: ProcessorChoice, backend: Backend, card: ModelCard) -> Preprocessor:
    """For a helper process. dyn's own runs in the frontend."""
    if stage.factory is None:
        return engines_preprocessor(backend, card)
    plugin: Preprocessor = load_plugin(
        "--dyn-preprocessor", stage.factory, card, "encode", "decode"
    )
    return plugin


def load_postprocessor(stage: ProcessorChoice, backend: Backend, card: ModelCard) -> Postprocessor:
    if stage.factory is not None:
        return _CheckedPostprocessor(
            load_plugin("--dyn-postprocessor", stage.factory, card, "begin")
        )
    if stage.code == "engine":
        return engines_postprocessor(backend, card)
    return default_postprocessor(card)


def checked_prompt(value: object) -> Prompt:
    """The frontend would blame the client for a bad field."""
    prompt = checked(value, Prompt)
    if unknown := prompt.sampling.keys() - set(Sampling.__struct_fields__):
        raise TypeError(f"Sampling has no field {min(unknown)}")
    msgspec.convert({"max_tokens": 1} | prompt.sampling, Sampling, str_keys=True)
    return prompt


class _CheckedPostprocessor:
    def __init__(self, plugin: Postprocessor) -> None:
        self._plugin = plugin
        self.reasoning_markers = getattr(plugin, "reasoning_markers", lambda: None)

    def begin(self, request: Request) -> Answer:
        return _CheckedAnswer(self._plugin.begin(request))


class _CheckedAnswer:
    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._named_calls: set[int] = set()

    def push(self, token_ids: list[int], finish: FinishReason | None) -> Delta:
        delta = checked(self._answer.push(token_ids, finish), Delta)
        self._named_calls.update(call.index for call in delta.tool_calls if call.name)
        if not self._named_calls.issuperset(call.index for call in delta.tool_calls):
            raise TypeError("a call's first ToolCallDelta needs a name")
        delta.token_ids = delta.token_ids or token_ids  # usage is counted from them
        delta.finish = delta.finish or finish
        return delta

"""Backends whose postprocessors share no code with dyn's, as references for `dyn check`.

They decode the whole output with the tokenizers library, and parse it with regular expressions.
"""

import dataclasses
import json
import os
import re
from pathlib import Path

from tokenizers import Tokenizer

from dyn_cli import api
from dyn_cli.backends import sim

_REASONING = re.compile(r"<think>(.*?)</think>", re.DOTALL)
_TOOL_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def install_reference_backends(directory):
    """Register `reference` and `lossy`, and return the environment in which dyn finds them."""
    info = directory / "reference-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: reference\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        f"[dyn.backends]\nreference = {__name__}:REFERENCE\nlossy = {__name__}:LOSSY\n"
    )
    return {"PYTHONPATH": os.pathsep.join([str(directory), str(Path(__file__).parents[2])])}


class RegexPostprocessor:
    """A parser for `<think>` and Hermes tool calls, which emits everything in its last delta."""

    def __init__(self, card):
        self._tokenizer = Tokenizer.from_file(f"{card.tokenizer_dir}/tokenizer.json")

    def begin(self, request):
        self._request, self._token_ids = request, []
        return self

    def push(self, token_ids, finish):
        self._token_ids += token_ids
        text = self._tokenizer.decode(self._token_ids)
        for stop in self._request.decoding.stop:
            if stop in text:
                return api.Delta(token_ids, text.partition(stop)[0], "stop")
        if finish is None:
            return api.Delta(token_ids)
        calls = [
            api.ToolCallDelta(index, call["name"], json.dumps(self.convert(call["arguments"])))
            for index, call in enumerate(map(json.loads, _TOOL_CALL.findall(text)))
        ]
        return api.Delta(
            token_ids,
            content=_TOOL_CALL.sub("", _REASONING.sub("", text)),
            finish="tool_calls" if calls else finish,
            reasoning="".join(_REASONING.findall(text)),
            tool_calls=calls,
        )

    def convert(self, arguments):
        return arguments


class LossyPostprocessor(RegexPostprocessor):
    """A parser with a bug that real ones have had: it turns the string "007" into the number 7."""

    def convert(self, arguments):
        return {key: int(v) if str(v).isdigit() else v for key, v in arguments.items()}


# Without a preprocessor of its own, a backend renders and tokenizes prompts with transformers.
REFERENCE = dataclasses.replace(sim.BACKEND, name="reference", postprocessor=RegexPostprocessor)
LOSSY = dataclasses.replace(
    sim.BACKEND,
    name="lossy",
    preprocessor=api.default_preprocessor,
    postprocessor=LossyPostprocessor,
)

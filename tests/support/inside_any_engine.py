"""Functions that tests run in any engine's interpreter, through `inside_vllm.py` and its like."""

import asyncio
import json

import msgspec

from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import ChatContext, Request, Sampling, join_deltas
from dyn_cli.processing.derivation.replies import build_tools
from dyn_cli.processing.parsers.writing import EXAMPLE_CALL
from dyn_cli.worker.handles import PostprocessorHandle
from dyn_cli.worker.processors import load_engine_postprocessor
from dyn_cli.worker.structured_output.format_check import reads_example_call
from dyn_cli.worker.vocabulary import LazyVocabulary


def parse_with_backend(backend, cards, text):
    """Return what the engine's postprocessor finds in `text` with each card's parsers."""
    results = []
    for card in msgspec.convert(cards, list[ModelCard]):
        postprocessor = PostprocessorHandle(load_engine_postprocessor(backend, card))
        vocabulary = asyncio.run(LazyVocabulary(card).load("tools"))
        chat = ChatContext(tools=build_tools([EXAMPLE_CALL]))
        request = Request(id="r", token_ids=[500], sampling=Sampling(max_tokens=99), chat=chat)
        output = join_deltas(
            postprocessor.begin(request).push_ordered(vocabulary.encode(text), "stop")
        )
        calls = [(call.name, json.loads(call.arguments)) for call in output.tool_calls]
        is_template_format = reads_example_call(postprocessor, card, vocabulary)
        results.append((output.reasoning, output.content, calls, is_template_format))
    return results

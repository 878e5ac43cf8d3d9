"""Checks that a tool parser which is not dyn's reads the chat template's calls.

A grammar for optional calls commits the model at the template's markup. If the user's parser is for
other markup, the model writes that instead, and its calls would come back as content.
"""

import json

from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import ChatContext, Request, Sampling, join_calls
from dyn_cli.processing.derivation.replies import build_tools
from dyn_cli.processing.parsers.formats import write_example_call
from dyn_cli.processing.parsers.writing import EXAMPLE_CALL
from dyn_cli.worker.handles import PostprocessorHandle
from dyn_cli.worker.vocabulary import Vocabulary


def reads_example_call(
    postprocessor: PostprocessorHandle, card: ModelCard, vocabulary: Vocabulary
) -> bool:
    """Return whether the postprocessor finds the example call in the template's markup."""
    text, reasoning = write_example_call(card), card.output_format.reasoning
    if text is None:
        return False
    if reasoning:  # Some parsers take everything for reasoning until they have seen its end.
        text = f"{reasoning.open}\nHm.\n{reasoning.close}{text}"
    token_ids = vocabulary.encode(text)
    request = Request(
        id="format-check",
        token_ids=vocabulary.encode("Hello"),
        sampling=Sampling(max_tokens=len(token_ids)),
        chat=ChatContext(tools=build_tools([EXAMPLE_CALL]), template_kwargs=card.template_kwargs),
    )
    try:
        deltas = postprocessor.begin(request).push_ordered(token_ids, "stop")
        calls = join_calls([call for delta in deltas for call in delta.tool_calls])
        return [(call.name, json.loads(call.arguments)) for call in calls] == [EXAMPLE_CALL]
    except Exception:  # The parser is an engine's or a user's, and can fail in any way.
        return False

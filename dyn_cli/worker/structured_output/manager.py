"""Prepares a request that has `structured_outputs`: its grammar, and the parser for its output."""

import dataclasses
from dataclasses import dataclass, field

from msgspec.structs import replace

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.grammar import Grammar, StructuredOutputs
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import Decoding, Request
from dyn_cli.processing.parsers.deltas import OutputStream
from dyn_cli.processing.parsers.formats import resolve_tool_format
from dyn_cli.processing.postprocessor import PROMPT_END_TOKENS
from dyn_cli.processing.structured_output.constrained_output import ConstrainedOutputStream
from dyn_cli.processing.structured_output.layout import (
    OutputLayout,
    build_output_layout,
    build_unknown_format_error,
)
from dyn_cli.processing.structured_output.rules import build_grammar_rule
from dyn_cli.processing.structured_output.strictness import report_unenforced_tools
from dyn_cli.worker.handles import PostprocessorHandle
from dyn_cli.worker.reasoning.tracker import find_reasoning_format
from dyn_cli.worker.structured_output.format_check import reads_example_call
from dyn_cli.worker.structured_output.grammar_cache import GrammarCache
from dyn_cli.worker.structured_output.stopping import (
    StoppableOutputStream,
    allow_padding,
    choose_padding,
)
from dyn_cli.worker.vocabulary import LazyVocabulary


@dataclass(slots=True)
class StructuredOutputManager:
    """Turns a request's constraints into a grammar for the engine and a matching output stream."""

    card: ModelCard
    postprocessor: PostprocessorHandle
    vocabulary: LazyVocabulary
    grammars: GrammarCache
    _is_call_format_known: bool | None = field(default=None, init=False)

    async def begin(self, request: Request) -> tuple[Request, OutputStream]:
        """Return the request with its compiled grammar, and the stream that parses its output."""
        structured = request.structured_outputs
        assert structured
        try:
            await self._check_call_format(structured)
            layout, padding = await self.lay_out(request), await self._choose_padding(request)
            grammar = await self._compile(layout, request, padding)
        except InvalidRequest as error:
            if not structured.is_optional:
                raise
            report_unenforced_tools(error)
            request = replace(request, structured_outputs=None)
            return request, self.postprocessor.begin(request)
        chat, sampling = request.chat, request.sampling
        if chat and layout.reasoning:
            chat = replace(chat, reasoning_open=layout.reasoning.is_open)
        # vLLM would take a client's stop token for an end-of-sequence token, which a grammar allows
        # only at its end. The worker stops at those tokens by itself.
        eos_token_ids = tuple(n for n in sampling.stop_token_ids if n in self.card.eos_token_ids)
        sampling = replace(sampling, stop_token_ids=eos_token_ids)
        if sampling.ignore_eos:
            # A matcher accepts nothing after an end-of-sequence token, so the model must avoid it.
            sampling = replace(sampling, ignore_eos=False, min_tokens=sampling.max_tokens)
        stream = self._create_stream(layout, request, padding)
        return replace(request, chat=chat, sampling=sampling, grammar=grammar), stream

    async def lay_out(self, request: Request) -> OutputLayout:
        """Return the layout of the request's output, from its constraints and its prompt's end."""
        structured, reasoning_format, prompt_end = request.structured_outputs, None, ""
        assert structured
        if request.chat:
            reasoning_format = find_reasoning_format(
                self.card, self.postprocessor, structured.param
            )
        if reasoning_format:
            vocabulary = await self.vocabulary.load(structured.param)
            prompt_end = vocabulary.decode(request.token_ids[-PROMPT_END_TOKENS:])
        return build_output_layout(
            structured, self.card, request.chat, reasoning_format, prompt_end
        )

    async def compile_answer(self, request: Request) -> Grammar:
        """Return the grammar for only the part of the output that follows the reasoning."""
        layout = dataclasses.replace(await self.lay_out(request), reasoning=None)
        return await self._compile(layout, request, await self._choose_padding(request))

    async def _check_call_format(self, structured: StructuredOutputs) -> None:
        """Raise `InvalidRequest` if the model may write optional calls in unknown markup."""
        if not structured.calls or structured.calls.required or resolve_tool_format(self.card):
            return
        if self._is_call_format_known is None:
            vocabulary = await self.vocabulary.load(structured.param)
            self._is_call_format_known = reads_example_call(
                self.postprocessor, self.card, vocabulary
            )
        if not self._is_call_format_known:
            raise build_unknown_format_error(structured)

    async def _compile(self, layout: OutputLayout, request: Request, padding: str) -> Grammar:
        assert request.structured_outputs
        rule = build_grammar_rule(layout)
        if padding:
            rule = allow_padding(rule, padding)
        return await self.grammars.compile(rule, request.structured_outputs)

    async def _choose_padding(self, request: Request) -> str:
        """Return the character that may follow the grammar's end, or "" if none is needed."""
        sampling = request.sampling
        if not (sampling.min_tokens or sampling.ignore_eos):
            return ""
        param = "ignore_eos" if sampling.ignore_eos else "min_tokens"
        return choose_padding(await self.vocabulary.load(param), param)

    def _create_stream(self, layout: OutputLayout, request: Request, padding: str) -> OutputStream:
        # The layout does the parsing. Given a plain completion, the postprocessor only detokenizes.
        completion = replace(request, chat=None, decoding=Decoding(skip_special_tokens=False))
        detokenizer = self.postprocessor.begin(completion)
        stop_token_ids = {*request.sampling.stop_token_ids} - {*self.card.eos_token_ids}
        if request.decoding.stop or stop_token_ids or padding:
            return StoppableOutputStream(layout, detokenizer, request, stop_token_ids, padding)
        return ConstrainedOutputStream(layout, detokenizer)

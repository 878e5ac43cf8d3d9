"""Prepares a request that has `structured_outputs`: its grammar, and the parser for its output."""

from dataclasses import dataclass

from msgspec.structs import replace

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.grammar import StructuredOutputs
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import Decoding, Request
from dyn_cli.processing.parsers.deltas import OutputStream
from dyn_cli.processing.parsers.formats import resolve_reasoning_format
from dyn_cli.processing.parsers.reasoning import HarmonyFormat, ThinkTagFormat
from dyn_cli.processing.postprocessor import PROMPT_END_TOKENS
from dyn_cli.processing.structured_output.constrained_output import ConstrainedOutputStream
from dyn_cli.processing.structured_output.layout import build_output_layout
from dyn_cli.processing.structured_output.rules import build_grammar_rule
from dyn_cli.worker.handles import PostprocessorHandle
from dyn_cli.worker.logprobs import LazyTokenBytes
from dyn_cli.worker.structured_output.grammar_cache import GrammarCache


@dataclass(frozen=True, slots=True)
class StructuredOutputManager:
    """Turns a request's constraints into a grammar for the engine and a matching output stream."""

    card: ModelCard
    postprocessor: PostprocessorHandle
    token_bytes: LazyTokenBytes
    grammars: GrammarCache

    async def begin(
        self, request: Request, structured: StructuredOutputs
    ) -> tuple[Request, OutputStream]:
        """Return the request with its compiled grammar, and the stream that parses its output."""
        chat, reasoning_format, prompt_end = request.chat, None, b""
        if chat and self.card.reasoning_parser:
            reasoning_format = self._get_reasoning_format(structured)
            token_bytes = await self.token_bytes.load(structured.param)
            prompt_end = b"".join(map(token_bytes, request.token_ids[-PROMPT_END_TOKENS:]))
        layout = build_output_layout(
            structured, self.card, chat, reasoning_format, prompt_end.decode(errors="ignore")
        )
        grammar = await self.grammars.compile(build_grammar_rule(layout), structured)
        if chat and layout.reasoning:
            chat = replace(chat, reasoning_open=layout.reasoning.is_open)
        # The layout does the parsing. Given a plain completion, the postprocessor only detokenizes.
        completion = replace(request, chat=None, decoding=Decoding(skip_special_tokens=False))
        stream = ConstrainedOutputStream(layout, self.postprocessor.begin(completion))
        return replace(request, chat=chat, grammar=grammar), stream

    def _get_reasoning_format(
        self, structured: StructuredOutputs
    ) -> ThinkTagFormat | HarmonyFormat:
        known_format = resolve_reasoning_format(self.card)
        if known_format:
            return known_format
        markers = self.postprocessor.get_reasoning_markers()
        if markers:
            return ThinkTagFormat(names=(), open=markers[0], close=markers[1])
        raise InvalidRequest(
            f"{structured.param} cannot be enforced: dyn cannot tell where the reasoning ends for "
            f"--reasoning-parser {self.card.reasoning_parser}. Start dyn with another reasoning "
            "parser, or with none.",
            structured.param,
        )

"""Readies a request with `structured_outputs` for the engine, and its answer for the client."""

from dataclasses import dataclass

from msgspec.structs import replace

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.grammar import StructuredOutputs
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import Answer, Postprocessor
from dyn_cli.core.request import Decoding, Request
from dyn_cli.processing.parsers.formats import get_reasoning_format
from dyn_cli.processing.parsers.reasoning import HarmonyFormat, ThinkTagFormat
from dyn_cli.processing.postprocessor import PROMPT_END_TOKENS
from dyn_cli.processing.structured_output.layout import build_output_layout
from dyn_cli.processing.structured_output.reading import ConstrainedOutputStream
from dyn_cli.processing.structured_output.rules import build_grammar_rule
from dyn_cli.worker.logprobs import LazyTokenBytes
from dyn_cli.worker.structured_output.grammar_cache import GrammarCache


@dataclass(frozen=True, slots=True)
class StructuredOutputManager:
    card: ModelCard
    postprocessor: Postprocessor
    spellings: LazyTokenBytes
    grammars: GrammarCache

    async def begin(self, request: Request, asked: StructuredOutputs) -> tuple[Request, Answer]:
        chat, reasoning, prompt_end = request.chat, None, b""
        if chat and self.card.reasoning_parser:
            reasoning, spell = self._reasoning(asked), await self.spellings.load(asked.param)
            prompt_end = b"".join(map(spell, request.token_ids[-PROMPT_END_TOKENS:]))
        plan = build_output_layout(
            asked, self.card, chat, reasoning, prompt_end.decode(errors="ignore")
        )
        grammar = await self.grammars.choose(build_grammar_rule(plan), asked)
        if chat and plan.thinking:
            chat = replace(chat, reasoning_open=plan.thinking.is_open)
        as_text = replace(request, chat=None, decoding=Decoding(skip_special_tokens=False))
        answer = ConstrainedOutputStream(plan, self.postprocessor.begin(as_text))
        return replace(request, chat=chat, grammar=grammar), answer

    def _reasoning(self, asked: StructuredOutputs) -> ThinkTagFormat | HarmonyFormat:
        if known := get_reasoning_format(self.card.reasoning_parser):
            return known
        if markers := getattr(self.postprocessor, "reasoning_markers", lambda: None)():
            return ThinkTagFormat(names=(), open=markers[0], close=markers[1])
        raise InvalidRequest(
            f"{asked.param} cannot be enforced: dyn cannot tell where the thinking ends for "
            f"--reasoning-parser {self.card.reasoning_parser}. Start dyn with another, or none.",
            asked.param,
        )

"""Readies a request with `structured_outputs` for the engine, and its answer for the client."""

from dataclasses import dataclass

from msgspec.structs import replace

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.grammar import StructuredOutputs
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import Answer, Postprocessor
from dyn_cli.core.request import Decoding, Request
from dyn_cli.processing.parsers.formats import reasoning_format
from dyn_cli.processing.parsers.reasoning import Block, Channels
from dyn_cli.processing.postprocessor import PROMPT_END_TOKENS
from dyn_cli.processing.structured_output.layout import plan_answer
from dyn_cli.processing.structured_output.reading import PlannedAnswer
from dyn_cli.processing.structured_output.rules import rule_of
from dyn_cli.worker.logprobs import Spellings
from dyn_cli.worker.structured_output.grammar_cache import Grammars


@dataclass(frozen=True, slots=True)
class Shaper:
    card: ModelCard
    postprocessor: Postprocessor
    spellings: Spellings
    grammars: Grammars

    async def begin(self, request: Request, asked: StructuredOutputs) -> tuple[Request, Answer]:
        chat, reasoning, prompt_end = request.chat, None, b""
        if chat and self.card.reasoning_parser:
            reasoning, spell = self._reasoning(asked), await self.spellings.load(asked.param)
            prompt_end = b"".join(map(spell, request.token_ids[-PROMPT_END_TOKENS:]))
        plan = plan_answer(asked, self.card, chat, reasoning, prompt_end.decode(errors="ignore"))
        grammar = await self.grammars.choose(rule_of(plan), asked)
        if chat and plan.thinking:
            chat = replace(chat, reasoning_open=plan.thinking.is_open)
        as_text = replace(request, chat=None, decoding=Decoding(skip_special_tokens=False))
        answer = PlannedAnswer(plan, self.postprocessor.begin(as_text))
        return replace(request, chat=chat, grammar=grammar), answer

    def _reasoning(self, asked: StructuredOutputs) -> Block | Channels:
        if known := reasoning_format(self.card.reasoning_parser):
            return known
        if markers := getattr(self.postprocessor, "reasoning_markers", lambda: None)():
            return Block(names=(), open=markers[0], close=markers[1])
        raise InvalidRequest(
            f"{asked.param} cannot be enforced: dyn cannot tell where the thinking ends for "
            f"--reasoning-parser {self.card.reasoning_parser}. Start dyn with another, or none.",
            asked.param,
        )

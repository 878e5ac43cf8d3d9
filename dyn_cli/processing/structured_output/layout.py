"""The layout of one constrained answer: free thinking, then content or calls."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.grammar import (
    Constraint,
    EbnfConstraint,
    JsonConstraint,
    RegexConstraint,
    StructuredOutputs,
    ToolCallConstraint,
)
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import ChatContext
from dyn_cli.processing.parsers.reasoning import HarmonyFormat, ThinkTagFormat
from dyn_cli.processing.structured_output.markup import HERMES, PLAIN, CallMarkup, get_call_markup
from dyn_cli.processing.structured_output.parameters import Parameter, parameters_of


@dataclass(frozen=True, slots=True, kw_only=True)
class Thinking:
    open: str
    close: str
    is_open: bool
    """If not, the model may open it or answer at once."""
    resume: str
    """Exactly what follows the close. If empty, any white space there is markup."""


@dataclass(frozen=True, slots=True, kw_only=True)
class CallPlan:
    asked: ToolCallConstraint
    markup: CallMarkup
    parameters: Mapping[str, Mapping[str, Parameter]]
    """By function, if the markup has tags."""

    @property
    def separator(self) -> str | None:
        return self.markup.separator if self.asked.parallel else None


@dataclass(frozen=True, slots=True, kw_only=True)
class OutputLayout:
    thinking: Thinking | None
    lead: str
    """What comes before content."""
    content: Constraint | None
    calls: CallPlan | None
    ends: tuple[str, ...]
    """Markers that free content must not hold, since the model would mean more by them."""


def build_output_layout(
    asked: StructuredOutputs,
    card: ModelCard,
    chat: ChatContext | None,
    reasoning: ThinkTagFormat | HarmonyFormat | None,
    prompt_end: str,
) -> OutputLayout:
    thinking, lead = None, ""
    ends: tuple[str, ...] = ()
    if chat and isinstance(reasoning, ThinkTagFormat):
        thinking = _block(reasoning, chat, prompt_end, asked.content)
        ends = (reasoning.open,) if thinking else ()
    elif chat and isinstance(reasoning, HarmonyFormat) and chat.continues is None:
        thinking = Thinking(
            open=reasoning.open, close=reasoning.close, is_open=False, resume=reasoning.next_message
        )
        lead, ends = reasoning.final + reasoning.header_end, reasoning.ends
    calls = _calls(asked.calls, asked, card) if asked.calls else None
    return OutputLayout(thinking=thinking, lead=lead, content=asked.content, calls=calls, ends=ends)


def _block(
    block: ThinkTagFormat, chat: ChatContext, prompt_end: str, content: Constraint | None
) -> Thinking | None:
    is_open = block.is_open_in(chat, lambda: prompt_end)
    if not is_open and (chat.continues or prompt_end.rstrip().endswith(block.close)):
        return None
    # Other shapes may begin with white space of their own.
    resume = "" if isinstance(content, JsonConstraint | None) else "\n\n"
    return Thinking(open=block.open, close=block.close, is_open=is_open, resume=resume)


def _calls(calls: ToolCallConstraint, asked: StructuredOutputs, card: ModelCard) -> CallPlan:
    markup = get_call_markup(card.tool_parser, "".join(card.chat_templates.values()))
    if markup is None and not calls.required:
        raise InvalidRequest(
            "dyn does not know how this model begins a call, so it can constrain only calls that "
            "are forced. Set tool_choice to required, or start dyn with one of its own "
            "--tool-call-parser formats.",
            asked.param,
        )
    if isinstance(asked.content, RegexConstraint | EbnfConstraint):
        raise InvalidRequest(
            "A regex or a grammar could also match a call. Send it without tools, or use a JSON "
            "schema.",
            asked.param,
        )
    markup, parameters = markup or PLAIN, {}
    if markup.tags:
        found = {name: parameters_of(schema) for name, schema in calls.schemas.items()}
        parameters = {name: own for name, own in found.items() if own is not None}
        if len(parameters) < len(found):  # both tagged formats open as Hermes' does
            markup, parameters = HERMES, {}
    if asked.content:
        markup = replace(markup, bare=False)  # or a call could not be told from content
    return CallPlan(asked=calls, markup=markup, parameters=parameters)

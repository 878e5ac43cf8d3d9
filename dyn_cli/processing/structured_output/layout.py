"""The layout of a constrained output: unconstrained reasoning, then content or tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass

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
from dyn_cli.core.output_format import CallMarkup, ContentMarkup
from dyn_cli.core.request import ChatContext
from dyn_cli.processing.parsers.formats import (
    JSON_CALLS,
    resolve_call_markup,
    resolve_content_markup,
)
from dyn_cli.processing.parsers.markup import compile_markup
from dyn_cli.processing.parsers.reasoning import HarmonyFormat, ThinkTagFormat
from dyn_cli.processing.structured_output.openers import GrammarOpener, list_grammar_openers
from dyn_cli.processing.structured_output.parameters import TaggedParameter, find_tagged_parameters


@dataclass(frozen=True, slots=True, kw_only=True)
class ReasoningLayout:
    """The block of reasoning that may precede the constrained part of the output."""

    open: str
    close: str
    is_open: bool
    """Whether the prompt opened the block. If not, the model may open it or skip reasoning."""
    after_close: str
    """The exact text that follows `close`. If this is empty, any whitespace there is dropped."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCallLayout:
    """The tool calls that the output may or must contain, and how they are written."""

    constraint: ToolCallConstraint
    markup: CallMarkup
    parameters: Mapping[str, Mapping[str, TaggedParameter]]
    """The parameters of each function whose arguments are written one by one.

    If the markup cannot express a function's schema, a JSON object takes the place of its tags.
    """

    @property
    def openers(self) -> list[GrammarOpener]:
        return list_grammar_openers(self.markup)

    @property
    def separator(self) -> str | None:
        """The text between two calls, or None if only one call is allowed."""
        return self.markup.separator if self.constraint.parallel else None


@dataclass(frozen=True, slots=True, kw_only=True)
class OutputLayout:
    """Everything that one constrained sequence may contain, in order."""

    reasoning: ReasoningLayout | None
    content_prefix: str
    """Markup that precedes the content, such as the header of gpt-oss's final channel."""
    content_markup: ContentMarkup
    """Markup around the content that the model may also leave out."""
    content: Constraint | None
    """The constraint on the content, or None for free text."""
    calls: ToolCallLayout | None
    reserved_markers: tuple[str, ...]
    """Markers that free text must not contain, because the model would mean them as markup."""


def build_output_layout(
    structured: StructuredOutputs,
    card: ModelCard,
    chat: ChatContext | None,
    reasoning_format: ThinkTagFormat | HarmonyFormat | None,
    prompt_end: str,
) -> OutputLayout:
    """Combine a request's constraints with the model's formats.

    `prompt_end` is the text of the prompt's last tokens. Raise `InvalidRequest` if the constraints
    cannot be enforced for this model.
    """
    reasoning, content_prefix = None, ""
    reserved_markers: tuple[str, ...] = ()
    if chat and isinstance(reasoning_format, ThinkTagFormat):
        reasoning = _lay_out_think_tags(reasoning_format, chat, prompt_end, structured.content)
        reserved_markers = (reasoning_format.open,) if reasoning else ()
    elif chat and isinstance(reasoning_format, HarmonyFormat) and chat.continues is None:
        harmony = reasoning_format
        reasoning = ReasoningLayout(
            open=harmony.open, close=harmony.close, is_open=False, after_close=harmony.next_message
        )
        content_prefix = harmony.final_channel + harmony.header_end
        reserved_markers = harmony.message_ends
    return OutputLayout(
        reasoning=reasoning,
        content_prefix=content_prefix,
        content_markup=(resolve_content_markup(card) if chat else None) or ContentMarkup(),
        content=structured.content,
        calls=_lay_out_calls(structured.calls, structured, card) if structured.calls else None,
        reserved_markers=reserved_markers,
    )


def _lay_out_think_tags(
    tags: ThinkTagFormat, chat: ChatContext, prompt_end: str, content: Constraint | None
) -> ReasoningLayout | None:
    """Return the reasoning block's layout, or None if the prompt is already past the reasoning."""
    is_open = tags.is_open_after_prompt(chat, lambda: prompt_end)
    if not is_open and (chat.continues or _has_closed_reasoning(tags, prompt_end)):
        return None
    # A regex, choice or grammar may begin with whitespace of its own, so the gap must be exact.
    after_close = "" if isinstance(content, JsonConstraint | None) else "\n\n"
    return ReasoningLayout(
        open=tags.open, close=tags.close, is_open=is_open, after_close=after_close
    )


def _has_closed_reasoning(tags: ThinkTagFormat, prompt_end: str) -> bool:
    before, close, after = prompt_end.rpartition(tags.close)
    # Markup of several tags is the boundary between two messages, with which any prompt ends.
    is_closing_tag = len(compile_markup(close)) == 1 or before.rstrip().endswith(tags.open)
    return is_closing_tag and not after.strip()


def _lay_out_calls(
    calls: ToolCallConstraint, structured: StructuredOutputs, card: ModelCard
) -> ToolCallLayout:
    markup = resolve_call_markup(card)
    if markup is None and not calls.required:
        raise build_unknown_format_error(structured)
    if isinstance(structured.content, RegexConstraint | EbnfConstraint):
        raise InvalidRequest(
            "A regex or a grammar cannot be combined with tools, because it could also match a "
            "tool call. Send the request without tools, or use a JSON schema.",
            structured.param,
        )
    markup, parameters = markup or JSON_CALLS, {}
    if markup.arguments:
        found = {name: find_tagged_parameters(schema) for name, schema in calls.schemas.items()}
        parameters = {name: tagged for name, tagged in found.items() if tagged is not None}
    return ToolCallLayout(constraint=calls, markup=markup, parameters=parameters)


def build_unknown_format_error(structured: StructuredOutputs) -> InvalidRequest:
    return InvalidRequest(
        "dyn does not know this model's tool-call format, so it can constrain only forced tool "
        "calls. Force a tool call with tool_choice, or start dyn with a --chat-template that "
        "writes tool calls as the model does.",
        structured.param,
    )

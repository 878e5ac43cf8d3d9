"""Chooses a model's output format: one that has a name, the declared one, or the derived one."""

import difflib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from dyn_cli.core.output_format import DERIVED_PARSER, CallMarkup, OutputFormat, ReasoningMarkup
from dyn_cli.processing.chat.capabilities import (
    PROBE_FUNCTION,
    TemplateProber,
    make_message,
    make_tool_turn,
)
from dyn_cli.processing.chat.renderer import ChatRenderer, ChatTemplate
from dyn_cli.processing.derivation.calls import PROBE_CALLS, derive_calls
from dyn_cli.processing.derivation.checks import (
    CHECKED_CALLS,
    ESSENTIAL_CHECKS,
    SIMPLEST_CHECK,
    RenderedCheck,
    passes_check,
    render_checks,
)
from dyn_cli.processing.derivation.reasoning import (
    derive_content,
    derive_reasoning,
    find_reasoning_tags,
)
from dyn_cli.processing.derivation.replies import ReplyRenderer, build_tools
from dyn_cli.processing.parsers.formats import REASONING_FORMATS, TOOL_FORMATS, ToolFormat
from dyn_cli.processing.parsers.reasoning import HarmonyFormat, ThinkTagFormat
from dyn_cli.processing.parsers.writing import write_calls

_TOOLS = build_tools([*PROBE_CALLS, *CHECKED_CALLS])
_HERMES = next(named for named in TOOL_FORMATS if "hermes" in named.names)


@dataclass(frozen=True, slots=True, kw_only=True)
class DetectedFormat:
    """A model's output format, and the names of the parsers that read it."""

    markup: OutputFormat = field(default_factory=OutputFormat)
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    failed_checks: Sequence[str] = ()
    """The kinds of calls that the template writes and `tool_parser` does not read back."""


def detect_format(
    renderer: ChatRenderer,
    template: ChatTemplate,
    stop_tokens: Collection[str],
    declared: OutputFormat,
) -> DetectedFormat:
    """Return the format of the replies to prompts from `template`.

    `declared` is what the model's `response_template` says, which is nothing for most models.
    """
    replies = ReplyRenderer(renderer, template, _TOOLS, stop_tokens)
    harmony = next(named for named in REASONING_FORMATS if isinstance(named, HarmonyFormat))
    if harmony.reasoning_channel in template.source:  # Its parser needs no other markup.
        return _detect_harmony_calls(replies, harmony.names[0])
    sources = "\n".join([template.source, (renderer.default_template or template).source])
    reasoning = derive_reasoning(replies) or declared.reasoning or _find_mentioned_tags(sources)
    markup = OutputFormat(reasoning, derive_content(replies, reasoning) or declared.content)
    if not replies.writes_calls:
        if declared.calls:
            return accept_declared_format(replace(markup, calls=declared.calls))
        # Some templates ask the model for Hermes calls, but cannot render such calls themselves.
        prober = TemplateProber(template.render_messages, template.capabilities)
        prompt = prober.render([make_message("user", "Hello")], _TOOLS)
        if "<tool_call>" in prompt and '"arguments"' in prompt:
            return _name_parsers(replace(markup, calls=_HERMES.variants[0]), _HERMES.names[0])
        # The template may still write calls, in a way that makes them unfit for the history.
        writes_name = PROBE_FUNCTION in prober.render(
            make_tool_turn(), needs_tool_turns_as_text=False
        )
        return _name_parsers(markup, None, [SIMPLEST_CHECK] if writes_name else [])
    checks = list(render_checks(replies, markup))
    unnamed = [declared.calls, derive_calls(replies, reasoning, markup.content)]
    trusted = list(_list_trusted_formats(checks, markup, list(filter(None, unnamed))))
    if not trusted:
        return _name_parsers(markup, None, [check.name for check in checks[:1]])
    failed, best = min(trusted, key=lambda entry: len(entry[0]))
    calls = _choose_variant(best, checks[0])
    return _name_parsers(replace(markup, calls=calls), best.names[0], failed)


def accept_declared_format(declared: OutputFormat) -> DetectedFormat:
    """Return a declared format that no chat template can confirm."""
    return _name_parsers(declared, DERIVED_PARSER if declared.calls else None)


def _detect_harmony_calls(replies: ReplyRenderer, reasoning_parser: str) -> DetectedFormat:
    harmony = next(named for named in TOOL_FORMATS if isinstance(named, HarmonyFormat))
    check = next(render_checks(replies, OutputFormat()), None)
    if check and passes_check(check, harmony, OutputFormat()):
        return DetectedFormat(tool_parser=harmony.names[0], reasoning_parser=reasoning_parser)
    failed_checks = [check.name] if check else []
    return DetectedFormat(reasoning_parser=reasoning_parser, failed_checks=failed_checks)


def _list_trusted_formats(
    checks: Sequence[RenderedCheck], markup: OutputFormat, unnamed: Sequence[CallMarkup]
) -> Iterator[tuple[list[str], ToolFormat]]:
    """Yield each format that can be trusted, with the checks that it fails.

    Named formats come first, because they know variants that models write and templates do not.
    """
    if not checks or checks[0].name != SIMPLEST_CHECK:
        return
    named = [
        entry
        for entry in TOOL_FORMATS
        if isinstance(entry, ToolFormat) and passes_check(checks[0], entry, markup)
    ]
    # A named format may lack only the template's way of putting text before calls.
    adapted = [
        replace(entry.variants[0], start_after_text=calls.start_after_text)
        for entry in named
        for calls in unnamed
    ]
    for candidate in (*named, *(ToolFormat((DERIVED_PARSER,), (c,)) for c in (*adapted, *unnamed))):
        failed = [check.name for check in checks if not passes_check(check, candidate, markup)]
        if candidate in named or not ESSENTIAL_CHECKS.keys() & failed:
            yield failed, candidate


def _choose_variant(tool_format: ToolFormat, check: RenderedCheck) -> CallMarkup:
    """Return the version of a format that is closest to what the template writes."""

    def measure_similarity(variant: CallMarkup) -> float:
        written = write_calls(variant, check.expected.calls)
        return difflib.SequenceMatcher(None, written, check.text).ratio()

    return max(tool_format.variants, key=measure_similarity)


def _find_mentioned_tags(source: str) -> ReasoningMarkup | None:
    """Return reasoning markers that occur in a template, for one that does not write reasoning."""
    for named in REASONING_FORMATS:
        if isinstance(named, ThinkTagFormat) and named.open in source:
            return ReasoningMarkup(named.open, named.close)
    return find_reasoning_tags(source)


def _name_parsers(
    markup: OutputFormat, tool_parser: str | None, failed_checks: Sequence[str] = ()
) -> DetectedFormat:
    reasoning, reasoning_parser = markup.reasoning, None
    if reasoning:
        names = (
            named.names[0]
            for named in REASONING_FORMATS
            if (named.open, named.close) == (reasoning.open, reasoning.close)
        )
        reasoning_parser = next(names, DERIVED_PARSER)
    return DetectedFormat(
        markup=markup,
        tool_parser=tool_parser,
        reasoning_parser=reasoning_parser,
        failed_checks=failed_checks,
    )

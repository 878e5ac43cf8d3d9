"""Derives the markup around a model's reasoning and around its content."""

import re

from dyn_cli.core.output_format import ContentMarkup, ReasoningMarkup
from dyn_cli.processing.derivation.gaps import find_common_prefix, remove_leading, remove_trailing
from dyn_cli.processing.derivation.replies import (
    FIRST_NAME,
    TEXT,
    THOUGHT,
    Reply,
    ReplyRenderer,
)
from dyn_cli.processing.parsers.markup import (
    compile_markup,
    get_leading_space,
    get_trailing_space,
    is_tag,
    split_atoms,
)
from dyn_cli.processing.parsers.writing import Call

_CALLS: list[Call] = [(FIRST_NAME, {})]
_REASONING_TAG = re.compile(r"<([\w:|]*(?:think|thought|reasoning)[\w:|]*)>", re.IGNORECASE)


def derive_reasoning(replies: ReplyRenderer) -> ReasoningMarkup | None:
    """Return the markers with which the template writes a reply's reasoning, if it does."""
    opener, gaps, leads = "", [], []
    for answer, word in ((Reply(content=TEXT), TEXT), (Reply(calls=_CALLS), FIRST_NAME)):
        before, _, after = replies.render(answer._replace(reasoning=THOUGHT)).partition(THOUGHT)
        if word in after:
            opener = opener or before
            gaps.append(after.partition(word)[0])
            leads.append(replies.render(answer).partition(word)[0])
    close = _find_reasoning_close(gaps, leads) if gaps else ""
    if not close:
        return None
    has_spaces = " " in get_trailing_space(opener) + get_leading_space(gaps[0])
    open_marker = opener.strip() or _find_opener_in_prompt(replies, close, leads)
    return (
        ReasoningMarkup(open_marker, close, "\n " if has_spaces else "\n") if open_marker else None
    )


def find_reasoning_tags(source: str) -> ReasoningMarkup | None:
    """Return a pair of reasoning tags that a template mentions, for one that drops reasoning."""
    for name in _REASONING_TAG.findall(source):
        if f"</{name}>" in source:
            return ReasoningMarkup(f"<{name}>", f"</{name}>")
    return None


def derive_content(
    replies: ReplyRenderer, reasoning: ReasoningMarkup | None
) -> ContentMarkup | None:
    """Return the markup around a reply's content, or None if there is none."""
    alone = render_answer(replies, Reply(content=TEXT), reasoning)
    start, found, end = alone.partition(TEXT)
    with_calls = render_answer(replies, Reply(content=TEXT, calls=_CALLS), reasoning)
    start_before_calls, _, rest = with_calls.partition(TEXT)
    starts = [start.lstrip(), start_before_calls.lstrip() if FIRST_NAME in rest else ""]
    markup = ContentMarkup(tuple(dict.fromkeys(filter(None, starts))), end.strip())
    return markup if found and (markup.starts or markup.end) else None


def render_answer(replies: ReplyRenderer, reply: Reply, reasoning: ReasoningMarkup | None) -> str:
    """Render a reply without reasoning, and remove any empty reasoning block from it.

    Return "" if the template shows the content as reasoning, as some do before calls.
    """
    text = replies.render(reply)
    if reasoning is None:
        return text
    is_in_block = replies.header.rstrip().endswith(reasoning.open)
    after_open = remove_leading(text, reasoning.open)
    if after_open is not None:
        text, is_in_block = after_open, True
    after_close = remove_leading(text, reasoning.close)
    if after_close is None and is_in_block and reasoning.close in text:
        return ""
    return (text if after_close is None else after_close).lstrip(reasoning.padding)


def _find_reasoning_close(gaps: list[str], leads: list[str]) -> str:
    """`gaps` lead from the reasoning to an answer, and `leads` begin that answer on its own."""
    first_atom = "".join(compile_markup(gaps[0])[:1])
    if first_atom.startswith(("</", "[/")) and first_atom.endswith((">", "]")):
        return first_atom
    for gap, lead in zip(gaps, leads, strict=True):
        close = (remove_trailing(gap, lead) or "").strip()
        if close:
            return close
    # The template writes an empty block if there is no reasoning, so the leads tell nothing.
    return find_common_prefix(*gaps).strip() if len(gaps) > 1 else first_atom


def _find_opener_in_prompt(replies: ReplyRenderer, close: str, leads: list[str]) -> str:
    """Return the end of the prompt that opens the reasoning, or "" if the prompt does not."""
    only_in_prompt = replies.prompt.removeprefix(replies.header).strip()
    if only_in_prompt and remove_leading(only_in_prompt, close) is None:
        return only_in_prompt
    if not any(close in lead for lead in leads):  # Then a reply may as well begin with its answer.
        return ""
    atoms, other_prompt = split_atoms(replies.header.rstrip()), replies.prompt_without_thinking
    endings = ["".join(atoms[n:]) for n in reversed(range(len(atoms))) if is_tag(atoms[n])]
    # The ending must tell this prompt from one that turns thinking off.
    distinct = [ending for ending in endings if not other_prompt.rstrip().endswith(ending)]
    return next(iter(distinct or endings), "")

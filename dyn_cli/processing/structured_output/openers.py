"""Finds the text at which a grammar switches from free content to tool calls."""

import re
from typing import NamedTuple

from dyn_cli.core.output_format import CallMarkup
from dyn_cli.processing.parsers.markup import compile_markup, find_marker, has_tag

_UNTAGGED_MARKER = re.compile(r"[^\[{$]{3,}\[?")


class GrammarOpener(NamedTuple):
    """The markup from the end of the content to the first function's name."""

    text: str
    marker: str
    """The beginning of `text` that commits the model to a call, or "" if it is too common."""

    @property
    def rest(self) -> str:
        return self.text.removeprefix(self.marker)


def list_grammar_openers(markup: CallMarkup) -> list[GrammarOpener]:
    """Return the opener for the start of the answer, and then any other for after content."""
    before_name = markup.before_arguments.partition("$name")[0]
    first = (markup.start + before_name).lstrip()
    markers = {first: _find_tag_marker(first)}
    if markup.start_after_text is not None:
        text = (markup.start_after_text + before_name).lstrip()
        untagged = _UNTAGGED_MARKER.match(text)
        markers[text] = _find_tag_marker(text) or (untagged[0].rstrip() if untagged else "")
    return [GrammarOpener(*entry) for entry in markers.items()]


def _find_tag_marker(text: str) -> str:
    marker = find_marker(text)
    return marker if has_tag(compile_markup(marker)) else ""

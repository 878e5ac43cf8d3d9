"""Splits the answer, which is all that follows the reasoning, into content and tool calls.

Whatever is neither a valid call nor the markup around the content remains content.
"""

from collections.abc import Sequence

from dyn_cli.core.output_format import CallMarkup, ContentMarkup
from dyn_cli.processing.parsers.call_writer import Schemas
from dyn_cli.processing.parsers.deltas import DeltaBuilder
from dyn_cli.processing.parsers.markup import (
    accept_markup,
    compile_markup,
    find_marker,
    get_trailing_space,
    skip_markup,
)
from dyn_cli.processing.parsers.openers import CallOpener, list_openers
from dyn_cli.processing.parsers.reader import Scan, TextReader, TextSink, TrimmingSink
from dyn_cli.processing.parsers.tool_calls import CallListParser


def scan_answer(
    reader: TextReader,
    output: DeltaBuilder,
    content: TextSink,
    *,
    variants: tuple[CallMarkup, ...],
    content_markup: ContentMarkup,
    tools: Schemas,
) -> Scan[None]:
    """Write the calls to `output`, and pass the content to `content`."""
    calls = CallListParser(reader, list_openers(variants), tools)
    return _AnswerScanner(calls, content_markup, output, content).scan()


def skip_content_start(reader: TextReader, markup: ContentMarkup) -> Scan[None]:
    for start in markup.starts:
        if (yield from accept_markup(reader, compile_markup(start))):
            yield from reader.accept_exact(get_trailing_space(start))
            return


def accept_content_end(reader: TextReader, markup: ContentMarkup) -> Scan[bool]:
    """Consume the markup that closes the content, or part of it, if nothing else follows."""
    start = reader.mark()
    found = yield from skip_markup(reader, compile_markup(markup.end))
    if found and (yield from reader.is_at_end()):
        yield from reader.read_whitespace()
        return True
    reader.rewind(start)
    return False


class _AnswerScanner:
    """The state of `scan_answer` for one sequence."""

    def __init__(
        self, calls: CallListParser, markup: ContentMarkup, output: DeltaBuilder, content: TextSink
    ) -> None:
        self._reader = calls.reader
        self._calls = calls
        self._markup = markup
        self._output = output
        # Whitespace next to a call is markup, so it is held until it is known to be content.
        self._content = TrimmingSink(content, trim_start=False)
        self._ends_with_markup = False

    def scan(self) -> Scan[None]:
        reader, openers = self._reader, self._calls.openers
        if not (yield from self._scan_calls(openers.at_start)):
            yield from skip_content_start(reader, self._markup)
        markers = tuple(openers.by_marker)
        if self._markup.end:
            markers += (find_marker(self._markup.end),)
        while marker := (yield from reader.stream_up_to(markers, self._add_content)):
            if (yield from self._scan_calls(openers.by_marker.get(marker, ()))):
                continue
            if (yield from accept_content_end(reader, self._markup)):
                return
            start = reader.mark()
            yield from reader.accept_exact(marker)
            if marker.isspace():  # The rest of this whitespace would only fail in the same way.
                yield from reader.read_whitespace()
            self._add_content(reader.get_text_since(start))
        if not self._ends_with_markup:
            self._content.flush()

    def _add_content(self, text: str) -> None:
        if self._ends_with_markup and text.strip():
            self._ends_with_markup = False
        self._content(text)

    def _scan_calls(self, openers: Sequence[CallOpener]) -> Scan[bool]:
        """Read calls if one of `openers` comes next, and return whether any text was consumed."""
        reader = self._reader
        start = yield from self._calls.match_opener(openers)
        if start is None:
            return False
        if not start.opener.is_complete:
            # Without its opening tag, a call looks like one that the model only talks about. So it
            # is read once without any output, to see whether the closing tag is there.
            after_opener = reader.mark()
            trial = yield from self._calls.scan(start, DeltaBuilder())
            is_cut_off = trial.has_calls and reader.cut_off
            is_call = (
                trial.is_closed or is_cut_off if start.opener.is_marked else trial.has_closing_tag
            )
            if not is_call:
                self._add_content(reader.get_text_since(start.mark))
                return True
            reader.rewind(after_opener)
        found = yield from self._calls.scan(start, self._output)
        if found.has_calls:
            self._content.drop_held()
            self._ends_with_markup = True
        self._add_content(found.malformed_text)
        return True

"""Reads a constrained answer back by its plan.

A format's ordinary parser guesses, and can take a marker inside a JSON string for markup. Here the
grammar has left nothing to guess.
"""

import json
import re
from collections.abc import Mapping

from dyn_cli.core.errors import EngineError
from dyn_cli.core.grammar import ChoiceConstraint, JsonConstraint
from dyn_cli.core.processing import Answer
from dyn_cli.core.request import Delta, FinishReason
from dyn_cli.processing.parsers.json_calls import stream_value
from dyn_cli.processing.parsers.parts import Call, DeltaBuilder, Trimmed
from dyn_cli.processing.parsers.reader import MalformedOutput, Reader, Scan
from dyn_cli.processing.parsers.values import quote
from dyn_cli.processing.structured_output.layout import CallPlan, OutputLayout
from dyn_cli.processing.structured_output.markup import Tags
from dyn_cli.processing.structured_output.parameters import Parameter

_KEY = re.compile(r"[^<>]*")
_STRING = re.compile(r'("(?:[^"\\]|\\.)*")(\s*:)?')


class ConstrainedOutputStream:
    """`text` must give every token's text as content, special tokens included."""

    def __init__(self, plan: OutputLayout, text: Answer) -> None:
        self._plan = plan
        self._text = text
        self._parts = DeltaBuilder()
        self._reader = Reader(self._scan)

    def push(self, token_ids: list[int], finish: FinishReason | None) -> Delta:
        delta = self._text.push(token_ids, finish)
        try:
            self._reader.feed(delta.content)
            if delta.finish:
                self._reader.end(cut_off=delta.finish == "length")
        except MalformedOutput:
            if not self._reader.cut_off:
                raise EngineError("The engine's answer does not have the required shape.") from None
        return self._parts.take(delta.token_ids, delta.finish)

    def _scan(self, reader: Reader) -> Scan[None]:
        plan, parts = self._plan, self._parts
        thinking = plan.thinking
        if thinking and ((yield from reader.take(thinking.open)) or thinking.is_open):
            yield from reader.until((thinking.close,), Trimmed(parts.reasoning.append, "\n"))
            yield from (reader.take(thinking.resume) if thinking.resume else reader.space())
        if plan.calls and (yield from self._finds_calls(reader, plan.calls)):
            yield from self._calls(reader, plan.calls)
        else:
            yield from self._content(reader)

    def _finds_calls(self, reader: Reader, calls: CallPlan) -> Scan[bool]:
        """Reads past their opening, and past any prose before it."""
        markup = calls.markup
        if (yield from reader.take(markup.opening)) or calls.asked.required:
            return True
        if markup.bare:
            return (yield from reader.sees((markup.lead or markup.head)[0]))
        if self._plan.content or not markup.follows_prose:
            return False
        prose = Trimmed(self._parts.content.append, left=False)
        if not (found := (yield from reader.until((markup.opening,), prose))):
            prose.flush()
        return bool(found)

    def _content(self, reader: Reader) -> Scan[None]:
        yield from reader.take(self._plan.lead)
        reader.start_recording()
        yield from reader.until((), self._parts.content.append)
        # An engine may end at a stop token of which its grammar knew nothing.
        match self._plan.content, reader.stop_recording():
            case JsonConstraint(schema), text:
                _check_json(text, schema)
            case ChoiceConstraint(options), text if text not in options:
                raise MalformedOutput

    def _calls(self, reader: Reader, calls: CallPlan) -> Scan[None]:
        markup, tools = calls.markup, [{"function": {"name": n}} for n in calls.asked.schemas]
        yield from reader.expect(*markup.lead.split())
        while True:
            call = Call(self._parts, tools, marked=False)
            yield from reader.expect(*markup.head.split())
            yield from call.read_name(reader)
            yield from reader.expect(*markup.neck.split())
            schema = calls.asked.schemas[call.name]
            if markup.tags:
                yield from _tagged(reader, call, markup.tags, calls.parameters[call.name], schema)
            else:
                yield from _json(reader, call, "" if call.name in calls.asked.lax else schema)
            yield from reader.expect(*markup.tail.split())
            yield from reader.space()
            if not (yield from reader.peek()):
                return
            if markup.closing and (yield from reader.take(markup.closing)):
                return
            yield from reader.expect(*(markup.separator or "").split())


def _tagged(
    reader: Reader, call: Call, tags: Tags, parameters: Mapping[str, Parameter], schema: str
) -> Scan[None]:
    while (yield from reader.accept(tags.before_key.strip())):
        key = yield from reader.word(_KEY)
        yield from reader.expect(*tags.after_key.split())
        if key not in parameters:
            raise MalformedOutput
        call.write_key(quote(key))
        if (form := parameters[key].form) == "json":
            yield from _json(reader, call, schema)
            yield from reader.expect(tags.after_value)
        else:
            yield from _text(reader, call, tags, nullable=form == "text or null")
    if reader.cut_off:
        raise MalformedOutput
    call.close_keys()


def _text(reader: Reader, call: Call, tags: Tags, *, nullable: bool) -> Scan[None]:
    yield from reader.take(tags.frame)
    ends = (tags.frame + tags.after_value, tags.after_value)
    # Jinja prints None, and models learn that.
    for null in (word + end for word in ("null", "None") for end in ends if nullable):
        if (yield from reader.take(null)):
            call.write("null")
            return
    call.write('"')
    if not (yield from reader.until(ends, lambda text: call.write(quote(text)[1:-1]))):
        raise MalformedOutput
    call.write('"')


def _json(reader: Reader, call: Call, schema: str) -> Scan[None]:
    reader.start_recording()
    yield from stream_value(reader, call.write)
    _check_json(reader.stop_recording(), schema)


def _check_json(text: str, schema: str) -> None:
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError) as error:
        raise MalformedOutput from error
    # llguidance takes a named key for an extra one, with any value, if it is spelled with \u.
    for string, is_key in _STRING.findall(text) if "\\u" in text else ():
        if is_key and (key := quote(json.loads(string))) != string and f"{key}:" in schema:
            raise MalformedOutput

"""From deltas to a Response and its typed events."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, count, pairwise

from dyn_cli.core.errors import DynError
from dyn_cli.core.request import Delta
from dyn_cli.frontend.http.sse import EVENTS, typed_event
from dyn_cli.frontend.protocols.common.content_blocks import ContentBlock, ContentBlocks, Step
from dyn_cli.frontend.protocols.common.fields import Json
from dyn_cli.frontend.protocols.openai import logprobs
from dyn_cli.frontend.protocols.responses.request import ResponsesBody
from dyn_cli.frontend.serving.generation import ChoiceDelta, Generation

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponsesWriter:
    def __init__(
        self, body: ResponsesBody, fields: Json, request_id: str, generation: Generation
    ) -> None:
        self.stream_type = EVENTS.content_type if fields.get("stream") else None
        self._generation = generation
        self._request_id = request_id
        self._namespaces = body.namespaces()
        self._blocks = ContentBlocks(partial(generation.call_id, 0))
        self._numbers = count()
        self._unplaced: list[Json] = []
        self._logprobs: defaultdict[int, list[Json]] = defaultdict(list)
        sampling = generation.request(0).sampling
        self._envelope = {
            "id": f"resp_{request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": generation.model_name,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": fields.get("parallel_tool_calls", True),
            "previous_response_id": None,
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "store": False,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "text": {"format": _echoed_format(body.text.format)},
            "tool_choice": body.tool_choice,
            "tools": [_echoed(tool) for tool in body.tools],
            "truncation": "disabled",
            "error": None,
            "incomplete_details": None,
        }

    def whole(self, deltas: Sequence[ChoiceDelta]) -> Json:
        for _ in self._steps(deltas):
            pass
        return self._final()

    def opening(self) -> bytes:
        response = self._envelope | {"status": "in_progress", "output": []}
        return b"".join(self._event(kind, response=response) for kind in ("created", "in_progress"))

    def events(self, deltas: Sequence[ChoiceDelta]) -> bytes:
        return b"".join([self._events_of(*step) for step in self._steps(deltas)])

    def closing(self) -> bytes:
        response = self._final()
        return self._event(response["status"], response=response)

    def failure(self, error: DynError) -> bytes:
        cause = {"code": "server_error", "message": str(error)}
        for block in self._blocks.all[-1:]:
            block.cut_off = True
        return self._event("failed", response=self._final() | {"status": "failed", "error": cause})

    def _steps(self, deltas: Sequence[ChoiceDelta]) -> Iterator[tuple[Step, list[Json]]]:
        """Each with the logprobs of its text. A token's text may come after the token."""
        for part in deltas:
            delta, scores = part.delta, part.scores
            if scores:
                self._unplaced += logprobs.for_chat(scores)["content"]
            for step in self._blocks.take(delta):
                placed: list[Json] = []
                if step.action == "close":
                    step.block.cut_off |= step.block.is_broken_call
                elif step.action == "grow" and step.block.kind == "text":
                    placed, self._unplaced = _without_markup(self._unplaced, step.block, delta), []
                    self._logprobs[step.block.index] += placed
                elif step.action == "grow" and not delta.content:
                    self._unplaced = []
                yield step, placed

    def _events_of(self, step: Step, scored: list[Json]) -> bytes:
        action, block = step
        name, is_call = _EVENTS[block.kind], block.kind == "call"
        place: Json = {"item_id": self._id(block), "output_index": block.index}
        place |= {} if is_call else {"content_index": 0}
        if action == "grow":
            place |= {"logprobs": scored} if block.kind == "text" else {}
            return self._event(f"{name}.delta", delta=block.pieces[-1], **place)
        if action == "open":
            item = self._item(block) | {"status": "in_progress"}
            if not is_call:
                item["content"] = []
            events = self._event("output_item.added", output_index=block.index, item=item)
            if not is_call:
                events += self._event("content_part.added", part=self._part(block), **place)
            return events
        if is_call:
            function = self._item(block)["name"]
            events = self._event(f"{name}.done", name=function, arguments=block.text, **place)
        else:
            part = self._part(block)
            whole = {key: part[key] for key in part.keys() & {"text", "logprobs"}}
            events = self._event(f"{name}.done", **whole, **place)
            events += self._event("content_part.done", part=part, **place)
        item = self._item(block)
        return events + self._event("output_item.done", output_index=block.index, item=item)

    def _event(self, kind: str, /, **fields: object) -> bytes:
        return typed_event(f"response.{kind}", {"sequence_number": next(self._numbers), **fields})

    def _id(self, block: ContentBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._request_id}_{block.index}"

    def _item(self, block: ContentBlock) -> Json:
        item: Json = {
            "id": self._id(block),
            "status": "incomplete" if block.cut_off else "completed",
        }
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [self._part(block)]}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [self._part(block)]}
        item |= {"type": "function_call", "call_id": block.call_id, "name": block.name}
        if block.name in self._namespaces:
            item["namespace"], item["name"] = self._namespaces[block.name]
        return item | {"arguments": block.text}

    def _part(self, block: ContentBlock) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        scored = self._logprobs[block.index]
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": scored}

    def _final(self) -> Json:
        usage, is_cut = self._generation.usage, self._blocks.last.finish == "length"
        return self._envelope | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block) for block in self._blocks.all],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._blocks.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }


def _without_markup(entries: list[Json], block: ContentBlock, delta: Delta) -> list[Json]:
    """Of the tokens behind a piece of text, those that are not the reasoning or calls around it."""
    spellings = [bytes(entry["bytes"]) for entry in entries]
    whole, text = b"".join(spellings), delta.content.encode()
    if (found := whole.find(text) if delta.tool_calls else whole.rfind(text)) < 0:
        return entries
    start = found if len(block.pieces) == 1 else 0
    end = found + len(text) if delta.tool_calls else len(whole)
    spans = pairwise(accumulate(map(len, spellings), initial=0))
    return [e for e, (a, b) in zip(entries, spans, strict=True) if b > start and a < end]


def _echoed(tool: Json) -> Json:
    """A response must have the keys that a request may leave out."""
    missing = (
        {"description": ""}
        if tool["type"] == "namespace"
        else {"parameters": None, "strict": False}
    )
    return missing | tool


def _echoed_format(given: Json | None) -> Json:
    if given and given.get("type") == "json_schema":
        return {"name": "response"} | given
    return given or {"type": "text"}

"""Renders deltas as a Response object or as its stream of events."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, count, pairwise

from dyn_cli.core.errors import DynError
from dyn_cli.core.request import Delta
from dyn_cli.frontend.http.sse import SSE, encode_typed_event
from dyn_cli.frontend.protocols.common.content_blocks import BlockEvent, ContentBlock, ContentBlocks
from dyn_cli.frontend.protocols.common.logprobs import render_chat_logprobs
from dyn_cli.frontend.protocols.responses.request import ResponsesBody, read_functions
from dyn_cli.frontend.serving.generation import ChoiceDelta, Generation
from dyn_cli.frontend.validation import Json

_ITEM_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}


class ResponsesWriter:
    """The `ResponseWriter` for the Responses API.

    The body and the stream's last event are both rendered from one `ContentBlocks` record.
    """

    def __init__(self, body: ResponsesBody, generation: Generation) -> None:
        self.stream_content_type = SSE.content_type if body.stream else None
        self._generation = generation
        self._request_id = generation.context.id
        self._namespaced = {f.tool.name: f for f in read_functions(body.tools) if f.namespace}
        self._content = ContentBlocks(partial(generation.get_call_id, 0))
        self._logprobs = _TextLogprobs(self._content) if body.has_logprobs else None
        self._sequence_numbers = count()
        sampling = generation.get_request(0).sampling
        self._envelope = {
            "id": f"resp_{self._request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": generation.model_name,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls,
            "previous_response_id": None,
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "store": False,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "text": {"format": _complete_format(body.text.format)},
            "tool_choice": body.tool_choice,
            "tools": [_complete_tool(tool) for tool in body.tools],
            "truncation": "disabled",
            "error": None,
            "incomplete_details": None,
        }

    def body(self, deltas: Sequence[ChoiceDelta]) -> Json:
        for part in deltas:
            list(self._add(part))
        return self._render_response()

    def stream_start(self) -> bytes:
        response = self._envelope | {"status": "in_progress", "output": []}
        return b"".join(
            self._encode(kind, response=response) for kind in ("created", "in_progress")
        )

    def stream_deltas(self, deltas: Sequence[ChoiceDelta]) -> bytes:
        return b"".join([self._encode_event(event) for part in deltas for event in self._add(part)])

    def stream_end(self) -> bytes:
        response = self._render_response()
        return self._encode(response["status"], response=response)

    def stream_error(self, error: DynError) -> bytes:
        self._content.mark_interrupted()
        failure = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self._encode("failed", response=self._render_response() | failure)

    def _add(self, part: ChoiceDelta) -> Iterator[BlockEvent]:
        return self._logprobs.add(part) if self._logprobs else self._content.add(part.delta)

    def _encode_event(self, event: BlockEvent) -> bytes:
        action, block = event
        location: Json = {"item_id": self._build_item_id(block), "output_index": block.index}
        if block.kind != "call":
            location["content_index"] = 0
        if action == "open":
            return self._encode_open(block, location)
        if action == "close":
            return self._encode_close(block, location)
        if block.kind == "text":
            location["logprobs"] = self._logprobs.latest if self._logprobs else []
        return self._encode(f"{_EVENT_NAMES[block.kind]}.delta", delta=block.pieces[-1], **location)

    def _encode_open(self, block: ContentBlock, location: Json) -> bytes:
        item = self._render_item(block) | {"status": "in_progress"}
        if block.kind == "call":
            return self._encode("output_item.added", output_index=block.index, item=item)
        item["content"] = []
        added = self._encode("output_item.added", output_index=block.index, item=item)
        return added + self._encode("content_part.added", part=self._render_part(block), **location)

    def _encode_close(self, block: ContentBlock, location: Json) -> bytes:
        done, item = f"{_EVENT_NAMES[block.kind]}.done", self._render_item(block)
        if block.kind == "call":
            events = self._encode(done, name=item["name"], arguments=block.text, **location)
        else:
            part = self._render_part(block)
            whole = {key: part[key] for key in ("text", "logprobs") if key in part}
            events = self._encode(done, **whole, **location)
            events += self._encode("content_part.done", part=part, **location)
        return events + self._encode("output_item.done", output_index=block.index, item=item)

    def _encode(self, kind: str, /, **fields: object) -> bytes:
        number = next(self._sequence_numbers)
        return encode_typed_event(f"response.{kind}", {"sequence_number": number, **fields})

    def _build_item_id(self, block: ContentBlock) -> str:
        return f"{_ITEM_ID_PREFIXES[block.kind]}_{self._request_id}_{block.index}"

    def _render_item(self, block: ContentBlock) -> Json:
        status = "incomplete" if block.is_incomplete else "completed"
        item: Json = {"id": self._build_item_id(block), "status": status}
        if block.kind == "text":
            content = [self._render_part(block)]
            return item | {"type": "message", "role": "assistant", "content": content}
        if block.kind == "reasoning":
            content = [self._render_part(block)]
            return item | {"type": "reasoning", "summary": [], "content": content}
        item |= {"type": "function_call", "call_id": block.call_id, "name": block.name}
        function = self._namespaced.get(block.name)
        if function:
            item |= {"namespace": function.namespace, "name": function.name}
        return item | {"arguments": block.text}

    def _render_part(self, block: ContentBlock) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = self._logprobs.by_block[block.index] if self._logprobs else []
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _render_response(self) -> Json:
        usage, is_cut_off = self._generation.usage, self._content.last_delta.finish == "length"
        return self._envelope | {
            "status": "incomplete" if is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": [self._render_item(block) for block in self._content.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }


class _TextLogprobs:
    """Assigns logprobs to text blocks, leaving out the tokens of reasoning and of tool calls.

    A delta does not say which of its tokens made its text, and a token's text may come in a later
    delta. So the text is searched for in the bytes of the tokens that are not assigned yet.
    """

    def __init__(self, content: ContentBlocks) -> None:
        self.by_block: defaultdict[int, list[Json]] = defaultdict(list)
        self.latest: list[Json] = []
        """The logprobs of the piece of text that was appended last."""
        self._content = content
        self._unassigned: list[Json] = []
        self._step: list[Delta] = []

    def add(self, part: ChoiceDelta) -> Iterator[BlockEvent]:
        """Pass a step's deltas to `ContentBlocks.add`, once the last has brought the tokens."""
        self._step.append(part.delta)
        if not (part.delta.token_ids or part.delta.finish):
            return
        if part.logprobs:
            self._unassigned += render_chat_logprobs(part.logprobs)["content"]
        step, self._step = self._step, []
        last_kind = "text"
        for n, delta in enumerate(step):
            for event in self._content.add(delta):
                if event.action == "append":
                    last_kind = event.block.kind
                    if last_kind == "text":
                        self._assign(event.block, later_deltas=step[n:])
                yield event
        if last_kind != "text":
            self._unassigned = []

    def _assign(self, block: ContentBlock, later_deltas: list[Delta]) -> None:
        """Give the block the tokens of its newest piece, without the markup around that piece."""
        entries = self._unassigned
        token_bytes = [bytes(entry["bytes"]) for entry in entries]
        data, text = b"".join(token_bytes), block.pieces[-1].encode()
        is_before_call = any(call.name for delta in later_deltas for call in delta.tool_calls)
        found = data.find(text) if is_before_call else data.rfind(text)
        if found < 0:
            self.latest, self._unassigned = entries, []
        else:
            start = found if len(block.pieces) == 1 else 0
            end = found + len(text)  # later tokens are markup, or their text is held back
            spans = list(pairwise(accumulate(map(len, token_bytes), initial=0)))
            located = list(zip(entries, spans, strict=True))
            self.latest = [
                entry for entry, (first, last) in located if last > start and first < end
            ]
            self._unassigned = [entry for entry, (first, _) in located if first >= end]
        self.by_block[block.index] += self.latest


def _complete_tool(tool: Json) -> Json:
    """Add the keys that a request's tool may leave out, and a response's tool must have."""
    if tool["type"] == "namespace":
        return {"description": ""} | tool
    return {"parameters": None, "strict": False} | tool


def _complete_format(given: Json | None) -> Json:
    """Add the keys that a request's `text.format` may leave out, and a response's must have."""
    if given and given.get("type") == "json_schema":
        return {"name": "response"} | given
    return given or {"type": "text"}

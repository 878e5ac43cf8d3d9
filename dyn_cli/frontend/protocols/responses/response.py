"""Renders deltas as a Response object or as its stream of events."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate, count, pairwise

from msgspec import Raw
from msgspec.json import encode

from dyn_cli.core.errors import DynError
from dyn_cli.core.request import Delta
from dyn_cli.frontend.http.sse import SSE, encode_typed_event
from dyn_cli.frontend.protocols.common.content_blocks import BlockEvent, ContentBlock, ContentBlocks
from dyn_cli.frontend.protocols.common.custom_tools import CustomInputDecoder, read_custom_input
from dyn_cli.frontend.protocols.common.logprobs import render_chat_logprobs
from dyn_cli.frontend.protocols.responses.conversation import encode_reasoning
from dyn_cli.frontend.protocols.responses.ids import build_item_id, generate_response_id
from dyn_cli.frontend.protocols.responses.request import ParsedRequest
from dyn_cli.frontend.protocols.responses.tools import find_built_in_tool
from dyn_cli.frontend.serving.generation import Generation
from dyn_cli.frontend.serving.held_output import ChoiceDelta
from dyn_cli.frontend.validation import Json

_ITEM_TYPES = {"reasoning": "reasoning", "text": "message", "call": "function_call"}
_EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}


class ResponsesWriter:
    """The `ResponseWriter` for the Responses API.

    The body and the stream's last event are both rendered from one `ContentBlocks` record.
    """

    def __init__(self, request: ParsedRequest, generation: Generation) -> None:
        body = request.body
        self.stream_content_type = SSE.content_type if body.stream else None
        self._generation = generation
        self._id = generate_response_id()
        self._tools = {tool.function.name: tool for tool in request.tools}
        self._has_encrypted_reasoning = body.has_encrypted_reasoning
        self._item_ids: list[str] = []
        self._custom_inputs: dict[int, CustomInputDecoder] = {}
        """The decoder of each streamed call of a custom tool, by the index of its block."""
        self._delta_formats: dict[int, bytes] = {}
        self._content = ContentBlocks(partial(generation.get_call_id, 0))
        self._logprobs = _TextLogprobs(self._content) if body.has_logprobs else None
        self._sequence_numbers = count()
        sampling = generation.get_sampling(0)
        self._envelope = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": generation.model_name,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls,
            "previous_response_id": body.previous_response_id,
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "store": request.is_stored,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "text": {"format": _complete_format(body.text.format)},
            "tool_choice": body.tool_choice,
            "tools": [
                _complete_tool(tool) for tool in body.tools if not find_built_in_tool(tool["type"])
            ],
            "truncation": body.truncation,
            "error": None,
            "incomplete_details": None,
        }

    @cached_property
    def response(self) -> Json:
        """The final Response object. It must not be read before the last delta has been added."""
        return self._render_response()

    def body(self, deltas: Sequence[ChoiceDelta]) -> Json:
        for part in deltas:
            list(self._add(part))
        return self.response

    def stream_start(self) -> bytes:
        response = self._envelope | {"status": "in_progress", "output": []}
        return b"".join(
            self._encode(kind, response=response) for kind in ("created", "in_progress")
        )

    def stream_delta(self, part: ChoiceDelta) -> bytes:
        block = None if self._logprobs else self._content.try_append(part.delta)
        if block:
            return self._encode_append(block)
        return b"".join(map(self._encode_event, self._add(part)))

    def stream_end(self) -> bytes:
        return self._encode(self.response["status"], response=self.response)

    def stream_error(self, error: DynError) -> bytes:
        self._content.mark_interrupted()
        reason = {"code": "server_error", "message": str(error)}
        failure = {"status": "failed", "error": reason, "store": False}
        return self._encode("failed", response=self._render_response() | failure)

    def _add(self, part: ChoiceDelta) -> Iterator[BlockEvent]:
        return self._logprobs.add(part) if self._logprobs else self._content.add(part.delta)

    def _encode_event(self, event: BlockEvent) -> bytes:
        action, block = event
        if action == "append":
            return self._encode_append(block)
        encode_change = self._encode_open if action == "open" else self._encode_close
        return encode_change(block, self._locate(block))

    def _encode_append(self, block: ContentBlock) -> bytes:
        piece = block.pieces[-1]
        if block.index in self._delta_formats:
            return self._delta_formats[block.index] % (next(self._sequence_numbers), encode(piece))
        location = self._locate(block)
        if block.index in self._custom_inputs:
            return self._encode_custom_input(self._custom_inputs[block.index].push(piece), location)
        kind = f"{_EVENT_NAMES[block.kind]}.delta"
        if block.kind == "text":
            location["logprobs"] = self._logprobs.latest if self._logprobs else []
        if not self._logprobs:
            # Each token is such an event, so the next ones are formatted without building a dict.
            fields = {"sequence_number": Raw(b"%d"), "delta": Raw(b"%b"), **location}
            self._delta_formats[block.index] = encode_typed_event(f"response.{kind}", fields)
        return self._encode(kind, delta=piece, **location)

    def _locate(self, block: ContentBlock) -> Json:
        location: Json = {"item_id": self._get_item_id(block), "output_index": block.index}
        return location if block.kind == "call" else location | {"content_index": 0}

    def _encode_open(self, block: ContentBlock, location: Json) -> bytes:
        item = self._render_item(block) | {"status": "in_progress"}
        if self._is_custom_call(block):
            self._custom_inputs[block.index] = CustomInputDecoder()
        if block.kind == "call":
            return self._encode("output_item.added", output_index=block.index, item=item)
        item["content"] = []
        added = self._encode("output_item.added", output_index=block.index, item=item)
        return added + self._encode("content_part.added", part=self._render_part(block), **location)

    def _encode_close(self, block: ContentBlock, location: Json) -> bytes:
        done, item = f"{_EVENT_NAMES[block.kind]}.done", self._render_item(block)
        if block.index in self._custom_inputs:
            events = self._encode_custom_input(self._custom_inputs[block.index].finish(), location)
            events += self._encode("custom_tool_call_input.done", input=item["input"], **location)
        elif block.kind == "call":
            events = self._encode(done, name=item["name"], arguments=block.text, **location)
        else:
            part = self._render_part(block)
            whole = {key: part[key] for key in ("text", "logprobs") if key in part}
            events = self._encode(done, **whole, **location)
            events += self._encode("content_part.done", part=part, **location)
        return events + self._encode("output_item.done", output_index=block.index, item=item)

    def _encode_custom_input(self, text: str, location: Json) -> bytes:
        return self._encode("custom_tool_call_input.delta", delta=text, **location) if text else b""

    def _encode(self, kind: str, /, **fields: object) -> bytes:
        number = next(self._sequence_numbers)
        return encode_typed_event(f"response.{kind}", {"sequence_number": number, **fields})

    def _is_custom_call(self, block: ContentBlock) -> bool:
        return block.name in self._tools and self._tools[block.name].is_custom

    def _get_item_type(self, block: ContentBlock) -> str:
        return "custom_tool_call" if self._is_custom_call(block) else _ITEM_TYPES[block.kind]

    def _get_item_id(self, block: ContentBlock) -> str:
        if block.index == len(self._item_ids):  # blocks are first rendered in order
            self._item_ids.append(build_item_id(self._id, self._get_item_type(block), block.index))
        return self._item_ids[block.index]

    def _render_item(self, block: ContentBlock) -> Json:
        item: Json = {
            "id": self._get_item_id(block),
            "type": self._get_item_type(block),
            "status": "incomplete" if block.is_incomplete else "completed",
        }
        if block.kind == "text":
            return item | {"role": "assistant", "content": [self._render_part(block)]}
        if block.kind == "reasoning":
            if self._has_encrypted_reasoning and block.pieces:
                item["encrypted_content"] = encode_reasoning(block.text)
            return item | {"summary": [], "content": [self._render_part(block)]}
        item |= {"call_id": block.call_id, "name": block.name}
        tool = self._tools.get(block.name)
        if tool and tool.namespace:
            item |= {"namespace": tool.namespace, "name": tool.name}
        if self._is_custom_call(block):
            return item | {"input": read_custom_input(block.text)}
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
        self.by_block: defaultdict[int, list[Raw]] = defaultdict(list)
        self.latest: list[Raw] = []
        """The logprobs of the piece of text that was appended last."""
        self._content = content
        self._unassigned: list[tuple[Raw, bytes]] = []
        """Each token's rendered logprobs, and its bytes."""
        self._step: list[Delta] = []

    def add(self, part: ChoiceDelta) -> Iterator[BlockEvent]:
        """Pass a step's deltas to `ContentBlocks.add`, once the last has brought the tokens."""
        self._step.append(part.delta)
        if not (part.delta.token_ids or part.delta.finish):
            return
        if part.logprobs:
            token_bytes = (part.logprobs.token_bytes[t.token_id] for t in part.logprobs.tokens)
            rendered = render_chat_logprobs(part.logprobs)["content"]
            self._unassigned += zip(rendered, token_bytes, strict=True)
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
        token_bytes = [data for _, data in entries]
        data, text = b"".join(token_bytes), block.pieces[-1].encode()
        is_before_call = any(call.name for delta in later_deltas for call in delta.tool_calls)
        found = data.find(text) if is_before_call else data.rfind(text)
        if found < 0:
            self.latest, self._unassigned = [rendered for rendered, _ in entries], []
        else:
            start = found if len(block.pieces) == 1 else 0
            end = found + len(text)  # later tokens are markup, or their text is held back
            spans = list(pairwise(accumulate(map(len, token_bytes), initial=0)))
            located = list(zip(entries, spans, strict=True))
            self.latest = [
                entry[0] for entry, (first, last) in located if last > start and first < end
            ]
            self._unassigned = [entry for entry, (first, _) in located if first >= end]
        self.by_block[block.index] += self.latest


def _complete_tool(tool: Json) -> Json:
    """Add the keys that a request's tool may leave out, and a response's tool must have."""
    if tool["type"] == "namespace":
        return {"description": ""} | tool
    return tool if tool["type"] == "custom" else {"parameters": None, "strict": False} | tool


def _complete_format(given: Json | None) -> Json:
    """Add the keys that a request's `text.format` may leave out, and a response's must have."""
    if given and given.get("type") == "json_schema":
        return {"name": "response"} | given
    return given or {"type": "text"}

"""From deltas to the bodies and events of OpenAI's chat and completions."""

import hashlib
import time
from collections.abc import Iterable, Sequence

from msgspec.json import encode
from msgspec.structs import replace

from dyn_cli import __version__
from dyn_cli.config.http import ApiSettings
from dyn_cli.core.errors import DynError
from dyn_cli.core.request import Delta, ToolCallDelta, join_calls, join_deltas
from dyn_cli.frontend.http.errors import openai_error
from dyn_cli.frontend.http.sse import Framing
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.protocols.common.fields import Json
from dyn_cli.frontend.protocols.openai import logprobs
from dyn_cli.frontend.protocols.openai.request import ChatBody, TextBody
from dyn_cli.frontend.serving.generation import ChoiceDelta, Generation, by_choice
from dyn_cli.ipc.link import OutputLogprobs

# Nearly every event of a stream is one of these.
_CHAT_TEXT = b'{"index":%d,"logprobs":null,"finish_reason":null,"delta":{"content":%b}}'
_COMPLETION_TEXT = b'{"index":%d,"logprobs":null,"finish_reason":null,"text":%b}'


class CompletionWriter:
    def __init__(
        self,
        settings: ApiSettings,
        body: ChatBody | TextBody,
        request_id: str,
        framing: Framing,
        echoes: Sequence[str],
        generation: Generation,
    ) -> None:
        """`echoes` has the text of each prompt, if the answers are to begin with it."""
        self.stream_type = framing.content_type if body.stream else None
        self._framing = framing
        self._echoes = dict(enumerate(text for text in echoes for _ in range(body.n)))
        self._only_scores = isinstance(body, TextBody) and body.only_scores
        self._body = body
        self._generation = generation
        self._chat = isinstance(body, ChatBody)
        choice = body.tool_choice if isinstance(body, ChatBody) else None
        is_named = isinstance(choice, dict) and "function" in choice
        self._after_calls = "stop" if is_named else "tool_calls"  # as OpenAI has it
        self._shows_logprobs = body.alternatives() is not None
        self._text_offsets = [0] * generation.choices
        options = body.stream_options
        forced = settings.enable_force_include_usage
        by_default = forced or settings.stream_response_default_include_usage
        self._final_usage = by_default or bool(options and options.include_usage)
        self._running_usage = forced or bool(options and options.continuous_usage_stats)
        self._role = settings.response_role
        as_ids = body.return_tokens_as_token_ids
        self._tokens_as_ids = settings.return_tokens_as_token_ids if as_ids is None else as_ids
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{request_id}",
            "object": chat_object if self._chat else "text_completion",
            "created": int(time.time()),
            "model": generation.model_name,
        }
        if settings.fingerprint_mode != "none":
            self._envelope["system_fingerprint"] = _fingerprint(settings, generation.model)
        # Encoded once, and left open for each event's own fields.
        self._head = framing.before + encode(self._envelope)[:-1] + b',"choices":['
        self._shows_tokens = body.return_token_ids or self._shows_logprobs
        self._text_event = None
        if not (self._running_usage or echoes):
            choice_form = _CHAT_TEXT if self._chat else _COMPLETION_TEXT
            self._text_event = self._head.replace(b"%", b"%%") + choice_form + b"]}" + framing.after

    def whole(self, deltas: Iterable[ChoiceDelta]) -> Json:
        body: Json = self._envelope | {"choices": [], "usage": self._usage()}
        for n, parts in enumerate(by_choice(deltas, self._generation.choices)):
            scores = logprobs.join_scores(part.scores for part in parts)
            choice = self._choice(n, join_deltas([p.delta for p in parts]), scores, "message")
            if scores and self._body.prompt_logprobs is not None:
                (body if self._chat else choice)["prompt_logprobs"] = logprobs.for_prompt(scores)
            body["choices"].append(choice)
        return body

    def opening(self) -> bytes:
        if not self._chat:
            return b""
        opening = {"delta": {"role": self._role, "content": ""}, "finish_reason": None}
        return b"".join(
            self._event({"index": n, "logprobs": None} | opening)
            for n in range(self._generation.choices)
        )

    def events(self, deltas: Iterable[ChoiceDelta]) -> bytes:
        events = b""
        for part in deltas:
            delta = part.delta
            if delta.reasoning or delta.tool_calls or delta.finish or self._shows_tokens:
                events += self._event(self._choice(part.choice, delta, part.scores, "delta"))
            elif not delta.content:
                pass
            elif self._text_event:
                events += self._text_event % (part.choice, encode(delta.content))
            else:
                events += self._event(self._choice(part.choice, delta, None, "delta"))
        return events

    def closing(self) -> bytes:
        usage = self._event_with_usage(b"") if self._final_usage else b""
        return usage + self._framing.done

    def failure(self, error: DynError) -> bytes:
        return self._framing.frame(openai_error(error)[1]) + self._framing.done

    def _choice(self, index: int, delta: Delta, scores: OutputLogprobs | None, key: str) -> Json:
        if index in self._echoes:
            return self._echoing(index, delta, scores)
        finish = self._after_calls if delta.finish == "tool_calls" else delta.finish
        choice: Json = {"index": index, "logprobs": None, "finish_reason": finish}
        if not self._chat:
            choice["text"] = delta.content
        elif key == "delta":
            choice[key] = self._message(index, delta)
        else:
            choice[key] = {"role": self._role, "content": None, "refusal": None}
            choice[key] |= self._message(index, delta)
            for call in choice[key].get("tool_calls", ()):
                del call["index"]
        if self._body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        if scores and self._shows_logprobs:
            choice["logprobs"] = self._logprobs(index, scores)
        return choice

    def _echoing(self, index: int, delta: Delta, scores: OutputLogprobs | None) -> Json:
        if self._only_scores:
            delta, scores = Delta([], finish="length"), scores and replace(scores, tokens=[])
        echoed = replace(delta, content=self._echoes.pop(index) + delta.content)
        choice = self._choice(index, echoed, None, "")
        if scores and self._shows_logprobs:
            first = self._generation.request(index).token_ids[0]
            choice["logprobs"], self._text_offsets[index] = logprobs.with_prompt(
                scores, first, as_ids=self._tokens_as_ids
            )
        return choice

    def _logprobs(self, choice: int, scores: OutputLogprobs) -> Json:
        if self._chat:
            return logprobs.for_chat(scores, as_ids=self._tokens_as_ids)
        offsets = self._text_offsets
        shown, offsets[choice] = logprobs.for_completion(
            scores, offsets[choice], as_ids=self._tokens_as_ids
        )
        return shown

    def _message(self, choice: int, delta: Delta) -> Json:
        if not (delta.reasoning or delta.tool_calls):
            return {"content": delta.content}
        message: Json = {"content": delta.content} if delta.content else {}
        if delta.reasoning:  # clients know one name or the other
            message["reasoning_content"] = message["reasoning"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = [
                self._call(choice, call) for call in join_calls(delta.tool_calls)
            ]
        return message

    def _call(self, choice: int, call: ToolCallDelta) -> Json:
        if call.name is None:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        return {
            "index": call.index,
            "id": self._generation.call_id(choice, call.index),
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }

    def _event(self, choice: Json) -> bytes:
        if self._running_usage:
            return self._event_with_usage(encode(choice))
        return b"%b%b]}%b" % (self._head, encode(choice), self._framing.after)

    def _event_with_usage(self, choice: bytes) -> bytes:
        usage = encode(self._usage())
        return b'%b%b],"usage":%b}%b' % (self._head, choice, usage, self._framing.after)

    def _usage(self) -> Json:
        usage = self._generation.usage
        generated = 0 if self._only_scores else usage.completion_tokens
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": usage.prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }


def _fingerprint(settings: ApiSettings, model: ServedModel) -> str:
    """Return a `system_fingerprint`, which changes with the model or an engine's release."""
    if settings.fingerprint_value:
        return settings.fingerprint_value
    engines = sorted({f"{engine.backend}-{engine.version}" for engine in model.engines})
    digest = hashlib.sha256(encode([engines, model.card])).hexdigest()[:8]
    named = engines if settings.fingerprint_mode == "full" else []
    return "-".join(["dyn", __version__, *named, digest])

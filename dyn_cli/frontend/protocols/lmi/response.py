"""Renders deltas and errors in LMI's format, or in TGI's with `--dyn-tgi-compat`."""

from collections.abc import Iterator, Sequence

from dyn_cli.core.errors import DynError, EngineError, InvalidRequest
from dyn_cli.core.request import Delta, Logprob
from dyn_cli.frontend.http.errors import get_error_status
from dyn_cli.frontend.http.sse import StreamFraming
from dyn_cli.frontend.protocols.common.logprobs import decode_token
from dyn_cli.frontend.protocols.lmi.request import LmiResponseOptions
from dyn_cli.frontend.serving.generation import Generation
from dyn_cli.frontend.serving.held_output import ChoiceDelta, group_by_choice
from dyn_cli.frontend.validation import Json
from dyn_cli.ipc.link import OutputLogprobs

_MALFORMED_PAYLOAD_STATUS = 424
_ERROR_DETAILS = {"finish_reason": "error", "generated_tokens": None, "inputs": None}


def render_payload_error(error: DynError) -> tuple[int, Json]:
    """Render an error that comes before the parameters are read."""
    is_malformed = isinstance(error, InvalidRequest)
    status = _MALFORMED_PAYLOAD_STATUS if is_malformed else get_error_status(error)
    return status, {"error": str(error), "code": status}


def render_generation_error(error: DynError) -> tuple[int, Json]:
    """Render an invalid parameter or a failed generation, which LMI shows as an empty result."""
    status = get_error_status(error)
    body: Json = {"error": str(error), "code": status}
    if isinstance(error, InvalidRequest | EngineError):
        body |= {"generated_text": "", "details": _ERROR_DETAILS | {"tokens": None}}
    return status, body


class LmiWriter:
    """The `ResponseWriter` for requests with `inputs`. A stream has one line for each token."""

    def __init__(
        self, options: LmiResponseOptions, framing: StreamFraming, generation: Generation
    ) -> None:
        self.stream_content_type = framing.content_type if options.stream else None
        self._options = options
        self._framing = framing
        self._generation = generation
        self._inputs = [options.inputs] if isinstance(options.inputs, str) else options.inputs
        self._streamed: list[Delta] = []
        self._partial_characters = [b""] * generation.num_choices

    def body(self, deltas: Sequence[ChoiceDelta]) -> Json | list[Json]:
        choices = group_by_choice(deltas, self._generation.num_choices)
        n = len(choices) // len(self._inputs)
        results = [
            self._render_result(prompt, choices[k * n : (k + 1) * n])
            for k, prompt in enumerate(self._inputs)
        ]
        is_list = self._options.tgi_compat or isinstance(self._options.inputs, list)
        return results if is_list else results[0]

    def stream_start(self) -> bytes:
        return b""

    def stream_delta(self, part: ChoiceDelta) -> bytes:
        self._streamed.append(part.delta)
        tokens = list(self._render_tokens(part))
        if part.delta.finish and not tokens:  # an engine may finish without a last token
            tokens = [self._render_token(-1, part.delta.content, -1, special=True)]
        lines: list[Json] = [{"token": token} for token in tokens]
        if part.delta.finish:
            lines[-1] |= self._render_ending(self._inputs[0], self._streamed)
        defaults = {"generated_text": None, "details": None} if self._options.tgi_compat else {}
        return b"".join([self._framing.encode(defaults | line) for line in lines])

    def stream_end(self) -> bytes:
        return b""

    def stream_error(self, error: DynError) -> bytes:
        token = self._render_token(-1, "", -1, special=True)
        line = {"token": token, "generated_text": "", "details": _ERROR_DETAILS}
        return self._framing.encode(line | render_payload_error(error)[1])

    def _render_result(self, prompt: str, choices: list[list[ChoiceDelta]]) -> Json:
        """Render one prompt's first choice. Further choices go into `best_of_sequences`."""
        result = self._render_ending(prompt, [part.delta for part in choices[0]])
        if not self._options.details and len(choices) == 1:
            return result
        details, *others = [self._render_sequence(prompt, parts) for parts in choices]
        del details["generated_text"]
        details["inputs"] = prompt
        if others:
            details["best_of_sequences"] = others
        if self._options.prefill_details:
            details["prefill"] = self._render_prefill(choices[0][0])
        return result | {"details": details}

    def _render_sequence(self, prompt: str, parts: list[ChoiceDelta]) -> Json:
        deltas = [part.delta for part in parts]
        tokens = [token for part in parts for token in self._render_tokens(part)]
        text = self._join_text(prompt, deltas)
        return {"generated_text": text, **_summarize(deltas), "tokens": tokens}

    def _render_ending(self, prompt: str, deltas: list[Delta]) -> Json:
        ending: Json = {"generated_text": self._join_text(prompt, deltas)}
        if self._options.details:
            ending["details"] = _summarize(deltas) | {"inputs": prompt}
        return ending

    def _join_text(self, prompt: str, deltas: list[Delta]) -> str:
        prefix = prompt if self._options.return_full_text else ""
        return prefix + "".join(delta.content for delta in deltas)

    def _render_tokens(self, part: ChoiceDelta) -> Iterator[Json]:
        """Divide a delta's text among its tokens, so that none of them shows a stop string."""
        choice, delta, logprobs = part.choice, part.delta, part.logprobs
        stop_token_ids = self._generation.get_sampling(choice).stop_token_ids
        rest = delta.content
        for n, token_id in enumerate(delta.token_ids):
            size = self._count_characters(choice, logprobs.token_bytes[token_id]) if logprobs else 0
            if n == len(delta.token_ids) - 1:
                size = len(rest)
            text, rest = rest[:size], rest[size:]
            special = token_id in stop_token_ids and not text
            if logprobs:
                entry = logprobs.tokens[n]
                token = self._render_token(token_id, text, entry.logprob, special=special)
                yield token | self._render_top_tokens(entry, logprobs)
            else:
                yield self._render_token(token_id, text, None, special=special)

    def _count_characters(self, choice: int, token_bytes: bytes) -> int:
        """Return how many characters a token completes.

        As in the detokenizer, text that ends inside a character waits for the next token.
        """
        self._partial_characters[choice] += token_bytes
        text = self._partial_characters[choice].decode(errors="replace")
        if text.endswith("\N{REPLACEMENT CHARACTER}"):
            return 0
        self._partial_characters[choice] = b""
        return len(text)

    def _render_prefill(self, first: ChoiceDelta) -> list[Json]:
        logprobs, first_id = first.logprobs, self._generation.get_prompt_ids(first.choice)[0]
        assert logprobs
        tokens = [self._render_decoded_token(first_id, None, logprobs)]
        for entry in logprobs.prompt:
            token = self._render_decoded_token(entry.token_id, entry.logprob, logprobs)
            tokens.append(token | self._render_top_tokens(entry, logprobs))
        return tokens

    def _render_top_tokens(self, entry: Logprob, logprobs: OutputLogprobs) -> Json:
        top = [self._render_decoded_token(*pair, logprobs) for pair in entry.top]
        return {"top_tokens": top} if top else {}

    def _render_decoded_token(
        self, token_id: int, logprob: float | None, logprobs: OutputLogprobs
    ) -> Json:
        return self._render_token(token_id, decode_token(logprobs, token_id), logprob)

    def _render_token(
        self, token_id: int, text: str, logprob: float | None, *, special: bool = False
    ) -> Json:
        token: Json = {"id": token_id, "text": text}
        if self._options.tgi_compat:
            return token | {"logprob": logprob, "special": special}
        return token | {"log_prob": logprob} | ({"special_token": True} if special else {})


def _summarize(deltas: list[Delta]) -> Json:
    last = deltas[-1]
    reason = "stop_sequence" if last.stop_string else "eos_token"
    return {
        "finish_reason": "length" if last.finish == "length" else reason,
        "generated_tokens": sum(len(delta.token_ids) for delta in deltas),
    }

"""From deltas to LMI's bodies and lines, or to TGI's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dyn_cli.core.errors import DynError, EngineError, InvalidRequest
from dyn_cli.core.request import Delta, Logprob
from dyn_cli.frontend.http.errors import error_status
from dyn_cli.frontend.http.sse import Framing
from dyn_cli.frontend.protocols.common.fields import Json
from dyn_cli.frontend.protocols.lmi.request import Parameters
from dyn_cli.frontend.protocols.openai.logprobs import text_of_token
from dyn_cli.frontend.serving.generation import ChoiceDelta, Generation, by_choice
from dyn_cli.ipc.link import OutputLogprobs

_MALFORMED = 424
_FAILED = {"finish_reason": "error", "generated_tokens": None, "inputs": None}


def show_payload_error(error: DynError) -> tuple[int, Json]:
    status = _MALFORMED if isinstance(error, InvalidRequest) else error_status(error)
    return status, {"error": str(error), "code": status}


def show_generation_error(error: DynError) -> tuple[int, Json]:
    status = error_status(error)
    body: Json = {"error": str(error), "code": status}
    if isinstance(error, InvalidRequest | EngineError):
        body |= {"generated_text": "", "details": _FAILED | {"tokens": None}}
    return status, body


@dataclass(frozen=True, slots=True, kw_only=True)
class Form:
    """What the request and the server's settings make of an answer."""

    inputs: str | list[str]
    parameters: Parameters
    framing: Framing | None
    """None unless it is streamed."""
    tgi: bool

    @property
    def details(self) -> bool:
        asked = self.parameters
        implied = self.tgi or asked.prompt_alternatives is not None or bool(asked.alternatives)
        return implied if asked.details is None else asked.details


class LmiWriter:
    def __init__(self, form: Form, generation: Generation) -> None:
        self.stream_type = form.framing.content_type if form.framing else None
        self._form = form
        self._generation = generation
        self._inputs = [form.inputs] if isinstance(form.inputs, str) else form.inputs
        self._streamed: list[Delta] = []
        self._unfinished = [b""] * generation.choices

    def whole(self, deltas: Sequence[ChoiceDelta]) -> Json | list[Json]:
        choices = by_choice(deltas, self._generation.choices)
        n = len(choices) // len(self._inputs)
        bodies = [
            self._body(text, choices[k * n : (k + 1) * n]) for k, text in enumerate(self._inputs)
        ]
        return bodies if self._form.tgi or isinstance(self._form.inputs, list) else bodies[0]

    def opening(self) -> bytes:
        return b""

    def events(self, deltas: Sequence[ChoiceDelta]) -> bytes:
        lines: list[Json] = []
        for part in deltas:
            self._streamed.append(part.delta)
            tokens = list(self._tokens(part))
            if part.delta.finish and not tokens:  # an engine may end without a last token
                tokens = [self._token(-1, part.delta.content, -1, special=True)]
            lines += [{"token": token} for token in tokens]
            if part.delta.finish:
                lines[-1] |= self._ending(self._inputs[0], self._streamed)
        unfinished = {"generated_text": None, "details": None} if self._form.tgi else {}
        return b"".join([self._line(unfinished | line) for line in lines])

    def closing(self) -> bytes:
        return b""

    def failure(self, error: DynError) -> bytes:
        line = {"token": self._token(-1, "", -1, special=True), "generated_text": ""}
        return self._line(line | {"details": _FAILED} | show_payload_error(error)[1])

    def _line(self, line: Json) -> bytes:
        assert self._form.framing
        return self._form.framing.frame(line)

    def _body(self, inputs: str, choices: list[list[ChoiceDelta]]) -> Json:
        body = self._ending(inputs, [part.delta for part in choices[0]])
        if not self._form.details and len(choices) == 1:
            return body
        first, *others = [self._sequence(inputs, parts) for parts in choices]
        del first["generated_text"]
        body["details"] = (
            first | {"inputs": inputs} | ({"best_of_sequences": others} if others else {})
        )
        if self._form.parameters.prompt_alternatives is not None:
            body["details"]["prefill"] = self._prefill(choices[0][0])
        return body

    def _sequence(self, inputs: str, parts: list[ChoiceDelta]) -> Json:
        deltas = [part.delta for part in parts]
        tokens = [token for part in parts for token in self._tokens(part)]
        return {"generated_text": self._text(inputs, deltas), **_summary(deltas), "tokens": tokens}

    def _ending(self, inputs: str, deltas: list[Delta]) -> Json:
        ending: Json = {"generated_text": self._text(inputs, deltas)}
        if self._form.details:
            ending["details"] = _summary(deltas) | {"inputs": inputs}
        return ending

    def _text(self, inputs: str, deltas: list[Delta]) -> str:
        before = inputs if self._form.parameters.return_full_text else ""
        return before + "".join(delta.content for delta in deltas)

    def _tokens(self, part: ChoiceDelta) -> Iterator[Json]:
        """Their texts add up to the answer's, so a stop string is in none of them."""
        choice, delta, scores = part.choice, part.delta, part.scores
        stops, rest = self._generation.request(choice).sampling.stop_token_ids, delta.content
        for n, token_id in enumerate(delta.token_ids):
            size = self._characters(choice, scores.spellings[token_id]) if scores else 0
            if n == len(delta.token_ids) - 1:
                size = len(rest)
            text, rest = rest[:size], rest[size:]
            entry = scores.tokens[n] if scores else None
            special = token_id in stops and not text
            token = self._token(token_id, text, entry.logprob if entry else None, special=special)
            yield token | (self._top(entry, scores) if entry and scores else {})

    def _characters(self, choice: int, spelling: bytes) -> int:
        """As in the detokenizer, text that ends inside a character waits for the next token."""
        self._unfinished[choice] += spelling
        text = self._unfinished[choice].decode(errors="replace")
        if text.endswith("\N{REPLACEMENT CHARACTER}"):
            return 0
        self._unfinished[choice] = b""
        return len(text)

    def _prefill(self, first: ChoiceDelta) -> list[Json]:
        scores, token_id = first.scores, self._generation.request(first.choice).token_ids[0]
        assert scores
        return [
            self._token(token_id, text_of_token(scores, token_id), None),
            *(
                self._spelled(e.token_id, e.logprob, scores) | self._top(e, scores)
                for e in scores.prompt
            ),
        ]

    def _top(self, entry: Logprob, scores: OutputLogprobs) -> Json:
        top = [self._spelled(*pair, scores) for pair in entry.top]
        return {"top_tokens": top} if top else {}

    def _spelled(self, token_id: int, logprob: float, scores: OutputLogprobs) -> Json:
        return self._token(token_id, text_of_token(scores, token_id), logprob)

    def _token(
        self, token_id: int, text: str, logprob: float | None, *, special: bool = False
    ) -> Json:
        token: Json = {"id": token_id, "text": text}
        if self._form.tgi:
            return token | {"logprob": logprob, "special": special}
        return token | {"log_prob": logprob} | ({"special_token": True} if special else {})


def _summary(deltas: list[Delta]) -> Json:
    last = deltas[-1]
    reason = "stop_sequence" if last.stop_string else "eos_token"
    return {
        "finish_reason": "length" if last.finish == "length" else reason,
        "generated_tokens": sum(len(delta.token_ids) for delta in deltas),
    }

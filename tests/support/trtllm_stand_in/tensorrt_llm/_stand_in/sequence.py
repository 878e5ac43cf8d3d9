"""One request inside the executor."""

from dataclasses import dataclass, field, replace

from tensorrt_llm._stand_in.model import Context, Sampler, logprobs


@dataclass
class Response:
    """One update of a request: its new tokens and logprobs, and the current state of the rest."""

    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | None = None
    cached_tokens: int = 0
    drafted: list = field(default_factory=list)
    accepted: list = field(default_factory=list)
    disaggregated_params: object = None


class Sequence:
    def __init__(self, model, result, prompt, params, max_tokens, salt, priority, dp_rank):
        self.result = result
        self.prompt = prompt
        self.salt = salt
        self.priority = priority
        self.dp_rank = dp_rank
        self.output_ids = []
        self.unsent = Response()
        self._model = model
        self._params = params
        self._max_tokens = max_tokens
        self._sampler = Sampler(params, prompt)
        self._context = Context()
        self.guide = self.disaggregated = None

    def prefill(self, cached_tokens):
        self.unsent.cached_tokens = cached_tokens
        contexts = []
        for token_id in self.prompt:
            self._context = self._model.extend(self._context, token_id)
            contexts.append(self._context)
        kind = self.disaggregated and self.disaggregated.request_type
        if kind == "generation_only":
            self._take_first_token(self.disaggregated)
            return
        self._generate()
        if kind == "context_only":
            self.unsent.disaggregated_params = replace(
                self.disaggregated,
                first_gen_tokens=list(self.output_ids),
                first_gen_log_probs=self.unsent.logprobs or None,
                ctx_request_id=self.result.request_id,
                opaque_state=repr(self.prompt).encode(),
            )
        if (alternatives := self._params.prompt_logprobs) is not None:
            # As in the real engine, reused tokens have no logits, which misaligns the others.
            targets = [*self.prompt[1:], self.output_ids[0]]
            self.unsent.prompt_logprobs = [
                logprobs(self._model.logits(context), token_id, alternatives)
                for context, token_id in zip(contexts[cached_tokens:], targets, strict=False)
            ]

    def decode(self, draft_length):
        """Return how many draft tokens were accepted."""
        accepted, response = self._context.digest % (draft_length + 1), self.unsent
        zeros = [0] * draft_length
        response.drafted = [n + 1 for n in response.drafted or zeros]
        response.accepted = [n + (at < accepted) for at, n in enumerate(response.accepted or zeros)]
        for _ in range(accepted + 1):
            if not response.finish_reason:
                self._generate()
        return accepted

    def send(self):
        sent = self.unsent
        self.unsent = Response(**vars(sent) | {"token_ids": [], "logprobs": []})
        self.result._deliver(sent)

    def _take_first_token(self, handoff):
        """Start from the prefill's token, or from nonsense if the handoff is another prompt's."""
        if handoff.opaque_state != repr(self.prompt).encode():
            self._context = Context()
        self.unsent.cached_tokens = len(self.prompt)
        self._generate(*handoff.first_gen_tokens)
        self.unsent.logprobs = handoff.first_gen_log_probs or []

    def _generate(self, given=None):
        params, response = self._params, self.unsent
        logits = self._model.logits(self._context)
        token_id = self._sampler.draw(self.guide.restrict(logits) if self.guide else logits)
        token_id = token_id if given is None else given
        self.output_ids.append(token_id)
        if self.guide:
            self.guide.accept(token_id)
        self._context = self._model.extend(self._context, token_id)
        stops = () if params.ignore_eos else (params.end_id, *(params.stop_token_ids or ()))
        if token_id in stops:  # and it is not returned
            response.finish_reason = "stop"
            response.stop_reason = None if token_id == params.end_id else token_id
            return
        response.token_ids.append(token_id)
        if params.logprobs is not None:
            response.logprobs.append(logprobs(logits, token_id, params.logprobs))
        if len(self.output_ids) >= self._max_tokens:
            response.finish_reason = "length"

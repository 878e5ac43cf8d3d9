import asyncio
from dataclasses import dataclass, field


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None


@dataclass(slots=True)
class CompletionOutput:
    index: int = 0
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | None = None
    disaggregated_params: object = None


class GenerationResult:
    """A result that each iteration updates and yields again. Leaving the loop aborts nothing.

    The real result can be awaited, which waits for the whole output. dyn must never do that.
    """

    def __init__(self, request_id, prompt_token_ids, cancel):
        self.request_id = request_id
        self.prompt_token_ids = prompt_token_ids
        self.outputs = [CompletionOutput()]
        self.finished = False
        self.cached_tokens = 0
        self.per_pos_drafted = self.per_pos_accepted = self.spec_dec_totals = None
        self._cancel = cancel
        self._responses = asyncio.Queue()
        try:
            self._loop = asyncio.get_running_loop()
        except RuntimeError:
            self._loop = None

    def abort(self):
        self._cancel(self.request_id)

    def __aiter__(self):
        return self

    async def __anext__(self):
        assert self._loop, "no event loop was running when this request was submitted"
        if self.finished:
            raise StopAsyncIteration
        response = await self._responses.get()
        if isinstance(response, Exception):
            self.finished = True
            raise response
        (output,) = self.outputs
        output.token_ids += response.token_ids
        output.logprobs += response.logprobs
        output.prompt_logprobs = response.prompt_logprobs
        output.finish_reason, output.stop_reason = response.finish_reason, response.stop_reason
        output.disaggregated_params = response.disaggregated_params
        self.finished = response.finish_reason is not None
        self.cached_tokens = response.cached_tokens
        if response.drafted:
            self.per_pos_drafted, self.per_pos_accepted = response.drafted, response.accepted
            self.spec_dec_totals = sum(response.accepted), sum(response.drafted)
        return self

    def _deliver(self, response):
        """Pass a response from the executor's thread to the event loop."""
        if self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._responses.put_nowait, response)

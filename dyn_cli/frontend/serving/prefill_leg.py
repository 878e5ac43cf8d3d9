"""Follows a split request on its prefill worker, and passes the handoff to its decode worker."""

from typing import Protocol

from dyn_cli.core.errors import DynError, RequestError
from dyn_cli.frontend.serving.attempt import IdleStream, WorkerAttempt
from dyn_cli.frontend.serving.dispatchable import Dispatchable
from dyn_cli.ipc.link import IsolationState, SequenceOutput


class PrefillLegOwner(Protocol):
    """The dispatcher, which decides what follows a prefill."""

    def record_prefill(self, attempt: WorkerAttempt, cached_tokens: int | None) -> None: ...

    def retry_handoff(self, work: Dispatchable, error: DynError) -> None: ...

    def on_prefill_worker_lost(self, work: Dispatchable, crashed: WorkerAttempt | None) -> None: ...


class PrefillLeg(IdleStream):
    """The listener of a split request's stream on its prefill worker.

    That worker keeps the prompt's KV until the stream is closed. A draining one is waited for.
    """

    attempt: WorkerAttempt
    """The attempt on the prefill worker. The dispatcher sets it when it opens the stream."""

    def __init__(self, owner: PrefillLegOwner, work: Dispatchable, decode: WorkerAttempt) -> None:
        self._owner = owner
        self._work = work
        self._decode = decode
        # The decode worker gets the request with the handoff. Its stream is open already, so that
        # the sequence hears if that worker is lost meanwhile, and is not blamed for it.
        self._decode_isolation, decode.isolation = decode.isolation, "waiting"

    def on_output(self, output: SequenceOutput) -> None:
        if output.delta is None:
            assert output.failure
            self._owner.retry_handoff(self._work, output.failure.to_error())
            return
        if output.delta.finish:
            self._decode.prefill_cached_tokens = output.cached_tokens
            self._owner.record_prefill(self.attempt, output.cached_tokens)
        if output.result:
            self._send_to_decode_worker(output.result)

    def on_isolation_changed(self, state: IsolationState) -> None:
        self.attempt.set_isolation(state)

    def on_worker_lost(self, *, crashed: bool) -> None:
        self._owner.on_prefill_worker_lost(self._work, self.attempt if crashed else None)

    def _send_to_decode_worker(self, handoff: bytes) -> None:
        self._decode.set_isolation(self._decode_isolation)
        try:
            self._work.send(self._decode, self._decode.describe_blocks(handoff=handoff))
        except RequestError as error:
            self._work.fail(error)

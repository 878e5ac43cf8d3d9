"""Runs requests that have one result each and generate nothing, with routing and retries."""

import asyncio
from collections.abc import Sequence

from dyn_cli.core.errors import DynError
from dyn_cli.core.request import Delta
from dyn_cli.frontend.serving.dispatcher import RequestDispatcher
from dyn_cli.frontend.serving.request import PreparedSequence, RequestContext, RoutingPin
from dyn_cli.frontend.serving.sequence import SequenceState
from dyn_cli.frontend.threads import let_streams_run
from dyn_cli.ipc.link import SequenceOutput

_DISPATCHES_PER_TURN = 64  # Routing more at once would pause other clients' streams.


class _ResultCollector:
    """The `SequenceOwner` of a batch of such requests."""

    def __init__(self, count: int) -> None:
        self.results = [b""] * count
        self.error: DynError | None = None
        self.ended = asyncio.Event()
        self._num_missing = count

    def add_delta(self, sequence: SequenceState, delta: Delta, output: SequenceOutput) -> None:
        self.results[sequence.choice] = output.result
        self._num_missing -= 1
        if not self._num_missing:
            self.ended.set()

    def fail(self, error: DynError) -> None:
        self.error = self.error or error
        self.ended.set()

    def discard_deltas(self, sequence: SequenceState) -> bool:
        return True


async def collect_results(
    dispatcher: RequestDispatcher,
    batch: Sequence[PreparedSequence],
    context: RequestContext,
    pin: RoutingPin,
) -> list[bytes]:
    """Spread a batch over the model's workers, and return each `SequenceOutput.result` in order."""
    collector = _ResultCollector(len(batch))
    sequences: list[SequenceState] = []
    try:
        for index, prepared in enumerate(batch):
            if index and not index % _DISPATCHES_PER_TURN:
                await let_streams_run()
            sequences.append(SequenceState(collector, dispatcher, index, prepared, pin, context))
            dispatcher.dispatch(sequences[-1])
        await collector.ended.wait()
    finally:
        for sequence in sequences:
            dispatcher.release(sequence)
    if collector.error:
        raise collector.error
    return collector.results

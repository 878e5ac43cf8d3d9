"""Logs what sequences generate, for `--enable-log-outputs`."""

import logging
from collections.abc import Callable

from dyn_cli.core.request import Delta, join_deltas
from dyn_cli.ipc.link import SequenceOutput

log = logging.getLogger(__name__)


class OutputLogger:
    """Passes one sequence's outputs on, and logs the whole output and optionally each delta."""

    def __init__(
        self, emit: Callable[[SequenceOutput], None], request_id: str, *, log_deltas: bool
    ) -> None:
        self._emit = emit
        self._request_id = request_id
        self._log_deltas = log_deltas
        self._history: list[Delta] = []

    def emit(self, output: SequenceOutput) -> None:
        delta = output.delta
        assert delta
        self._history.append(delta)
        if self._log_deltas and (delta.content or delta.reasoning or delta.tool_calls):
            log.info("output delta: request=%s %s", self._request_id, _format_delta(delta))
        if delta.finish:
            whole = _format_delta(join_deltas(self._history))
            log.info(
                "output: request=%s finish_reason=%s %s", self._request_id, delta.finish, whole
            )
        self._emit(output)


def _format_delta(delta: Delta) -> str:
    fields = [f"content={delta.content!r}"]
    if delta.reasoning:
        fields.append(f"reasoning={delta.reasoning!r}")
    if delta.tool_calls:
        fields.append(f"tool_calls={[(call.name, call.arguments) for call in delta.tool_calls]!r}")
    return " ".join(fields)

"""Logs what the model generates, for `--enable-log-outputs`."""

import logging

from dyn_cli.core.processing import Answer
from dyn_cli.core.request import Delta, FinishReason, join_deltas

log = logging.getLogger(__name__)


class LoggedAnswer:
    """Logs a sequence's whole output when it finishes and, optionally, each delta before that."""

    def __init__(self, answer: Answer, request_id: str, *, logs_deltas: bool) -> None:
        self._answer = answer
        self._request_id = request_id
        self._logs_deltas = logs_deltas
        self._deltas: list[Delta] = []

    def push(self, token_ids: list[int], finish: FinishReason | None) -> Delta:
        delta = self._answer.push(token_ids, finish)
        self._deltas.append(delta)
        if self._logs_deltas and (delta.content or delta.reasoning or delta.tool_calls):
            log.info("output delta: request=%s %s", self._request_id, _describe(delta))
        if delta.finish:
            whole = _describe(join_deltas(self._deltas))
            log.info(
                "output: request=%s finish_reason=%s %s", self._request_id, delta.finish, whole
            )
        return delta


def _describe(delta: Delta) -> str:
    parts = [f"content={delta.content!r}"]
    if delta.reasoning:
        parts.append(f"reasoning={delta.reasoning!r}")
    if delta.tool_calls:
        parts.append(f"tool_calls={[(call.name, call.arguments) for call in delta.tool_calls]!r}")
    return " ".join(parts)

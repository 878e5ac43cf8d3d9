"""Finds the token at which the reasoning ends, inside an engine step that has several tokens."""

from itertools import groupby

from dyn_cli.core.request import Delta, FinishReason, join_deltas
from dyn_cli.processing.parsers.deltas import OutputStream


class ReasoningCounter:
    """Pushes steps token by token until the answer begins, so that usage can count reasoning.

    The frontend counts the tokens up to the last step with reasoning text. With speculative
    decoding, that step may also hold the first tokens of the answer.
    """

    def __init__(self, stream: OutputStream) -> None:
        self._stream = stream
        self.has_answer_begun = False

    def push(self, token_ids: list[int], finish: FinishReason | None) -> tuple[list[Delta], int]:
        """Return the step's deltas, and how many of its tokens it took to write their reasoning."""
        pieces: list[Delta] = []
        pushed = reasoning_tokens = 0
        while pushed < len(token_ids) and not (pieces and pieces[-1].finish):
            start, pushed = pushed, len(token_ids) if self.has_answer_begun else pushed + 1
            is_last = pushed == len(token_ids)
            for delta in self._stream.push_ordered(
                token_ids[start:pushed], finish if is_last else None
            ):
                pieces.append(delta)
                if delta.reasoning:
                    reasoning_tokens = start + len(delta.token_ids)
                if delta.content or delta.tool_calls:
                    self.has_answer_begun = True
        return _merge_pieces(pieces), reasoning_tokens


def _merge_pieces(pieces: list[Delta]) -> list[Delta]:
    """Return the deltas that `OutputStream.push_ordered` would have given for the whole step."""
    runs = groupby((piece for piece in pieces if any(_get_kinds(piece))), _get_kinds)
    deltas = [join_deltas(list(run)) for _, run in runs] or [Delta([])]
    for delta in deltas:
        delta.token_ids = []
    last = deltas[-1]
    last.token_ids = [token_id for piece in pieces for token_id in piece.token_ids]
    last.finish, last.stop_string = pieces[-1].finish, pieces[-1].stop_string
    return deltas


def _get_kinds(delta: Delta) -> tuple[bool, bool, bool]:
    return bool(delta.reasoning), bool(delta.content), bool(delta.tool_calls)

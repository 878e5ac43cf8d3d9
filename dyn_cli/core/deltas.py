"""Puts the pieces of an answer together."""

from collections.abc import Iterable, Sequence

from dyn_cli.core.request import Delta, ToolCallDelta


def join_deltas(deltas: Sequence[Delta]) -> Delta:
    return Delta(
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        content="".join(delta.content for delta in deltas),
        finish=deltas[-1].finish,
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=join_calls(call for delta in deltas for call in delta.tool_calls),
        stop_string=deltas[-1].stop_string,
    )


def join_calls(pieces: Iterable[ToolCallDelta]) -> list[ToolCallDelta]:
    by_index: dict[int, list[ToolCallDelta]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    return [
        ToolCallDelta(index, own[0].name, "".join(piece.arguments for piece in own))
        for index, own in by_index.items()
    ]

from hypothesis import given
from hypothesis import strategies as st

from dyn_cli.core.request import Delta, ToolCallDelta, join_deltas
from dyn_cli.ipc.link import SequenceOutput
from dyn_cli.worker.outbox import Outbox
from tests.support.in_process import until

DELTAS = st.builds(
    Delta,
    token_ids=st.lists(st.integers(0, 9), max_size=2),
    content=st.sampled_from(["", "", "a"]),
    reasoning=st.sampled_from(["", "", "r"]),
    tool_calls=st.lists(
        st.builds(
            ToolCallDelta, st.integers(0, 1), st.sampled_from([None, None, "f"]), st.just("x")
        ),
        max_size=2,
    ),
)


def summarize(deltas):
    """Return all that a client can learn: each character's place in order, and the token counts."""
    characters, num_tokens, reasoning_tokens = [], 0, 0
    for delta in deltas:
        num_tokens += len(delta.token_ids)
        reasoning_tokens = num_tokens if delta.reasoning else reasoning_tokens
        characters += [*delta.reasoning, *delta.content]
        characters += [(c.index, x) for c in delta.tool_calls for x in (c.name or "") + c.arguments]
    return characters, join_deltas(deltas).token_ids, reasoning_tokens


def open_outbox(max_delay_s):
    frames = []
    outbox = Outbox(lambda frame: frames.append(frame.outputs))
    outbox.max_delay_s = max_delay_s
    return outbox, frames


@given(st.lists(DELTAS, max_size=8))
async def test_merging_changes_nothing_that_a_client_can_learn(deltas):
    outbox, frames = open_outbox(600)
    last = Delta([1], finish="stop")
    expected = summarize([*deltas, last])
    for delta in deltas:
        outbox.add(SequenceOutput(1, delta), may_wait=True)
    outbox.add(SequenceOutput(1, last))
    await until(lambda: frames)
    assert summarize([output.delta for output in frames[0]]) == expected


async def test_waiting_outputs_are_merged_by_stream_and_leave_after_the_delay():
    outbox, frames = open_outbox(0.01)
    for stream_id, text in [(1, "a"), (2, "x"), (1, "b"), (2, "y")]:
        outbox.add(SequenceOutput(stream_id, Delta([ord(text)], text)), may_wait=True)
    await until(lambda: frames)
    assert [(out.stream_id, out.delta.content) for out in frames[0]] == [(1, "ab"), (2, "xy")]


async def test_an_output_that_may_not_wait_takes_only_its_own_stream_along():
    outbox, frames = open_outbox(600)
    for stream_id in (1, 2):
        outbox.add(SequenceOutput(stream_id, Delta([1], "a")), may_wait=True)
    outbox.add(SequenceOutput(1, Delta([2], finish="stop")))
    await until(lambda: frames)
    assert [output.stream_id for output in frames[0]] == [1, 1]

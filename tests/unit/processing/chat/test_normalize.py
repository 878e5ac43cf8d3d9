import pytest

from dyn_cli.processing.chat.normalize import TemplateCapabilities, normalize_messages
from tests.support.chats import call, say


@pytest.mark.parametrize(
    ("roles", "expected"),
    [
        ("system developer user", [("system", "0 1"), ("user", "2")]),
        ("system user system user", [("system", "0"), ("user", "1 2 3")]),
        ("user assistant system user", [("user", "0"), ("assistant", "1"), ("user", "2 3")]),
        ("user assistant tool system", [("user", "0"), ("assistant", "1"), ("tool", "2 3")]),
    ],
)
def test_a_late_system_message_leaves_the_cached_prefix_unchanged(roles, expected):
    messages = [{"role": role, "content": str(n)} for n, role in enumerate(roles.split())]
    normalized = normalize_messages(messages, TemplateCapabilities(system_position="first"))
    assert [(m["role"], m["content"].replace("\n\n", " ")) for m in normalized] == expected


def test_split_parallel_calls_are_each_followed_by_their_own_result():
    first, second = call("f", "{}", "1"), call("g", "{}", "2")
    results = {call_id: say("tool", "ok", tool_call_id=call_id) for call_id in ("2", "?", "1")}
    messages = [say("assistant", "Wait.", tool_calls=[first, second]), *results.values()]
    assert normalize_messages(messages, TemplateCapabilities(needs_one_call_per_turn=True)) == [
        say("assistant", "Wait.", tool_calls=[first]),
        results["1"],
        say("assistant", "", tool_calls=[second]),
        results["2"],
        results["?"],
    ]

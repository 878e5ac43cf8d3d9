"""Decoding only the new part of a body must give exactly what decoding all of it gives."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dyn_cli.config.resolution import resolve_settings
from dyn_cli.core.errors import RequestError
from dyn_cli.frontend.http.history_cache import HistoryCache
from dyn_cli.frontend.http.json_body import decode_body

LIMITS = resolve_settings(["--dyn-max-messages", "12"], {}).limits
START = [{"role": "system", "content": "x" * 2**14}, *({"n": n} for n in range(3))]
MESSAGES = st.lists(st.sampled_from([{}, {"n": 1}, {"a": ["}", '"]']}, "text", 1]), max_size=4)


def encode(messages, **fields):
    return json.dumps({"messages": messages, **fields}).encode()


def run(decode, *args):
    try:
        return decode(*args).fields
    except RequestError as error:
        return str(error)


@given(
    turns=st.lists(st.tuples(st.integers(0, 3), MESSAGES, st.binary(max_size=2)), max_size=6),
    indent=st.sampled_from([None, 1]),
    layout=st.sampled_from(
        ['{"messages":%s}', '{"a":{"messages":%s},"messages":%s}', '{"input":%s,"input":[1]}']
    ),
)
def test_a_growing_edited_or_damaged_body_decodes_as_it_would_alone(turns, indent, layout):
    cache, messages = HistoryCache(LIMITS), START
    for num_dropped, added, damage in [(0, [], b""), *turns]:
        messages = messages[: max(1, len(messages) - num_dropped)] + added
        data = layout.replace("%s", json.dumps(messages, indent=indent)).encode()
        for body in (data, data[:-2] + damage + data[-2:]):
            assert run(cache.decode, body, 0) == run(decode_body, body, LIMITS)


@pytest.mark.parametrize(
    ("api_key_index", "salt", "is_shared"), [(0, "a", True), (1, "a", False), (0, "b", False)]
)
@pytest.mark.parametrize("field", ["cache_salt", "extra_key"])
def test_messages_are_shared_only_within_one_key_and_salt(api_key_index, salt, is_shared, field):
    cache = HistoryCache(LIMITS)
    first = cache.decode(encode(START, **{field: "a"}), 0).fields
    second = cache.decode(encode([*START, {}], **{field: salt}), api_key_index).fields
    assert (second["messages"][0] is first["messages"][0]) == is_shared

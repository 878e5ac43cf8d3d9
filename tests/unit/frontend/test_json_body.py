"""The count of a body's values, which comes before decoding."""

import json
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from dyn_cli.frontend.http import json_body


@given(texts=st.lists(st.text('\\"{[,a')), chunk_bytes=st.integers(1, 9))
def test_punctuation_inside_strings_does_not_count(texts, chunk_bytes):
    with patch.object(json_body, "_CHUNK_BYTES", chunk_bytes):
        markup = b"".join(json_body._iter_outside_strings(json.dumps(texts).encode()))
    assert markup.decode().replace('"', "") == json.dumps([0] * len(texts)).replace("0", "")

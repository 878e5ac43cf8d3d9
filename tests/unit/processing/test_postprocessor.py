"""Plain completions through dyn's postprocessor: text, stop conditions and token counts."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dyn_cli.core.request import Decoding, Request, Sampling
from dyn_cli.processing.postprocessor import default_postprocessor
from dyn_cli.processing.tokenizer.loading import load_tokenizer

EOS = 2
MULTIBYTE_TEXT = "a 雪b🦊🦊"


@pytest.fixture(scope="module")
def tokenizer(card):
    return load_tokenizer(card)


@pytest.fixture(scope="module")
def postprocess(card):
    postprocessor = default_postprocessor(card)

    def run(chunks, *, finish="length", min_tokens=0, **decoding):
        """Return the text, the number of tokens used and the finish reason."""
        sampling = Sampling(max_tokens=999, min_tokens=min_tokens, stop_token_ids=(EOS,))
        request = Request(id="r", token_ids=[1], sampling=sampling, decoding=Decoding(**decoding))
        stream, deltas = postprocessor.begin(request), []
        for n, chunk in enumerate(chunks, 1):
            deltas.append(stream.push(chunk, finish if n == len(chunks) else None))
            if deltas[-1].finish:
                break
        used = sum(len(delta.token_ids) for delta in deltas)
        return "".join(delta.content for delta in deltas), used, deltas[-1].finish

    return run


def iter_chunkings(items):
    for cuts in itertools.product([False, True], repeat=len(items) - 1):
        edges = [0, *itertools.compress(range(1, len(items)), cuts), len(items)]
        yield [items[start:end] for start, end in itertools.pairwise(edges)]


def test_tokens_after_the_stop_are_not_counted(postprocess, tokenizer):
    ids = tokenizer.encode("one two three four").ids
    for chunks in iter_chunkings(ids):
        assert postprocess(chunks, stop=("wo th",)) == ("one t", 3, "stop")


def test_the_stop_string_can_be_kept(postprocess, tokenizer):
    ids = tokenizer.encode("one two three").ids
    assert postprocess([ids], stop=("tw",), include_stop_str_in_output=True)[0] == "one tw"


def test_no_stop_string_fires_before_min_tokens(postprocess, tokenizer):
    ids = tokenizer.encode("a b a b a b").ids
    assert postprocess([ids], stop=("b",), min_tokens=2) == ("a b a ", 4, "stop")


def test_the_stop_token_counts_but_has_no_text(postprocess, tokenizer):
    ids = [*tokenizer.encode("hi<|im_start|>").ids, EOS]
    assert postprocess([ids], finish="stop") == ("hi", 3, "stop")
    assert postprocess([ids], finish="stop", skip_special_tokens=False)[0] == "hi<|im_start|>"


def test_characters_split_across_tokens_survive_every_chunking(postprocess, tokenizer):
    ids = tokenizer.encode(MULTIBYTE_TEXT).ids
    assert "\ufffd" in tokenizer.decode(ids[-1:])
    assert {postprocess(chunks)[0] for chunks in iter_chunkings(ids)} == {MULTIBYTE_TEXT}


def test_output_cut_inside_a_character_ends_as_a_plain_decode_would(postprocess, tokenizer):
    ids = tokenizer.encode("a🦊").ids[:-1]
    assert postprocess([[n] for n in ids])[0] == tokenizer.decode(ids) == "a\ufffd"


@given(st.lists(st.integers(0, 49151) | st.integers(100, 260), min_size=1, max_size=24))
def test_any_tokens_give_the_text_of_a_plain_decode(postprocess, tokenizer, ids):
    assert postprocess([[n] for n in ids])[0] == tokenizer.decode(ids)

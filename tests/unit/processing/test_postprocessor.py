import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from dyn_cli.core.request import Decoding, Request, Sampling
from dyn_cli.processing.parsers.stop_strings import StopStringScanner
from dyn_cli.processing.postprocessor import default_postprocessor
from dyn_cli.processing.tokenizer.detokenizer import Detokenizer
from dyn_cli.processing.tokenizer.loading import load_tokenizer

EOS = 2


@pytest.fixture(scope="module")
def tokenizer(card):
    return load_tokenizer(card)


@pytest.fixture(scope="module")
def answer(card):
    postprocessor = default_postprocessor(card)

    def run(chunks, *, finish="length", min_tokens=0, **decoding):
        """The text, the number of tokens used and the finish reason."""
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


def chunkings(items):
    for cuts in itertools.product([False, True], repeat=len(items) - 1):
        edges = [0, *itertools.compress(range(1, len(items)), cuts), len(items)]
        yield [items[start:end] for start, end in itertools.pairwise(edges)]


def scan(pieces, stops):
    scanner, sent = StopStringScanner(stops), []
    for piece in pieces:
        sent.append(scanner.push(piece))
        if scanner.stopped:
            return sent
    return [*sent, scanner.flush()]


class TestStops:
    def test_the_start_of_a_stop_string_never_leaks(self):
        assert scan(["go E", "N", "D x"], ["END"]) == ["go ", "", ""]

    def test_position_in_the_text_decides_and_not_order_in_the_list(self):
        assert scan(["planet"], ["net", "la"]) == ["p"]

    def test_held_text_is_released_when_no_match_comes(self):
        assert scan(["go E", "N", "ough", " E"], ["END"]) == ["go ", "", "ENough", " ", "E"]

    @given(
        st.lists(st.text("ab", max_size=4), max_size=6),
        st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3),
    )
    def test_any_chunking_stops_where_reading_letter_by_letter_would(self, pieces, stops):
        text = expected = "".join(pieces)
        for end in reversed(range(len(text) + 1)):
            if matches := [stop for stop in stops if text[:end].endswith(stop)]:
                expected = text[: end - max(map(len, matches))]
        assert "".join(scan(pieces, stops)) == expected

    def test_tokens_after_the_stop_are_not_counted(self, answer, tokenizer):
        ids = tokenizer.encode("one two three four").ids
        for chunks in chunkings(ids):
            assert answer(chunks, stop=("wo th",)) == ("one t", 3, "stop")

    def test_the_stop_string_can_be_kept(self, answer, tokenizer):
        ids = tokenizer.encode("one two three").ids
        assert answer([ids], stop=("tw",), include_stop_str_in_output=True)[0] == "one tw"

    def test_no_stop_string_fires_before_min_tokens(self, answer, tokenizer):
        ids = tokenizer.encode("a b a b a b").ids
        assert answer([ids], stop=("b",), min_tokens=2) == ("a b a ", 4, "stop")

    def test_the_stop_token_counts_but_has_no_text(self, answer, tokenizer):
        ids = [*tokenizer.encode("hi<|im_start|>").ids, EOS]
        assert answer([ids], finish="stop") == ("hi", 3, "stop")
        assert answer([ids], finish="stop", skip_special_tokens=False)[0] == "hi<|im_start|>"


class TestDetokenizing:
    TEXT = "a 雪b🦊🦊"

    def test_characters_split_across_tokens_in_every_chunking(self, answer, tokenizer):
        ids = tokenizer.encode(self.TEXT).ids
        assert "\ufffd" in tokenizer.decode(ids[-1:])
        assert {answer(chunks)[0] for chunks in chunkings(ids)} == {self.TEXT}

    def test_byte_fallback_and_a_decoder_that_strips_the_first_space(self):
        vocabulary = ["▁a", "▁Hi", "<s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        tokenizer = Tokenizer(models.WordLevel({token: n for n, token in enumerate(vocabulary)}))
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
        prompt = [1, *(3 + byte for byte in "雪雪雪".encode())]
        ids = [*(3 + byte for byte in self.TEXT[1:].encode()), 2, 0]
        detokenizer = Detokenizer(tokenizer.decode, prompt, skipped_ids={2})
        assert "".join(map(detokenizer.push, ids)) == f"{self.TEXT[1:]} a"

    def test_an_answer_cut_inside_a_character_ends_as_a_plain_decode_would(self, answer, tokenizer):
        ids = tokenizer.encode("a🦊").ids[:-1]
        assert answer([[n] for n in ids])[0] == tokenizer.decode(ids) == "a\ufffd"

    @given(st.lists(st.integers(0, 49151) | st.integers(100, 260), min_size=1, max_size=24))
    def test_any_tokens_give_the_text_of_a_plain_decode(self, answer, tokenizer, ids):
        assert answer([[n] for n in ids])[0] == tokenizer.decode(ids)

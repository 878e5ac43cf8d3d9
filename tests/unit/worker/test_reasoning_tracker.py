"""`ReasoningTracker` splits a text in the same way however that text arrives."""

from hypothesis import given
from hypothesis import strategies as st

from dyn_cli.worker.reasoning.tracker import ReasoningTracker

OPEN, CLOSE = "<t>", "</t>"
PIECES = st.lists(st.sampled_from([OPEN, CLOSE, "<", "/", "t>", " ", "a", ""]))


def split(pieces, **options):
    tracker = ReasoningTracker(OPEN, CLOSE, **options)
    parts = [tracker.feed(piece) for piece in pieces]
    reasoning, rest = ("".join(part[n] for part in parts) for n in (0, 1))
    return reasoning, rest, tracker.held, tracker.is_inside, tracker.num_closed


@given(PIECES, st.booleans(), st.booleans())
def test_chunking_does_not_matter_and_no_text_is_lost(pieces, is_open, may_reopen):
    options, text = {"is_open": is_open, "may_reopen": may_reopen}, "".join(pieces)
    whole = split([text], **options)
    assert split(pieces, **options) == split(text, **options) == whole
    assert sorted("".join(whole[:3])) == sorted(text)


def test_only_a_format_that_may_reopen_has_a_second_block():
    text = f" {OPEN}a{CLOSE}b{OPEN}c</"
    assert split([text], is_open=False) == (f" {OPEN}a{CLOSE}", f"b{OPEN}c</", "", False, 1)
    reopened = split([text], is_open=False, may_reopen=True)
    assert reopened == (f" {OPEN}a{CLOSE}{OPEN}c", "b", "</", True, 1)

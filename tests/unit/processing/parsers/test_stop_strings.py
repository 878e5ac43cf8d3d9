from hypothesis import given
from hypothesis import strategies as st

from dyn_cli.processing.parsers.stop_strings import StopStringScanner


def scan(pieces, stops):
    scanner, sent = StopStringScanner(stops), []
    for piece in pieces:
        sent.append(scanner.push(piece))
        if scanner.stopped:
            return sent
    return [*sent, scanner.flush()]


def test_the_start_of_a_stop_string_never_leaks():
    assert scan(["go E", "N", "D x"], ["END"]) == ["go ", "", ""]


def test_the_match_that_ends_first_wins_whatever_the_order_of_the_list():
    assert scan(["planet"], ["net", "la"]) == ["p"]


def test_held_text_is_released_when_no_match_comes():
    assert scan(["go E", "N", "ough", " E"], ["END"]) == ["go ", "", "ENough", " ", "E"]


@given(
    st.lists(st.text("ab", max_size=4), max_size=6),
    st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_any_chunking_stops_where_reading_letter_by_letter_would(pieces, stops):
    text = expected = "".join(pieces)
    for end in reversed(range(len(text) + 1)):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(map(len, matches))]
    assert "".join(scan(pieces, stops)) == expected

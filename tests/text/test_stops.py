import random
import re

import pytest

from sapwood.protocol.errors import RequestError
from sapwood.text.stops import Stops, StopScanner
from tests.text.samples import random_chunks

PATTERNS = [
    *(r"a+b", r"b.{2}a", r"(ab|ba)c", r"(?<=a)bc", r"a(?=bc)", r"^ab", r"(?i)CAB", r"c[^c]*c"),
    *(r"\bab\b", r"a \bb", r"a\Bb", r"[\b]|cc"),
]


def scan(stops, pieces, keep_match=False):
    scanner = StopScanner(stops, keep_match=keep_match)
    text = ""
    for piece in pieces:
        text += scanner.add(piece)
        if scanner.matched is not None:
            break
    return text + scanner.held, scanner.matched


def search_from_scratch(patterns, pieces, keep_match):
    text = ""
    for piece in pieces:
        text += piece
        if spans := [match.span() for each in patterns if (match := re.search(each, text))]:
            start, end = min(spans)
            return text[: end if keep_match else start], text[start:end]
    return text, None


def test_scanning_equals_searching_the_whole_text_after_every_piece():
    rng = random.Random(0)
    for _ in range(3000):
        strings = [
            "".join(rng.choices("abc ", k=rng.randint(1, 5))) for _ in range(rng.randrange(3))
        ]
        patterns = rng.sample(PATTERNS, rng.randrange(3))
        pieces = random_chunks(rng, "".join(rng.choices("abc ", k=20)))
        keep_match = rng.random() < 0.5
        expected = search_from_scratch([*strings, *patterns], pieces, keep_match)
        assert scan(Stops(strings, patterns), pieces, keep_match) == expected, (strings, patterns)


def test_only_what_could_become_a_stop_is_held_back():
    scanner = StopScanner(Stops(["een bl"], [r"\d+\."]), keep_match=False)
    pieces = ["red gr", "een", " tea 12", "3 "]
    assert [scanner.add(piece) for piece in pieces] == ["red gr", "", "een tea ", "123 "]


@pytest.mark.parametrize(
    "pattern",
    [
        *("([a-", "a*", "a{999999999}", "((a{99}){99}){99}", "(" * 30 + "a" + "+)" * 30),
        *("(?x)a{9 999 999}", "(" * 500 + ")" * 500, "(?:ab){e<=9}(?R)"),
        *("((a{200}[[:alpha:])(]){200})", "(a{200}|b)c(d(e{200})){200}"),
    ],
    ids=lambda pattern: pattern[:20],
)
def test_a_bad_pattern_is_refused(pattern):
    with pytest.raises(RequestError, match="stop_regex"):
        Stops([], [pattern])


def test_repeats_side_by_side_add_up_and_do_not_multiply():
    uuid = "123e4567-e89b-12d3-a456-426614174000"
    stops = Stops([], [r"([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})", r"(\d{300})-(\d{300})"])
    assert stops.find(f"id {uuid}.", 0) == (3, 39)


def test_a_pattern_that_backtracks_without_end_runs_out_of_time():
    with pytest.raises(RequestError, match="stop_regex: takes too long"):
        scan(Stops([], [r"(a|aa)+\1[bc]"]), ["a" * 80 + "!"])

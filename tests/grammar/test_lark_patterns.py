import random

import pytest
from llguidance import LLMatcher, LLTokenizer

from sapwood.grammar.lark_patterns import MAX_PATTERN_CHARACTERS, pattern_of
from tests.grammar.matching import judge_of

EDITS = r"""
start: "begin" LF edit+ "end" LF?  // as a coding agent's
?edit: "add " NAME LF line+ -> addition
    | "drop " NAME [" (" INT~1..2 ")"] LF

line: ("+" | "-") /(.*)/ LF
NAME: ("a".."c" | "/" | "\x2e")+
%import common.LF
%import common (INT, WS)
"""
SUMS = """
start: sum
sum: term (("+" | "*") term)*
term: INT | "(" sum ")" | "pi"i
%import common.INT
%ignore " "
"""
BYTES = LLTokenizer("byte")


def admits(grammar, text):
    matcher = LLMatcher(BYTES, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("grammar", "texts"),
    [
        (EDITS, ['begin\nadd a/b.c\n+say "森"\\\n-\ndrop b (12)\nend', "begin\ndrop a\nend\n"]),
        (SUMS, ["1 + (2*(Pi+34))", "((7))*8"]),
    ],
)
def test_it_admits_in_a_json_string_what_the_grammar_does_bare(grammar, texts):
    pattern, rng = pattern_of(grammar), random.Random(0)
    judge = judge_of({"type": "string", "pattern": f"^(?:{pattern})$"})
    assert all(judge(text) is None for text in texts)
    for text in texts * 10:
        place = rng.randrange(1, len(text) - 1)
        text = text[:place] + rng.choice(["", *text]) + text[place + 1 :]
        assert (judge(text) is None) == admits(grammar, text), text


def test_a_grammar_that_doubles_stays_within_the_limit():
    assert len(pattern_of('start: "a" | "(" start start start ")"')) <= MAX_PATTERN_CHARACTERS


@pytest.mark.parametrize(
    ("grammar", "problem"),
    [
        ('other: "a"', "no rule named start"),
        ("start: missing", "'missing'"),
        ('start: ("a"', "closing bracket"),
        ('start: "' + '\\"' * 30_000, "neither defined"),
        ("start: %json {}", "'%json'"),
        ('start[lazy]: "a"', "not supported"),
        ('start: "a" start', "admits no text"),
        ("start: " + "(" * 999, "brackets"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals(grammar, problem):
    with pytest.raises(ValueError, match=problem):
        pattern_of(grammar)

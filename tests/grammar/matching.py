"""Asks a matcher about whole texts, a byte at a time, with no engine."""

import json

from llguidance import LLTokenizer

from sapwood.grammar.checking import ValueChecks
from sapwood.grammar.constraint import Constraint
from sapwood.grammar.matchers import new_matcher, problem_of
from sapwood.grammar.translate import Translator

BYTES = LLTokenizer("byte")


def matcher_of(kind, text, begun="", whitespace_pattern=None):
    text = text if isinstance(text, str) else json.dumps(text)
    constraint = Constraint(kind, text, begun=begun)
    matcher = new_matcher(BYTES, Translator(BYTES, {}, whitespace_pattern).grammar(constraint))
    if problem := problem_of(matcher):
        raise ValueError(problem)
    return matcher


def admits(matcher, text):
    matcher, spelling = matcher.deep_copy(), [*text.encode()]
    return matcher.try_consume_tokens(spelling) == len(spelling) and matcher.is_accepting()


def judge_of(schema, kind="json_schema"):
    """Gives a value's fate in the worker: "masked", a problem once it is finished, or None."""
    grammar = Translator(BYTES, {}, None).grammar(Constraint(kind, json.dumps(schema)))
    start = new_matcher(BYTES, grammar)
    if problem := problem_of(start):
        raise ValueError(problem)

    def judge(value):
        text = json.dumps(value, ensure_ascii=False) if kind == "json_schema" else value
        if not admits(start, text):
            return "masked"
        matcher = start.deep_copy()
        matcher.consume_tokens([*text.encode()])
        return ValueChecks(grammar, BYTES).problem(matcher, is_last=True)

    return judge


def wander(matcher, rng, favourites, max_bytes=200):
    """A text that the masks lead to, or None if it did not end."""
    matcher, written = matcher.deep_copy(), bytearray()
    while len(written) < max_bytes:
        if matcher.is_accepting() and (matcher.is_stopped() or rng.random() < 0.3):
            return written.decode()
        biases = matcher.compute_logit_bias()
        allowed = [byte for byte in range(255) if biases[byte]]
        if not allowed:
            return written.decode() if matcher.is_accepting() else None
        liked = [byte for byte in favourites if biases[byte]]
        written.append(rng.choice(liked if liked and rng.random() < 0.9 else allowed))
        matcher.consume_token(written[-1])
    return None

"""Makes matchers, the same way in the worker and where grammars are vetted."""

import json
import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from sapwood.grammar.schemas import Schema
from sapwood.protocol.messages import Vocabulary

TOO_MUCH_FORCED = "forces too much text at once: does a rule never end?"
TOO_SLOW = "is too slow to match: make it simpler, or less ambiguous"

# A lexer state takes up to 2 kB. An ambiguous grammar makes items for each token of the vocabulary.
# Verbose errors would quote the whole grammar and the output.
_LIMITS = LLParserLimits(
    max_lexer_states=100_000,
    max_items_in_row=20_000,  # four for each optional key that may come next
    step_max_items=400_000,
    step_lexer_fuel=2_000_000,
    verbose_errors=False,
)
_MAX_PROBLEM_CHARACTERS = 300
_CHECKS, _BEGUN = "\1", "\0"  # no JSON holds these: checks \1 source \0 begun token ids
# Sets of tokens that a mask takes whole where it can. llguidance's own leave the last characters of
# a string with `maxLength` to be tried token by token.
_PLAIN = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [
    r"[\x20\x0A\x0D\x09]+",
    *(f"{_PLAIN}{{1,{length}}}" for length in (*range(1, 11), 12, 16, 30)),
    f"{_PLAIN}+",
]


def load_tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    source, eos_ids = vocabulary.tokenizer_json, vocabulary.eos_ids or None
    try:
        return LLTokenizer(source, n_vocab=vocabulary.size, eos_token=eos_ids, slices=_SLICES)
    except ValueError:  # the tokenizer may have tokens that the model lacks
        return LLTokenizer(source, eos_token=eos_ids, slices=_SLICES)


def new_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Compiles without the GIL. A matcher never raises: ask `problem_of`."""
    source, _, begun = grammar.rpartition(_CHECKS)[2].partition(_BEGUN)
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
    if begun:
        matcher.consume_tokens([*map(int, begun.split())])
    return matcher


def after_tokens(grammar: str, token_ids: list[int]) -> str:
    """A grammar whose matchers start past these tokens."""
    return grammar + _BEGUN + " ".join(map(str, token_ids))


def with_checks(grammar: str, schemas: dict[str, Schema]) -> str:
    """A grammar that admits too much: each value that it captures must suit that name's schema."""
    return json.dumps(schemas) + _CHECKS + grammar if schemas else grammar


def checks_of(grammar: str) -> dict[str, Schema]:
    schemas: dict[str, Schema] = json.loads(grammar.rpartition(_CHECKS)[0] or "{}")
    return schemas


def problem_of(matcher: LLMatcher) -> str | None:
    if not matcher.is_error():
        return None
    error = matcher.get_error().removesuffix("<non-verbose/>")
    if error.startswith("NoExtension"):
        return "is unsatisfiable: no text can continue it"
    if "ff_tokens" in error:
        return TOO_MUCH_FORCED
    if "forced bytes" in error:
        return "forces text that this tokenizer cannot spell"
    # A syntax error quotes the translated source, which the user never wrote, and at any length.
    error = re.sub(r'^at .*?: invalid regex ".*" \(in regex\): ', "", error)
    lines = [line.strip() for line in error.splitlines() if not line.startswith(" ")]
    return " ".join(lines)[:_MAX_PROBLEM_CHARACTERS].strip()

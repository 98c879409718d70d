"""The process that vets grammars, with no engine around it."""

import json
import re
import subprocess
import sys
from contextlib import closing

import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers

from sapwood.engine.inputs.grammars import Grammars
from sapwood.grammar.constraint import Constraint
from sapwood.grammar.matchers import load_tokenizer, new_matcher, problem_of
from sapwood.protocol.errors import RequestError, StartupError
from tests.server.running import environment, status_of, wait_until
from tests.text import samples
from tests.text.test_vocabularies import LLAMA, load, train


def grammars_for(tokenizer, whitespace_pattern=None):
    size = tokenizer._backend.get_vocab_size()
    return closing(Grammars(tokenizer, size, tokenizer.eos_ids, whitespace_pattern))


def matcher_for(grammars, kind, text):
    grammar = grammars.compile(Constraint(kind, text))
    return new_matcher(load_tokenizer(grammars.vocabulary), grammar)


def meddling(_folder):
    """It normalises as Qwen's does, adds a space, and has a tag that is not special."""
    backend = tokenizers.Tokenizer.from_str(samples.byte_level().to_str())
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    backend.add_tokens(["<think>"])
    return samples.wrapped(backend)


def sentencepiece(**options):
    def make(folder):
        train(folder, **options)
        return load(folder)

    return make


@pytest.mark.parametrize(
    "make",
    [meddling, sentencepiece(**LLAMA), sentencepiece(model_type="unigram", byte_fallback=True)],
    ids=["byte-level", "bpe", "unigram"],
)
def test_forced_text_is_spelled_exactly(tmp_path, make):
    tokenizer, token_ids = make(tmp_path), []
    regex = "<think>self: [a-z]  two\n森 ﬁ e\u0301 [xy]</s> end "
    with grammars_for(tokenizer) as grammars:
        matcher = matcher_for(grammars, "regex", regex)
    while not matcher.is_stopped():
        step = matcher.compute_ff_tokens() or [matcher.compute_logit_bias().index(200)]
        matcher.consume_tokens(step)
        token_ids += step
    assert problem_of(matcher) is None
    assert re.fullmatch(regex, tokenizer.join_bytes(token_ids, skip_special_tokens=True).decode())


def test_text_that_the_tokenizer_lacks_is_refused(tmp_path):
    tokenizer = sentencepiece(model_type="unigram")(tmp_path)
    with grammars_for(tokenizer) as grammars, pytest.raises(RequestError, match="cannot spell"):
        grammars.compile(Constraint("regex", "森 self"))


def test_a_whitespace_pattern_admits_only_jsons_whitespace():
    tokenizer = samples.wrapped(samples.byte_level())
    with grammars_for(tokenizer, r"\s{,2}") as grammars:
        matcher = matcher_for(grammars, "json_schema", json.dumps({"type": "array"}))
    gaps = ["", " \n", "   ", "\f", "\xa0"]
    found = tokenizer.encode([f"[{gap}1]" for gap in gaps])
    admitted = [matcher.validate_tokens(ids) == len(ids) for ids in found]
    assert admitted == [True, True, False, False, False]


@pytest.mark.parametrize(("pattern", "cause"), [("(", "unclosed"), (" *a?", "nothing but")])
def test_a_bad_whitespace_pattern_stops_the_start(pattern, cause):
    with pytest.raises(StartupError, match=f"^--constrained-json-whitespace-pattern: .*{cause}"):
        grammars_for(samples.wrapped(samples.byte_level()), pattern)


KILLED = """
import os
from sapwood.engine.inputs.grammars import Constraint, Grammars
from tests.text import samples

grammars = Grammars(samples.wrapped(samples.byte_level()), 320, frozenset({2}), None)
grammars.compile(Constraint("regex", "a"))
waiting = grammars._connect("regex")
print(grammars._vetter[0].pid, flush=True)
os.kill(os.getpid(), 9)
"""


def test_no_vetting_process_outlives_a_killed_engine(pytestconfig):
    # This returns only once all that hold the pipe have gone, the vetter's children too.
    output = subprocess.run(
        [sys.executable, "-c", KILLED],
        stdout=subprocess.PIPE,
        cwd=pytestconfig.rootpath,
        env=environment(),
        timeout=120,
    ).stdout
    wait_until(lambda: status_of(int(output)) is None)

"""Puts the same work to engines of different sizes."""

import pytest

import sapwood
from tests.models.driving import random_ids, their_logits

GREEDY = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
LONG = {"max_new_tokens": 6000, "ignore_eos": True}
PROMPT = random_ids(100)
# In chunks, with shared pages and a copied one.
PROMPTS = [PROMPT, [*PROMPT[:70], *random_ids(9, seed=1)], [*PROMPT[:80], 5], [7]]
SMALL = {"device": "cpu", "dtype": "float32", "max_total_tokens": 8192, "chunked_prefill_size": 32}


def start(folder, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        return sapwood.Engine(str(folder), **SMALL | settings)


def ask(engine, **fields):
    """One prompt, scored, and then others that find it in the cache."""
    first = engine.generate(None, GREEDY, PROMPT, return_logprob=True, logprob_start_len=0)
    return [first, *engine.generate(None, GREEDY, PROMPTS, return_logprob=True, **fields)]


def assert_same(replies, expected, tolerance=2e-4):
    def logprobs(reply):
        meta = reply["meta_info"]
        entries = meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]
        return [entry[0] for entry in entries]

    assert [each["output_ids"] for each in replies] == [each["output_ids"] for each in expected]
    for ours, theirs in zip(replies, expected, strict=True):
        assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=tolerance)


def assert_as_transformers(replies, folder, tolerance=2e-4):
    """For those of `ask`."""
    for prompt, reply in zip([PROMPT, *PROMPTS], replies, strict=True):
        logits = their_logits(folder, prompt + reply["output_ids"][:-1])[len(prompt) - 1 :]
        assert reply["output_ids"] == logits.argmax(1).tolist()
        ours = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        assert ours == pytest.approx(logits.log_softmax(1).amax(1).tolist(), abs=tolerance)


def children_of(engine):
    return engine._core.supervisor.replicas[0].process.children

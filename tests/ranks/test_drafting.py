"""Rank 0 alone samples, so the others must learn from it how far each sequence has come."""

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.heads.making import eagle3_head
from tests.ranks.asking import PROMPTS, assert_same, start

# The noise, which the head shares, decides among three tokens. So it is mostly right.
NOISY = {"temperature": 7, "logit_bias": dict.fromkeys([11, 12, 13], 100), "top_k": 3}


@pytest.mark.long
def test_a_head_drafts_on_two_ranks(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", num_hidden_layers=8)
    eagle3_head(tmp_path / "head", folder, num_logits=250)
    params = [
        NOISY | {"max_new_tokens": 60, "sampling_seed": seed, "presence_penalty": seed / 2}
        for seed in range(2)
    ]

    def ask(**settings):
        with start(folder, skip_tokenizer_init=True, **settings) as engine:
            replies = engine.generate(None, params, PROMPTS[:2], return_logprob=True)
            return replies, engine._core.load()

    replies, load = ask(tp_size=2, speculative_draft_model_path=str(tmp_path / "head"))
    assert_same(replies, ask(speculative_algorithm="none")[0])
    assert 20 < load.num_head_tokens_accepted < load.num_head_tokens_tried

import math

import pytest


@pytest.fixture
def engine(start_engine):
    with start_engine() as engine:
        yield engine


def test_scores_are_the_probabilities_that_generate_reports(engine):
    (scores,) = engine.score([5, 6], [[7]], label_token_ids=[9, 8])
    reply = engine.generate(
        input_ids=[5, 6, 7],
        sampling_params={"max_new_tokens": 1, "temperature": 0},
        return_logprob=True,
        token_ids_logprob=[9, 8],
    )
    (entries,) = reply["meta_info"]["output_token_ids_logprobs"]
    assert scores == pytest.approx([math.exp(logprob) for logprob, _, _ in entries], 1e-3)
    with pytest.raises(ValueError, match="items"):
        engine.score([5], ["oak"], [9])

import pytest

import sapwood as sgl
from sapwood.lang.backend.scoring import choose
from sapwood.lang.choices import ChoicesDecision, ChoicesSamplingMethod


def decide(method, prompt, rows, alone=None):
    """`rows` maps each choice to the (token id, logprob) of the prompt and it together."""

    def entries(row, start):
        if start > len(row):
            raise ValueError("logprob_start_len: is past the prompt's end")
        return [[logprob if i else None, id, None] for i, (id, logprob) in enumerate(row[start:])]

    return choose(
        [*rows],
        method,
        len(prompt),
        score_endings=lambda texts, start: [entries(rows.get(t, prompt), start) for t in texts],
        score_ids=lambda _: [entries(row, 0) for row in alone],
    )


PROMPT = [(1, -9.0)] * 20


def test_the_three_methods():
    rows = {
        "steady": [*PROMPT, (2, -2.0), (3, 0.0), (4, 0.0)],
        "eager": [*PROMPT, (5, -1.0), (6, -3.0)],
        "rare": [*PROMPT, (7, -3.0), (8, -1.0)],
    }
    mean = decide(sgl.token_length_normalized, PROMPT, rows)
    assert mean.decision == "steady"
    assert mean.meta_info["normalized_prompt_logprobs"] == pytest.approx([-2 / 3, -2, -2])

    greedy = decide(sgl.greedy_token_selection, PROMPT, rows)
    assert greedy.decision == "eager"
    assert greedy.meta_info["greedy_logprob_matrix"][1] == [-1, -3, -2]

    alone = [[(2, 0), (3, -1.0), (4, -1.0)], [(5, 0), (6, -1.0)], [(7, 0), (8, -8.0)]]
    gain = decide(sgl.unconditional_likelihood_normalized, PROMPT, rows, alone)
    assert gain.decision == "rare"
    assert gain.meta_info["normalized_unconditional_prompt_logprobs"] == pytest.approx([0, -1.5, 2])


def test_shared_tokens_are_equal_whatever_the_rounding():
    rows = {"a": [*PROMPT, (2, -1.0), (3, -5.0)], "b": [*PROMPT, (2, -1.0001), (4, -2.0)]}
    assert decide(sgl.greedy_token_selection, PROMPT, rows).decision == "b"


def test_a_tie_goes_to_the_earliest():
    rows = {"a": [*PROMPT, (2, -1.0)], "b": [*PROMPT, (3, -1.0)]}
    for method in sgl.token_length_normalized, sgl.greedy_token_selection:
        assert decide(method, PROMPT, rows).decision == "a"


@pytest.mark.parametrize("num_merged", range(20))
def test_scoring_starts_where_the_tokens_first_differ(num_merged):
    class Seen(ChoicesSamplingMethod):
        def __call__(self, *, choices, input_token_logprobs, **_):
            return ChoicesDecision(choices[0], {"rows": input_token_logprobs})

    rows = {"merges": [*PROMPT[num_merged:], (2, -1.0)], "repeats": [*PROMPT, (1, -4.0)]}
    assert decide(Seen(), PROMPT, rows).meta_info["rows"] == [[[-1, 2, None]], [[-4, 1, None]]]

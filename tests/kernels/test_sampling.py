import math
import random as pyrandom

import numpy as np
import pytest
import torch

from tests.kernels.harness import DEVICE, HALF, ON_GPU, launcher, random

from sapwood.kernels.cuda.sampling import TritonSample  # isort: skip
from sapwood.kernels.interface import DRAW, NO_TOKEN, SamplerState
from sapwood.kernels.reference.sampling import sample as reference


def make_draws(count, **fields):
    draws = np.zeros(count, DRAW)
    defaults = {"row": np.arange(count), "temperature": 1, "top_p": 1, "repetition_penalty": 1}
    for name, value in (defaults | {"key_low": 5, "key_high": -7} | fields).items():
        draws[name] = value
    return draws


def make_state(num_rows, vocab_size):
    seen = torch.randint(0, 6, (num_rows, vocab_size), dtype=torch.int32, device=DEVICE)
    bias = random(num_rows, vocab_size, dtype=torch.float32)
    bias[:, ::7] = -math.inf
    return SamplerState(seen, bias, torch.full((num_rows,), -5, dtype=torch.int32, device=DEVICE))


@pytest.fixture(params=["reference", "triton"])
def sample(request):
    torch.manual_seed(0)
    return reference if request.param == "reference" else TritonSample(launcher())


@pytest.mark.parametrize(
    ("vocab_size", "num_rows"),
    [(50, 24), (5001, 24), pytest.param(151_936, 200, marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("spread", [0.5, 4])
def test_any_mix_of_settings_draws_the_references_tokens(vocab_size, num_rows, spread):
    torch.manual_seed(0)
    rng = pyrandom.Random(vocab_size)
    choices = {
        "temperature": [0, 1e-6, 0.6, 1, 3],
        "top_k": [0, 0, 1, 5, 40, vocab_size - 1],
        "top_p": [1, 1, 0.9, 0.3, 1e-9],
        "min_p": [0, 0, 0.05, 1],
        "penalized": [0, 1],
        "biased": [0, 1],
        "frequency_penalty": [0, 0.5, -1],
        "presence_penalty": [0, 2],
        "repetition_penalty": [1, 0.5, 2],
        "position": range(100_000),
        "key_low": range(-(2**31), 2**31),
    }
    fields = {name: rng.choices(values, k=num_rows) for name, values in choices.items()}
    draws = make_draws(num_rows, row=rng.sample(range(num_rows), num_rows), **fields)
    for name, off in ("top_k", 0), ("top_p", 1), ("min_p", 0):
        draws[name][draws["temperature"] == 0] = off
    logits = random(num_rows, vocab_size, dtype=HALF, scale=spread)  # 16 bits make many ties
    state = make_state(num_rows, vocab_size)
    for keep_scores in False, True:
        token_ids, scores = TritonSample(launcher())(logits, draws, state, keep_scores)
        assert state.last_token_ids[draws["row"].tolist()].tolist() == token_ids.tolist()
        expected_ids, expected_scores = reference(logits, draws, state, keep_scores)
        assert token_ids.tolist() == expected_ids.tolist()
    torch.testing.assert_close(scores, expected_scores)


@pytest.mark.parametrize(
    ("filters", "num_kept"),
    [
        ({}, 6),
        ({"top_k": 4}, 4),
        ({"top_p": 0.7}, 3),
        ({"min_p": 0.5}, 2),
        ({"top_k": 4, "top_p": 0.83}, 4),
    ],
)
@pytest.mark.parametrize("varied", ["position", "key_low"])
def test_draws_follow_the_filtered_distribution(filters, num_kept, varied):
    probs = torch.tensor([0.4, 0.25, 0.15, 0.1, 0.07, 0.03], device=DEVICE)
    count = 40_000
    draws = make_draws(count, temperature=2, **filters, **{varied: np.arange(count)})
    sample = TritonSample(launcher()) if ON_GPU else reference
    token_ids, _ = sample((2 * probs.log()).repeat(count, 1), draws, make_state(count, 6), False)
    counts = token_ids.bincount(minlength=6)
    expected = count * probs[:num_kept] / probs[:num_kept].sum()
    assert not counts[num_kept:].any()
    assert ((counts[:num_kept] - expected) ** 2 / expected).sum() < 25  # chi-squared, p > 0.0001


def test_a_long_tail_is_drawn_as_often_as_its_mass():
    """Coarse noise would favour or starve very unlikely tokens, of which there are very many."""
    count, vocab_size = 400, 50_000
    logits = torch.full((count, vocab_size), -math.log(vocab_size - 1), device=DEVICE)
    logits[:, 0] = 0
    draws = make_draws(count, row=0, position=np.arange(count))
    sample = TritonSample(launcher()) if ON_GPU else reference
    token_ids, _ = sample(logits, draws, make_state(1, vocab_size), False)
    assert abs((token_ids > 0).sum() - count / 2) < 4 * math.sqrt(count / 4)
    assert len(token_ids.unique()) > (token_ids > 0).sum() - 4


def test_a_row_without_finite_scores_fails_alone(sample):
    logits = random(6, 300, dtype=torch.float32)
    logits[0, 7] = logits[1, 299] = math.nan
    logits[2, 5], logits[3], logits[4, 9], logits[5, 11] = math.inf, -math.inf, 90, 90
    draws = make_draws(6, temperature=[0, 1, 1, 1, 1, 0], top_p=[1, 0.5, 0.5, 0.5, 0.5, 1])
    state = make_state(6, 300)
    token_ids, _ = sample(logits, draws, state, False)
    assert token_ids.tolist() == [NO_TOKEN] * 4 + [9, 11]
    assert all(0 <= token_id < 300 for token_id in state.last_token_ids.tolist())


@pytest.mark.gpu
def test_flashinfers_filters_keep_the_same_tokens():
    pytest.importorskip("flashinfer")
    from sapwood.kernels.flashinfer import sample

    torch.manual_seed(0)
    filters = {"top_k": [0, 5, 40, 0], "top_p": [0.8, 1, 0.5, 1], "min_p": [0, 0, 0, 0.1]}
    draws = make_draws(64, position=range(64), **{name: 16 * v for name, v in filters.items()})
    arguments = random(64, 5000, dtype=torch.float32, scale=2), draws, make_state(64, 5000), False
    assert sample(*arguments)[0].tolist() == reference(*arguments)[0].tolist()

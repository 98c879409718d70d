import random

import numpy as np
import pytest
import torch

pytest.importorskip("sapwood.kernels.cpu._native")

from sapwood.kernels.cpu.sampling import CpuSample
from sapwood.kernels.interface import DRAW, NO_TOKEN, SamplerState
from sapwood.kernels.reference.sampling import sample


def random_draws(count):
    rng, draws = random.Random(count), np.zeros(count, DRAW)
    for index, row in enumerate(rng.sample(range(count), count)):
        temperature = rng.choice([0, 0.5, 1, 2])
        top_k, top_p, min_p = (
            rng.choice(values) if temperature else values[0]
            for values in ([0, 0, 1, 7], [1, 1, 0.9, 0.3, 1e-6], [0, 0, 0.1, 1])
        )
        keys = [rng.randrange(-(2**31), 2**31) for _ in range(2)]
        switches = [rng.random() < 0.4 for _ in range(2)]
        draws[index] = (
            *(row, rng.randrange(10**5), *keys, top_k, *switches),
            *(temperature, top_p, min_p, 0.25, -0.5, 2),
        )
    return draws


def random_state(num_rows, vocab_size):
    seen = torch.randint(6, (num_rows, vocab_size), dtype=torch.int32)
    bias = torch.randint(-2, 3, seen.shape).float()
    bias[:, 1] = -torch.inf
    return SamplerState(seen, bias, torch.zeros(num_rows, dtype=torch.int32))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("vocab_size", [3, 64, 1031])
def test_draws_are_the_references(kernels, vocab_size, tied):
    logits, draws = 2 * torch.randn(300, vocab_size), random_draws(300)
    logits = logits.round() if tied else logits
    state = random_state(*logits.shape)
    expected_ids, expected_scores = sample(logits, draws, state, True)
    state.last_token_ids.fill_(-1)
    ids, scores = CpuSample(kernels)(logits, draws, state, True)
    assert ids.tolist() == expected_ids.tolist() == state.last_token_ids[draws["row"]].tolist()
    torch.testing.assert_close(scores, expected_scores)


@pytest.mark.parametrize("setting", [None, "temperature", "penalized", "biased"])
def test_the_logits_are_left_as_they_are(kernels, setting):
    logits, state, draws = torch.randn(4, 37), random_state(4, 37), np.zeros(4, DRAW)
    draws["row"], draws["top_p"], draws["repetition_penalty"] = range(4), 1, 2
    if setting:
        draws[setting][2] = 2 if setting == "temperature" else 1
    given = logits.clone()
    drawn = CpuSample(kernels)(given, draws, state, True)
    torch.testing.assert_close(drawn, sample(logits, draws, state, True))
    assert torch.equal(given, logits)


def test_faulty_scores_draw_no_token_and_leave_a_valid_id(kernels):
    logits, state = torch.randn(60, 37), random_state(60, 37)
    logits[:20, 36], logits[20:40, 2], logits[40:] = torch.nan, torch.inf, -torch.inf
    ids, scores = CpuSample(kernels)(logits, random_draws(60), state, False)
    assert ids.tolist() == [NO_TOKEN] * 60 and scores is None
    assert state.last_token_ids.tolist() == [0] * 60

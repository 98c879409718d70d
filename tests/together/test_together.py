"""Random sets of features under random traffic. Every reply must be the naive decoder's.

SAPWOOD_TEST_SEEDS, as in "100:400", chooses other long cases.
"""

import os
from functools import partial
from itertools import combinations

import pytest

from tests.together.cases import FEATURES, TRAITS, all_pairs, draw_case, is_possible, make_case
from tests.together.trial import run_case


def everything(seed, traits, *, but=(), scheme=None):
    """All that goes with such a model. Overlap yields to ranks where a machine cannot do both."""
    features = list(traits)
    for feature in sorted(set(FEATURES) - set(TRAITS) - set(but), reverse=True):
        features += [feature] if is_possible([*features, feature]) else []
    return make_case(seed, features, scheme)


_ONE_RANK, _INT8 = ["two ranks"], {"torchao_config": "int8wo"}
_INT4 = {"torchao_config": "int4wo-32", "kv_cache_dtype": "fp8_e4m3"}
QUICK = [
    everything(1, ["images", "sliding window"], but=_ONE_RANK, scheme=_INT8),
    everything(9, ["latent attention", "experts"], but=_ONE_RANK, scheme=_INT4),
    make_case(3, ["sliding window", "experts", "prefix cache", "chunking", "logprobs"]),
    everything(13, ["images", "states"], but=_ONE_RANK, scheme=_INT8),
    make_case(8, ["states", "experts", "prefix cache", "chunking", "speculation", "logprobs"]),
]
RANKS = [
    everything(5, ["images", "sliding window"], scheme=_INT4),
    everything(6, ["latent attention", "experts"], but=["deterministic", "quantisation"]),
    everything(11, ["states", "experts"], but=["deterministic", "quantisation"]),
]
GEMMA4 = [  # by their seeds
    everything(14, ["sliding window"], but=_ONE_RANK, scheme=_INT8),
    everything(17, ["sliding window", "experts"], but=_ONE_RANK, scheme=_INT4),
    everything(20, ["sliding window"], but=["deterministic", "quantisation"]),
    everything(23, ["sliding window", "experts"], but=["deterministic", "quantisation"]),
]
SEEDS = range(*map(int, os.environ.get("SAPWOOD_TEST_SEEDS", "0:60").split(":")))
QUICK_SEEDS = 1, 3, 4
long = partial(pytest.param, marks=pytest.mark.long)


def pairs_in(cases):
    return {pair for case in cases for pair in combinations(filter(case.__contains__, FEATURES), 2)}


def test_the_fixed_cases_hold_every_pair_that_this_machine_can_run():
    assert pairs_in(QUICK) == {pair for pair in all_pairs() if "two ranks" not in pair}
    assert pairs_in(QUICK + RANKS) == set(all_pairs())


@pytest.mark.parametrize("case", QUICK, ids=lambda case: case.seed)
def test_everything_at_once(shelf, case):
    run_case(case, shelf)


@pytest.mark.parametrize(
    "case", [long(RANKS[0]), RANKS[1], long(RANKS[2])], ids=lambda case: case.seed
)
def test_everything_at_once_on_two_ranks(shelf, case):
    run_case(case, shelf, min_waves=6)


@pytest.mark.long
@pytest.mark.parametrize("case", GEMMA4, ids=lambda case: case.seed)
def test_everything_at_once_on_gemma_4(shelf, case):
    assert "gemma4" in (shelf.model_of(case, case.seed).folder / "config.json").read_text()
    run_case(case, shelf, min_waves=6 if "two ranks" in case else 2)


@pytest.mark.parametrize("seed", [x if x in QUICK_SEEDS else long(x) for x in SEEDS])
def test_a_random_set(shelf, seed, record_property):
    for name, count in run_case(draw_case(seed), shelf).items():
        record_property(name, count)

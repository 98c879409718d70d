"""The features, and how a seed draws a set of them."""

import random
from itertools import combinations
from typing import NamedTuple

import torch

TRAITS = "images", "sliding window", "latent attention", "experts", "states"  # of the model
FEATURES = (
    *("prefix cache", "chunking", "preemption", "overlap", "graphs", "speculation", "adapters"),
    *("draft head", "quantisation", "two ranks", "deterministic", "tiers"),
    *TRAITS,
    *("grammar", "jump-forward", "logprobs", "penalties", "n", "stops", "continuations", "aborts"),
)
# No family that Sapwood loads has both.
NO_SUCH_MODEL = [
    {"images", "latent attention"},
    {"images", "experts"},
    {"sliding window", "latent attention"},
    {"states", "latent attention"},
    {"states", "sliding window"},
]
HAS_GPU = torch.cuda.is_available()
# What this machine cannot do. Only a worker in this process can be made to overlap on a CPU.
BEYOND_MACHINE = [] if HAS_GPU else [{"graphs"}, {"overlap", "two ranks"}]

_SCHEMES = [
    *({"torchao_config": name} for name in ("int8wo", "int4wo-32", "fp8wo", "int8dq")),
    {"quantization": "fp8"},
    {"kv_cache_dtype": "fp8_e4m3"},
    {"torchao_config": "int4wo-32", "kv_cache_dtype": "fp8_e5m2"},
]


class Case(NamedTuple):
    seed: int
    features: frozenset[str]
    scheme: dict[str, str]  # the settings of its quantisation

    def __contains__(self, feature):
        return feature in self.features

    def __str__(self):
        names = [each for each in FEATURES if each in self]
        return f"{self.seed}: {', '.join([*names, *self.scheme.values()])}"

    @property
    def weight_scheme(self):
        return self.scheme.get("torchao_config") or self.scheme.get("quantization")

    @property
    def is_rough(self):
        """Whether transformers, given the same weights, can only come near it."""
        scheme = self.weight_scheme
        rounds_to_8_bits = scheme in ("int8dq", "fp8") or "kv_cache_dtype" in self.scheme
        has_scales_by_rank = "two ranks" in self and scheme in ("int8wo", "fp8wo")
        # A CPU rounds int4's activations too. Under any scheme it rounds some to 16 bits, which
        # now and then sends a token to another expert, and costs tiny Qwen3.5 up to 0.003.
        is_touchy = "experts" in self or "states" in self
        rounds_on_cpu = scheme == "int4wo-32" or (scheme is not None and is_touchy)
        return rounds_to_8_bits or has_scales_by_rank or (rounds_on_cpu and not HAS_GPU)


def is_possible(features):
    return not any(each <= set(features) for each in NO_SUCH_MODEL + BEYOND_MACHINE)


def all_pairs(features=FEATURES):
    return [pair for pair in combinations(features, 2) if is_possible(pair)]


def make_case(seed, features, scheme=None):
    features = {*features, *(["grammar"] if "jump-forward" in features else [])}
    features |= {"speculation"} if "draft head" in features else set()
    features |= {"prefix cache"} if "tiers" in features else set()
    if "quantisation" in features:
        scheme = scheme or random.Random(seed).choice(_SCHEMES)
    case = Case(seed, frozenset(features), scheme or {})
    # Its exact judge is then a plain engine, whose bits it must match.
    return case._replace(features=case.features | {"deterministic"}) if case.is_rough else case


def draw_case(seed):
    """A pair, a few features or most of them. Two ranks start slowly, so they come up less."""
    rng, features = random.Random(seed), []
    size = rng.choice([2, 4, 8, 12, len(FEATURES)])
    for feature in rng.sample(FEATURES, len(FEATURES)):
        is_spared = feature == "two ranks" and rng.random() < 0.75
        if len(features) < size and is_possible([*features, feature]) and not is_spared:
            features.append(feature)
    return make_case(seed, features)

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sapwood.kernels.interface import Batch
from sapwood.kernels.reference.ops import ReferenceOps
from tests.checkpoints import tiny_checkpoint
from tests.models.driving import (
    Sequences,
    assert_matches_transformers,
    assert_same_logits,
    edit_json,
    load,
    our_logits,
    random_ids,
    their_logits,
    weights_of,
)

WINDOWED = {"use_sliding_window": True, "sliding_window": 7}
FIRST_SLIDES = ["sliding_attention", "full_attention"]
VARIANTS = {
    "llama": ("llama", {}),
    "llama with attention biases": ("llama", {"attention_bias": True}),
    "llama with MLP biases": ("llama", {"mlp_bias": True}),
    "llama with wide heads": ("llama", {"head_dim": 32, "num_key_value_heads": 1}),
    "llama with a large epsilon": ("llama", {"rms_norm_eps": 0.1, "num_key_value_heads": 4}),
    "llama tied": ("llama", {"tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral with a window": ("mistral", {"sliding_window": 7}),
    "qwen2": ("qwen2", {}),
    "qwen2 with later windows": ("qwen2", WINDOWED | {"max_window_layers": 1}),
    "qwen2 with layer types": ("qwen2", WINDOWED | {"layer_types": FIRST_SLIDES}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3 with biases": ("qwen3", {"attention_bias": True}),
    "qwen3 with layer types": ("qwen3", WINDOWED | {"layer_types": FIRST_SLIDES}),
}


@pytest.mark.parametrize(("family", "fields"), VARIANTS.values(), ids=VARIANTS)
def test_logits_and_size_match_transformers(tmp_path, family, fields):
    folder = tiny_checkpoint(tmp_path, family, **fields)
    assert_matches_transformers(folder, prompt_len=36)
    model = load(folder)
    assert model.config.num_parameters == sum(x.numel() for x in weights_of(model).values())


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"sliding_window": 7, "layer_types": FIRST_SLIDES}),
        ("qwen2", WINDOWED | {"max_window_layers": 1, "layer_types": None}),
        ("qwen3", {"sliding_window": 7, "max_window_layers": 0, "layer_types": None}),
        ("llama", {"architectures": ["TorchNativeLlamaForCausalLM"]}),
    ],
)
def test_configs_that_transformers_reads_but_does_not_write(tmp_path, family, changes):
    edit_json(tiny_checkpoint(tmp_path, family) / "config.json", **changes)
    assert_matches_transformers(tmp_path)


def test_real_weights_match_transformers(smollm):
    token_ids = random_ids(24)
    assert_same_logits(
        our_logits(load(smollm), token_ids, chunk_size=24).log_softmax(1),
        their_logits(smollm, token_ids).log_softmax(1),
    )


def test_only_the_wanted_rows_come_out_but_all_are_stored(tmp_path):
    model = load(tiny_checkpoint(tmp_path, "qwen3"))
    first, second = random_ids(20, seed=1), random_ids(9, seed=2)
    sequences = Sequences(model, [20, 9])

    assert sequences.step(first[:15], second[:3], outputs=[]).shape == (0, 256)
    logits = sequences.step(first[15:], second[3:], outputs=[10, 4, 0])
    expected = [our_logits(model, second)[8], *our_logits(model, first)[[19, 15]]]
    assert_same_logits(logits, torch.stack(expected))


class CountCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function.__name__] += 1
        return function(*args, **kwargs or {})


class IdleOps(ReferenceOps):
    def linear(self, x, *args, **options):
        return x

    rope_and_store = linear


def test_the_backend_does_all_the_work_but_two_lookups(tmp_path):
    model = load(tiny_checkpoint(tmp_path, "qwen3"), ops=IdleOps())
    ids = torch.zeros(3, dtype=torch.int32)
    batch = Batch(ids, ids, ids, ids, [None, None], attend=IdleOps().linear)
    with CountCalls() as calls:
        model.logits(model.forward(batch))
    assert calls.counts == {"index_select.default": 2}

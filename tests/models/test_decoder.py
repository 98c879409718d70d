import os
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoTokenizer

from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.models.batch import Batch, PagedLayer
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
)
from tests.models.variants import FIRST_SLIDES, WINDOWED


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"sliding_window": 7, "layer_types": FIRST_SLIDES}),
        ("qwen2", WINDOWED | {"max_window_layers": 1, "layer_types": None}),
        ("qwen3", {"sliding_window": 7, "max_window_layers": 0, "layer_types": None}),
        ("gemma2", {"sliding_window": 7, "layer_types": None}),
        (
            "gemma3_text",
            {"sliding_window": 7, "layer_types": None, "sliding_window_pattern": 2}
            | {"rope_parameters": None, "rope_theta": 900, "rope_local_base_freq": 30}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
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


def test_real_gpt2_matches_transformers():
    """Its checkpoint is older than transformers' own way of saving one."""
    name = os.environ.get("SAPWOOD_TEST_GPT2", "openai-community/gpt2")
    token_ids = AutoTokenizer.from_pretrained(name).encode("The sapwood of a tree carries water up")
    torch.testing.assert_close(
        our_logits(load(name), token_ids, chunk_size=5).log_softmax(1),
        their_logits(name, token_ids).log_softmax(1),
        atol=5e-4,
        rtol=0,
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
    batch = Batch(
        ids, ids, ids, ids, dict.fromkeys((0, 1), PagedLayer(None, ids, IdleOps().linear)), {}
    )
    with CountCalls() as calls:
        model.logits(model.forward(batch))
    assert calls.counts == {"index_select.default": 2}

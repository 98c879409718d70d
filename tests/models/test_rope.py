import itertools

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from sapwood.models.config import read_config
from sapwood.models.rope import read_rope
from sapwood.protocol.settings import ModelSettings
from tests.checkpoints import tiny_checkpoint
from tests.models.driving import (
    CPU,
    Sequences,
    assert_matches_transformers,
    assert_same_logits,
    edit_json,
    load,
    our_logits,
    random_ids,
    their_logits,
)

LIMIT = 24  # the length past which dynamic and longrope change
TRAINED = {"original_max_position_embeddings": LIMIT}
YARN = {"rope_type": "yarn", "factor": 4.0} | TRAINED
LONGROPE = TRAINED | {
    "rope_type": "longrope",
    "short_factor": [1 + 0.1 * pair for pair in range(8)],
    "long_factor": [1.5 + pair for pair in range(8)],
}
SCALINGS = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 3.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 3}
    | TRAINED,
    "yarn": YARN,
    "yarn with betas": YARN | {"beta_fast": 3.0, "beta_slow": 0.2, "truncate": False},
    "yarn with mscale": YARN | {"mscale": 1.2, "mscale_all_dim": 0.5},
    "yarn with an attention factor": YARN | {"attention_factor": 0.8},
    "yarn from the stated length": {"rope_type": "yarn", "factor": 2.0},
    "longrope": LONGROPE,
    "longrope with a factor": LONGROPE | {"factor": 9.0},
    "longrope with an attention factor": LONGROPE | {"attention_factor": 1.3},
}


def scaled_checkpoint(folder, name):
    return tiny_checkpoint(
        folder,
        max_position_embeddings=LIMIT if name == "dynamic" else 4 * LIMIT,
        rope_parameters=SCALINGS[name] | {"rope_theta": 500.0},
    )


def test_yarns_attn_factor_can_undo_its_amplitude(tmp_path):
    """As DeepSeek-R1-0528-Qwen3-8B's does."""
    folder, token_ids = scaled_checkpoint(tmp_path, "yarn"), random_ids(40)
    edit_json(folder / "config.json", rope_parameters=YARN | {"attention_factor": 1.0})
    expected = their_logits(folder, token_ids)
    edit_json(folder / "config.json", rope_parameters=YARN | {"attn_factor": 0.8782488562869419})
    assert_same_logits(our_logits(load(folder), token_ids), expected)


@pytest.mark.parametrize("name", SCALINGS)
def test_each_scaling_matches_transformers_in_every_spelling(tmp_path, name):
    folder = scaled_checkpoint(tmp_path, name)
    token_ids = random_ids(40)
    nested = our_logits(load(folder), token_ids)
    assert_same_logits(nested, their_logits(folder, token_ids))

    scaling = dict(SCALINGS[name])
    rope_type = scaling.pop("rope_type")
    for key in ("rope_type", "type"):
        edit_json(
            folder / "config.json",
            drop=["rope_parameters"],
            rope_theta=500,
            rope_scaling=scaling | {key: rope_type},
        )
        assert torch.equal(our_logits(load(folder), token_ids), nested)


def test_the_trained_length_may_stand_outside_the_scaling(tmp_path):
    folder = scaled_checkpoint(tmp_path, "longrope")
    scaling = {key: LONGROPE[key] for key in LONGROPE.keys() - TRAINED}
    edit_json(folder / "config.json", drop=["rope_parameters"], rope_scaling=scaling, **TRAINED)
    assert_matches_transformers(folder)


@pytest.mark.parametrize("prompt_len", [LIMIT - 4, LIMIT, LIMIT + 1, LIMIT + 6])
def test_generating_across_the_threshold_of_dynamic_scaling(tmp_path, prompt_len):
    assert_matches_transformers(scaled_checkpoint(tmp_path, "dynamic"), LIMIT + 10, prompt_len)


@pytest.mark.parametrize("name", ["dynamic", "longrope"])
def test_a_long_neighbour_changes_nothing(tmp_path, name):
    model = load(scaled_checkpoint(tmp_path, name))
    short, long = random_ids(10), random_ids(40)
    together = Sequences(model, [10, 40]).step(short, long)
    assert_same_logits(together, torch.cat([our_logits(model, short), our_logits(model, long)]))


@pytest.mark.parametrize("name", ["default", "linear", "llama3", "yarn", "dynamic", "longrope"])
def test_cache_keys_are_equal_just_when_rotations_are(name):
    rope = read_rope(SCALINGS[name], 16, LIMIT)
    rotate, positions = rope.prepare(4 * LIMIT, CPU), torch.arange(8, dtype=torch.int32)
    assert rope.cache_key(LIMIT) == 0
    for lengths in itertools.combinations([8, LIMIT, LIMIT + 1, LIMIT + 2, 3 * LIMIT], 2):
        first, second = (rotate(positions, torch.full_like(positions, n)) for n in lengths)
        same_key = rope.cache_key(lengths[0]) == rope.cache_key(lengths[1])
        assert same_key == torch.equal(first, second)


@pytest.mark.parametrize("name", SCALINGS)
def test_rotating_never_reads_a_value_on_the_host(name):
    """Tensors on the meta device have no values, so a read would raise."""
    meta = torch.device("meta")
    positions = torch.zeros(5, dtype=torch.int32, device=meta)
    rotation = read_rope(SCALINGS[name], 16, LIMIT).prepare(64, meta)(positions, positions)
    assert (rotation.shape, rotation.dtype) == ((5, 16), torch.float32)


def test_each_section_of_pairs_follows_its_own_axis():
    plain = read_rope({}, 16, LIMIT).prepare(64, CPU)
    rotate = read_rope({"rope_type": "mrope", "mrope_section": [1, 3, 4]}, 16, LIMIT).prepare(
        64, CPU
    )
    positions = torch.randperm(15, dtype=torch.int32).view(3, 5)
    time, row, column = (plain(axis, None).view(5, 2, 8) for axis in positions)
    expected = torch.cat([time[..., :1], row[..., 1:4], column[..., 4:]], dim=2).flatten(1)
    assert torch.equal(rotate(positions, None), expected)
    assert torch.equal(rotate(positions[0], None), time.flatten(1))


@pytest.mark.parametrize("shape", ["llama-3.1-8b", "qwen3-0.6b"])
def test_the_far_end_of_a_real_context(pytestconfig, shape):
    folder = pytestconfig.rootpath / "benchmarks" / "shapes" / shape
    config = read_config(ModelSettings(folder))
    positions = torch.arange(config.context_length - 64, config.context_length)
    theirs = LlamaRotaryEmbedding(AutoConfig.from_pretrained(folder))
    cos, sin = theirs(torch.zeros(1), positions[None])
    ours = config.rope.prepare(config.context_length, CPU)(positions, positions)
    expected = torch.cat([cos[0, :, :64], sin[0, :, :64]], dim=1)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)

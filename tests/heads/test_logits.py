"""A head that is wired wrongly only makes answers slow, so its logits are compared."""

import json
from dataclasses import replace

import pytest
import torch

from tests.checkpoints import tiny_checkpoint
from tests.heads.drafting import (
    batches,
    load_with_head,
    our_drafts,
    their_eagle3_drafts,
    their_mtp_drafts,
)
from tests.heads.making import eagle3_head, with_mtp
from tests.models.driving import assert_same_logits, random_ids
from tests.models.variants import VARIANTS

TOKEN_IDS = random_ids(24)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), num_hidden_layers=8)


def some(quick, others):
    return [*quick, *(pytest.param(each, marks=pytest.mark.long) for each in others)]


@pytest.mark.parametrize(
    "name",
    some(["qwen3_5", "qwen3_next", "deepseek_v3"], ["qwen3_5_moe", "glm4_moe", "glm4_moe_lite"]),
)
def test_mtp_gives_the_logits_of_transformers(tmp_path, name):
    folder, _ = VARIANTS[name](tmp_path)
    theirs = their_mtp_drafts(folder, with_mtp(folder), TOKEN_IDS)
    model = load_with_head(folder)
    for outputs in (None, [20], []):
        assert_same_logits(our_drafts(model, TOKEN_IDS, outputs), theirs)


@pytest.mark.parametrize(
    ("layout", "taps", "fields"),
    [
        ("specforge", None, {}),
        ("specforge", [1, 3, 8], {"bias": True, "attention_bias": True, "num_key_value_heads": 1}),
        ("specforge", None, {"num_logits": None, "fc_norm": True, "norm_output": True}),
        ("speculators", None, {"norm_before_residual": True}),
        ("speculators", [0, 2, 5, 7], {"norm_before_fc": True, "head_dim": 32}),
    ],
)
def test_eagle3_gives_the_logits_of_the_paper(llama, tmp_path, layout, taps, fields):
    oracle = eagle3_head(tmp_path, llama, layout, taps=taps, **fields)
    theirs = their_eagle3_drafts(llama, oracle, TOKEN_IDS, taps or [2, 4, 5])
    model = load_with_head(llama, speculative_draft_model_path=tmp_path)
    for outputs in (None, [20], []):
        assert_same_logits(our_drafts(model, TOKEN_IDS, outputs), theirs)
    token_ids = model.draft_head.token_ids
    assert (torch.arange(256) if token_ids is None else token_ids).equal(oracle.token_ids)


# A scaled residual, layers that read others' keys, windows, states and experts.
@pytest.mark.parametrize(
    "name", some(["granite", "gemma4_small"], ["gpt_oss", "gemma3", "qwen3_5_moe", "deepseek_v3"])
)
def test_eagle3_reads_any_familys_residual(tmp_path, name):
    folder, _ = VARIANTS[name](tmp_path / "model")
    depth = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
    oracle = eagle3_head(tmp_path, folder, taps=(taps := [1, depth - 1, depth]))
    model = load_with_head(folder, speculative_draft_model_path=tmp_path)
    theirs = their_eagle3_drafts(folder, oracle, TOKEN_IDS, taps)
    assert_same_logits(our_drafts(model, TOKEN_IDS, [20]), theirs)


@pytest.mark.parametrize("taps", [[1, 2, 3], [1, 2, 4], [1, 2, 5]])
def test_taps_leave_the_models_own_outputs_alone(tmp_path, taps):
    folder, _ = VARIANTS["gemma4_small"](tmp_path / "model")
    eagle3_head(tmp_path, folder, taps=taps)
    model = load_with_head(folder, speculative_draft_model_path=tmp_path)
    batch = batches(model, len(TOKEN_IDS))(TOKEN_IDS)
    batch = replace(batch, output_indices=batch.token_ids.new_tensor([3, 23]))
    assert_same_logits(model.forward_tapped(batch)[0], model.forward(batch))

"""What publishers' checkpoints have that transformers does not write."""

import pytest
import torch

from sapwood.models.quantized.config import describe
from sapwood.protocol.errors import StartupError
from tests.models.driving import edit_json, load, store, stored
from tests.models.variants import FAMILIES


@pytest.mark.parametrize("family", ["glm4_moe", "glm4_moe_lite"])
def test_glms_draft_layer_is_passed_over(family, tmp_path):
    folder, _ = FAMILIES[family](tmp_path)
    store(folder, stored(folder) | {"model.layers.2.shared_head.norm.weight": torch.ones(64)})
    load(folder)
    with pytest.raises(StartupError, match=r"holds .*shared_head"):
        load(folder, json_model_override_args={"num_nextn_predict_layers": 0})


def test_minimax_states_its_rope_and_its_fp8_in_its_own_words(tmp_path):
    folder, _ = FAMILIES["minimax_m2"](tmp_path)
    expected = load(folder).config.rope
    edit_json(
        folder / "config.json", drop=["rope_parameters", "partial_rotary_factor"], rotary_dim=8
    )
    assert load(folder).config.rope == expected and expected.head_size == 8
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    assert describe(fp8 | {"fmt": "float8_e4m3fn"}) == describe(fp8)

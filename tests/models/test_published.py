"""What publishers' checkpoints have that transformers does not write."""

import json
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModel

from sapwood.models.config import read_config
from sapwood.models.quantized.config import describe
from sapwood.models.quantizer import choose_quantizer
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from tests.checkpoints import tiny_checkpoint
from tests.models.driving import CPU, edit_json, load, store, stored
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


def configured(folder, **config):
    """A family's defaults are a whole model's, so a config needs little else."""
    (folder / "config.json").write_text(json.dumps(config))
    return ModelSettings(folder)


def is_plain(folder, architecture, quantization_config, module, kind="projection"):
    settings = configured(
        folder, architectures=[architecture], quantization_config=quantization_config
    )
    quantizer = choose_quantizer(read_config(settings), settings, CPU, torch.float32)
    return quantizer.scheme_named(module, kind) is None


def test_minimax_states_no_dtype_and_may_state_mixtrals_eos(tmp_path):
    config = read_config(
        configured(tmp_path, architectures=["MiniMaxM2ForCausalLM"], eos_token_id=2)
    )
    assert (config.checkpoint_dtype, config.eos_token_ids) == ("bfloat16", [200020])


def test_gemmas_embeddings_are_scaled_as_in_bfloat16(tmp_path):
    folder = tiny_checkpoint(tmp_path, "gemma3_text", hidden_size=96)
    model = load(folder, dtype=torch.bfloat16)
    batch = SimpleNamespace(token_ids=torch.arange(50), adapter_slots=None, features=None)
    theirs = AutoModel.from_pretrained(folder, dtype=torch.bfloat16).embed_tokens(batch.token_ids)
    assert torch.equal(model._embed(batch), theirs)


def test_too_many_taps_stop_start_up(tmp_path):
    with pytest.raises(StartupError, match=r"<= 16.*conv_L_cache"):
        read_config(configured(tmp_path, architectures=["Lfm2ForCausalLM"], conv_L_cache=17))


def test_qwen3_coder_states_a_shared_expert_of_no_width(tmp_path):
    keys = {"architectures": ["Qwen3MoeForCausalLM"], "shared_expert_intermediate_size": 0}
    assert read_config(configured(tmp_path, **keys)).mixture.shared_width == 0


@pytest.mark.parametrize(
    "pattern",
    [
        r"re:.*\.feed_forward\..*",
        r"re:.*\.(?:mlp|feed_forward)\..*",
        r"re:model[.]layers[.]\d+[.]feed_forward[.]w2$",
        "model.layers.0.feed_forward*",
        "feed_forward",
    ],
)
def test_a_skip_list_names_modules_as_its_checkpoint_does(tmp_path, pattern):
    model = tmp_path, "Lfm2ForCausalLM", {"quant_method": "fp8", "ignore": [pattern]}
    assert is_plain(*model, "model.layers.0.mlp.down_proj")
    assert not is_plain(*model, "model.layers.0.self_attn.o_proj")


def test_gptqs_dynamic_rules_leave_the_embeddings_plain(tmp_path):
    gptq = {"quant_method": "gptq", "bits": 4, "dynamic": {"model.embed_tokens": {}}}
    assert is_plain(tmp_path, "Qwen3ForCausalLM", gptq, "model.embed_tokens", "embedding")


def test_a_conversion_for_mlx_is_recognised(tmp_path):
    keys = {"architectures": ["Qwen3ForCausalLM"], "quantization": {"group_size": 64, "bits": 4}}
    with pytest.raises(StartupError, match=r"converted for MLX.* use the model"):
        read_config(configured(tmp_path, **keys))


def test_an_unknown_architecture_is_named_before_its_quantisation(tmp_path):
    keys = {"model_type": "llama", "quantization_config": {"quant_algo": "MXFP8"}}
    with pytest.raises(StartupError, match="architecture OakForCausalLM is not supported"):
        read_config(configured(tmp_path, architectures=["OakForCausalLM"], **keys))

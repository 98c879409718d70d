import json
from dataclasses import replace

import pytest
import torch
from msgspec import structs
from transformers import AutoConfig

from sapwood.models.config import read_config
from sapwood.models.families import FAMILIES
from sapwood.models.loader import weight_shapes
from sapwood.models.rope import LinearScaling
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.execution.cache_layout import CacheLayout

LINEAR = {"rope_type": "linear", "factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
DEEPSEEK = {"architectures": ["DeepseekV3ForCausalLM"]}


@pytest.fixture
def read(tmp_path):
    def read(fields, generation=None, **keywords):
        fields = {"architectures": ["LlamaForCausalLM"]} | fields
        (tmp_path / "config.json").write_text(json.dumps(fields))
        if generation is not None:
            (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        return read_config(ModelSettings(tmp_path, **keywords))

    return read


SHIPPED = [stem for stem in FAMILIES if not stem.startswith(("Xverse", "TorchNative"))]
SHIPPED.remove("MiniCPM")
ENCODERS = [stem for stem in SHIPPED if FAMILIES[stem].is_encoder]


@pytest.mark.parametrize("stem", [stem for stem in SHIPPED if stem not in ENCODERS])
@pytest.mark.parametrize(
    "fields",
    [{}, {"num_attention_heads": 64, "use_sliding_window": True}],
    ids=["nothing stated", "derived values"],
)
def test_defaults_are_those_of_transformers(read, tmp_path, stem, fields):
    """A file that states nothing reads like one in which transformers has spelt it all out."""
    schema = FAMILIES[stem]
    stated = {"architectures": [f"{stem}ForCausalLM"], "num_experts_per_tok": 2} | fields
    if stem != "DeepseekV2":  # for which transformers has no default
        del stated["num_experts_per_tok"]
    if stem == "Glm4Moe":  # whose default heads do not divide its hidden size
        stated["head_dim"] = 128
    if stem.startswith("Gemma") and fields:
        stated["num_attention_heads"] = 16
    model_type = next(f.default for f in structs.fields(schema) if f.name == "model_type")
    ours = read(stated | {"model_type": model_type})
    theirs = AutoConfig.from_pretrained(tmp_path)
    spelt_out = read(json.loads(theirs.to_json_string(use_diff=False)))

    assert replace(ours, family=None) == replace(spelt_out, family=None)
    assert ours.tied_embeddings == getattr(theirs, "tie_word_embeddings", False)
    assert (ours.hidden_size, ours.num_layers) == (theirs.hidden_size, theirs.num_hidden_layers)
    assert ours.context_length == theirs.max_position_embeddings


@pytest.mark.parametrize("stem", ENCODERS)
def test_an_encoders_defaults_are_those_of_transformers(read, tmp_path, stem):
    model_type = next(f.default for f in structs.fields(FAMILIES[stem]) if f.name == "model_type")
    ours = read({"architectures": [f"{stem}Model"], "model_type": model_type})
    spelt_out = read(json.loads(AutoConfig.from_pretrained(tmp_path).to_json_string(False)))
    idle = {"family": None, "eos_token_ids": []}
    assert replace(ours, **idle) == replace(spelt_out, **idle)


@pytest.mark.parametrize(
    ("shape", "count"), [("llama-3.1-8b", 8_030_261_248), ("qwen3-0.6b", 596_049_920)]
)
def test_the_shipped_shapes(pytestconfig, shape, count):
    config = read_config(ModelSettings(pytestconfig.rootpath / "benchmarks" / "shapes" / shape))
    assert sum(shape.numel() for shape in weight_shapes(config).values()) == count
    assert config.num_parameters == pytest.approx(count, rel=2e-4)
    assert config.checkpoint_dtype == "bfloat16"


def test_a_step_reads_only_the_experts_that_it_chooses(read):
    config = read({"architectures": ["MixtralForCausalLM"]})
    tables = 2 * config.vocab_size * config.hidden_size
    # Mixtral 8x7B's published sizes.
    assert config.num_parameters == pytest.approx(46.7e9, rel=2e-3)
    assert config.layer_parameters(1) + tables == pytest.approx(12.9e9, rel=2e-3)
    assert config.layer_parameters(999) + tables == pytest.approx(config.num_parameters)


def test_the_first_gemmas_mean_the_approximate_gelu(read):
    config = read({"architectures": ["GemmaForCausalLM"], "hidden_act": "gelu"})
    assert config.spec.activation == "gelu_tanh"


def test_gemma_2_stays_out_of_float16(read):
    config = read({"architectures": ["Gemma2ForCausalLM"], "torch_dtype": "float32"})
    assert config.checkpoint_dtype == "bfloat16"


def test_latent_attention_caches_only_the_latent(read):
    layout = CacheLayout.of(read(DEEPSEEK), 16, torch.float16, torch.float16)
    assert layout.page_bytes == 61 * (512 + 64) * 16 * 2


@pytest.mark.parametrize(
    ("in_config", "in_generation", "expected"),
    [
        ({"eos_token_id": 2}, {"eos_token_id": [2, 9]}, [2, 9]),
        ({"eos_token_id": [5, 6]}, {"eos_token_id": 0}, [5, 6, 0]),
        ({"eos_token_id": 7}, {"temperature": 0.6}, [7]),
        ({}, {"eos_token_id": 9}, [9]),
        ({"eos_token_id": None}, {}, []),
        ({"eos_token_id": [-1, 4, 32000]}, {}, [4]),
    ],
)
def test_eos_ids_come_from_both_files(read, in_config, in_generation, expected):
    config = read(in_config, in_generation)
    assert config.eos_token_ids == expected
    assert config.generation_config == in_generation


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, 1000),
        ({"max_sequence_length": 300, "seq_length": 400}, 300),
        ({"rope_scaling": None}, 1000),
        ({"rope_scaling": LINEAR}, 2000),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.5}}, 2500),
        ({"rope_scaling": LINEAR | {"original_max_position_embeddings": 500}}, 1000),
        ({"rope_scaling": YARN}, 4000),
        ({"rope_scaling": YARN | {"original_max_position_embeddings": 250}}, 1000),
        ({"rope_scaling": YARN | {"original_max_position_embeddings": 800}}, 3200),
    ],
)
def test_context_length(read, fields, expected):
    fields = fields | {"max_position_embeddings": 1000}
    assert read(fields).context_length == expected
    assert read(fields, context_length=expected).context_length == expected
    assert read(fields, context_length=50).context_length == 50
    with pytest.raises(StartupError, match=f"{expected + 1} is over the model's {expected}: .*-"):
        read(fields, context_length=expected + 1)


@pytest.mark.parametrize(
    "in_file",
    [
        {"rope_theta": 500, "rope_scaling": LINEAR, "torch_dtype": "float16"},
        {"rope_parameters": LINEAR | {"rope_theta": 500}, "dtype": "float16"},
    ],
)
def test_an_override_takes_effect_whichever_spelling_the_file_has(read, in_file):
    def overridden(**overrides):
        return read(in_file, json_model_override_args=json.dumps(overrides))

    rope = overridden(rope_theta=900).rope
    assert (rope.rope_theta, rope.factor) == (900, 2)
    for spelling in ("rope_scaling", "rope_parameters"):
        rope = overridden(**{spelling: YARN}).rope
        assert (rope.rope_theta, rope.factor) == (500, 4)
        assert not isinstance(overridden(**{spelling: None}).rope, LinearScaling)
    for spelling in ("dtype", "torch_dtype"):
        assert overridden(**{spelling: "bfloat16"}).checkpoint_dtype == "bfloat16"
    assert overridden(num_hidden_layers=3).num_layers == 3


QWEN = {"architectures": ["Qwen3ForCausalLM"], "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"architectures": ["OakForCausalLM"]}, "^.{,80}that runs is LlamaForCausalLM$"),
        ({"architectures": ["Qwen9MoeForCausalLM"]}, r"that runs is Qwen\dMoeForCausalLM$"),
        ({"architectures": ["DebertaForSequenceClassification"]}, "runs is BertForSequenceClass"),
        ({"architectures": ["DebertaV2Model"]}, "that runs is BertModel$"),
        ({"architectures": None}, "names no architectures"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"is_causal": False}, "is_causal"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "spiral"}}, "rope_type 'spiral'.*yarn"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "rope_type 'spiral'"),
        ({"rope_scaling": "linear"}, "rope_scaling must be a JSON object"),
        ({"rope_scaling": {"type": "linear"}}, "missing.*factor"),
        ({"rope_scaling": {"factor": 2}}, "unknown.*factor"),
        ({"rope_scaling": LINEAR | {"factor": 0}}, "factor"),
        ({"rope_scaling": YARN | {"mrope_section": [1]}}, "mrope_section"),
        ({"rope_scaling": LINEAR, "rope_parameters": YARN}, "differ on rope_type"),
        ({"rope_parameters": {"full_attention": YARN}}, "full_attention"),
        (
            {"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [2]}},
            "short_factor.*64 entries",
        ),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 5}, "num_key_value_heads"),
        ({"head_dim": 33}, "head_dim"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        (DEEPSEEK | {"n_group": 7}, "n_group"),
        (DEEPSEEK | {"topk_group": 9}, "topk_group"),
        (DEEPSEEK | {"num_experts_per_tok": 129}, "129 experts, but only 128"),
        (DEEPSEEK | {"scoring_func": "softmax"}, "scoring_func"),
        (DEEPSEEK | {"qk_rope_head_dim": 7}, "rotates 7"),
        ({"architectures": ["MiniCPMForCausalLM"], "num_experts": 8}, "num_experts"),
        ({"architectures": ["XverseForCausalLM"], "num_experts": 8}, "moe_top_k"),
        ({"use_bidirectional_attention": True}, "both ways.*--is-embedding"),
        (QWEN | {"layer_types": ["linear_attention"]}, "layer_types"),
        (QWEN | {"layer_types": ["full_attention"] * 2}, "layer_types has 2 entries"),
        (QWEN | {"layer_types": ["sliding_attention"]}, "sliding_window is off"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(read, fields, message):
    with pytest.raises(StartupError, match=message) as caught:
        read(fields)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"), [(None, "no config.json"), ("{", "cannot read"), ("[]", "JSON object")]
)
def test_an_unreadable_config(tmp_path, text, message):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(StartupError, match=message):
        read_config(ModelSettings(tmp_path))

"""Adapters on models that run with transformers' code, against PEFT."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, AutoModel

from sapwood.models.adapters.config import WEIGHTS
from sapwood.models.adapters.layout import AdapterLayout
from sapwood.models.config import read_config
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from tests.adapters.making import adapted_model, make_adapter
from tests.adapters.test_experts import CONFIGS, adapter_by_expert
from tests.adapters.test_worker import PROMPT, changed, check_one_batch, long, start
from tests.checkpoints import tiny_checkpoint
from tests.models.variants import DEEPSEEK, GEMMA2, UNGROUPED
from tests.worker.test_loop import make_request, make_worker, run

FALLBACK = {"model_impl": "transformers"}
ENDS = r".*(lm_head|embed_out|embed_in|embed_tokens|wte|wpe)"
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "gpt_neox": {"tie_word_embeddings": True},
    "olmo2": {},
    "gemma2": GEMMA2,  # which scales its embeddings
    "gpt2": UNGROUPED | {"max_position_embeddings": 128},  # learned positions, and Conv1D
    "opt": UNGROUPED | {"ffn_dim": 96, "word_embed_proj_dim": 32},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": DEEPSEEK,  # whose router multiplies in float32
    "granitemoe": EXPERTS,
    "minimax_m2": EXPERTS,
    "ergo": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "first_dense_intermediate_size": 96,
        "pad_token_id": 0,
    },
}


def checkpoint(root, model_type):
    return tiny_checkpoint(root / "base", model_type, **MODELS[model_type])


def make_all(root, base, configs):
    return [make_adapter(root / str(seed), base, seed, **each) for seed, each in enumerate(configs)]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixture")
    base = checkpoint(root, "deepseek_v3")
    return base, make_all(root, base, CONFIGS)


@pytest.mark.parametrize("model_type", ["gpt_neox", "gemma2", "gpt2", long("olmo2"), long("opt")])
def test_every_layer_the_embeddings_and_the_head(tmp_path, model_type):
    base = checkpoint(tmp_path, model_type)
    configs = [{"target_modules": "all-linear"}, {"target_modules": ENDS}]
    worker = check_one_batch(base, make_all(tmp_path, base, configs), **FALLBACK)
    assert worker.scheduler.load().num_steps == 4


def test_routers_experts_and_latent_attention(mixture):
    worker = check_one_batch(*mixture, **FALLBACK)
    settings = ModelSettings(mixture[0], lora_paths=mixture[1], **FALLBACK)
    held = sum(
        (each.adapters.down if each.entry_downs is None else each.entry_downs).numel()
        + each.adapters.up.numel()
        for each in worker.runner.model.linears
    )
    assert AdapterLayout.of(settings, read_config(settings)).num_values() == held


@pytest.mark.long
def test_in_16_bits_on_a_quantised_base_through_one_slot(mixture):
    settings = {"dtype": "bfloat16", "torchao_config": "int8wo", "max_loras_per_batch": 1}
    check_one_batch(*mixture, summary=torch.median, tolerance=0.1, **settings, **FALLBACK)


@pytest.mark.long
@pytest.mark.parametrize(
    ("model_type", "names"),
    [
        ("olmoe", ["gate_up_proj", "down_proj", "gate.weight"]),
        ("granitemoe", ["gate_up_proj", "down_proj", "router.weight"]),
        ("ergo", ["up_proj", "down_proj"]),  # transposed, square, normed and without a gate
    ],
)
def test_other_mixtures(tmp_path, model_type, names):
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    base = checkpoint(tmp_path, model_type)
    configs = [{"target_modules": [], "target_parameters": x} for x in (names, *zip(names))]
    check_one_batch(base, make_all(tmp_path, base, configs), **FALLBACK)


def test_a_module_for_each_expert_under_the_names_of_transformers_4(tmp_path):
    base = checkpoint(tmp_path, "minimax_m2")
    check_one_batch(base, [adapter_by_expert(tmp_path, base, num_experts=4, width=96)], **FALLBACK)


def test_experts_have_slots_only_if_asked_for(mixture):
    base, adapters = mixture
    with pytest.raises(StartupError, match=r"experts.lora_A.* --lora-target-modules all"):
        make_worker(base, enable_lora=True, **FALLBACK).runner.adapters.load(1, adapters[1])


@pytest.mark.parametrize(
    ("model_type", "name", "modules"),
    [("olmo2", "qkv_proj", ["q_proj", "v_proj"]), ("glm4", "gate_up_proj", ["gate_up_proj"])],
)
def test_a_fused_name_in_the_flag_means_what_the_model_has(tmp_path, model_type, name, modules):
    base = tiny_checkpoint(tmp_path / "base", model_type, pad_token_id=0)
    path = make_adapter(tmp_path / "adapter", base, target_modules=modules)
    check_one_batch(base, [path], lora_target_modules=[name])


def test_an_embedder_takes_one_that_was_trained_without_the_head(tmp_path):
    base = checkpoint(tmp_path, "olmo2")
    path = make_adapter(tmp_path / "adapter", base, auto=AutoModel)
    (events,) = run(start(base, [path], is_embedding=True), [make_request(0, PROMPT, 0, adapter=1)])
    with torch.no_grad():
        states = adapted_model(base, path, AutoModel)(torch.tensor([PROMPT]))[0][0, -1]
    ours = torch.frombuffer(bytearray(events[-1].states), dtype=torch.float32)
    torch.testing.assert_close(ours, states / states.norm())


def test_saved_embeddings_and_heads_must_be_the_models_own(tmp_path):
    base = tiny_checkpoint(tmp_path / "base", "phi")  # whose head has a bias
    path = make_adapter(tmp_path / "good", base, target_modules=["embed_tokens", "lm_head"])
    adapters = check_one_batch(base, [path]).runner.adapters
    copies = {key: x for key, x in load_file(f"{path}/{WEIGHTS}").items() if "base_layer" in key}
    assert len(copies) == 3
    for key, x in copies.items():
        with pytest.raises(StartupError, match=f"{key} differs"):
            adapters.load(2, changed(path, tmp_path / key, {key: -x}))


@pytest.mark.gpu
def test_graphs_serve_any_adapter(tmp_path):
    base = checkpoint(tmp_path, "gpt2")
    adapters = make_all(tmp_path, base, [{"target_modules": x} for x in ("all-linear", ENDS)])
    worker = check_one_batch(base, adapters, tolerance=2e-3, **FALLBACK)
    assert worker.runner.graph_sizes[-1] > len(PROMPT)

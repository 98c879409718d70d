"""Adapters on routers and routed experts, against PEFT."""

import json
import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

import sapwood
from sapwood.kernels.backend import triton_backend
from sapwood.models.adapters.config import WEIGHTS
from sapwood.models.adapters.layout import AdapterLayout
from sapwood.models.config import read_config
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from tests.adapters.making import adapted_model, make_adapter
from tests.adapters.test_worker import (
    PROMPT,
    changed,
    check_one_batch,
    error_of,
    long,
    scored,
    start,
)
from tests.models.variants import VARIANTS
from tests.server.running import wait_until
from tests.worker.test_loop import make_worker, run

EXPERTS = "base_model.model.model.layers.1.mlp.experts"
CONFIGS = [
    {"target_modules": "all-linear"},
    {"target_modules": [], "target_parameters": ["experts.gate_up_proj"], "use_rslora": True},
    {
        "target_modules": ["o_proj"],
        "target_parameters": ["1.mlp.experts.down_proj", "gate.weight"],
        "rank_pattern": {"down_proj": 17, "gate.weight": 2},
    },
]


def make_all(root, variant):
    base, _ = VARIANTS[variant](root / "base")
    router = "router.weight" if variant == "gpt_oss" else "gate.weight"
    configs = json.loads(json.dumps(CONFIGS).replace("gate.weight", router))
    return base, [make_adapter(root / str(i), base, i, **each) for i, each in enumerate(configs)]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return make_all(tmp_path_factory.mktemp("experts"), "deepseek_v3")


@pytest.mark.parametrize("num_slots", [1, 8])
def test_each_token_meets_its_own_adapter_in_every_expert_and_head(made, num_slots):
    check_one_batch(*made, max_loras_per_batch=num_slots)


@pytest.mark.parametrize(
    "variant",
    [
        "qwen2_moe",
        "gpt_oss",
        *map(long, ["mixtral", "qwen3_moe", "deepseek_v2", "glm4_moe", "minimax_m2"]),
    ],
)
def test_other_families(tmp_path, variant):
    check_one_batch(*make_all(tmp_path, variant))


@pytest.mark.long
def test_the_triton_kernels_serve_them_too(made):
    from tests.kernels.harness import DEVICE, launcher

    backend = triton_backend(launcher(), DEVICE, torch.float32)
    check_one_batch(*made, PROMPT[:9], backend=backend)


def adapter_by_expert(root, base, num_experts, width):
    """On every router and expert, under Mixtral's old names."""
    source = make_adapter(root / "source", base, target_modules=["q_proj"])
    tensors, generator = dict.fromkeys(load_file(f"{source}/{WEIGHTS}")), torch.Generator()
    shapes = {"gate": (num_experts, 64)}
    for i in range(num_experts):
        shapes |= {f"experts.{i}.w{n}": (width, 64) for n in (1, 3)}
        shapes[f"experts.{i}.w2"] = 64, width
    for layer in range(2):
        for name, (outputs, inputs) in shapes.items():
            module = f"base_model.model.model.layers.{layer}.block_sparse_moe.{name}"
            for half, shape in ("A", (4, inputs)), ("B", (outputs, 4)):
                tensors[f"{module}.lora_{half}.weight"] = (
                    torch.randn(shape, generator=generator) / 8
                )
    config = {"target_modules": ["gate", "w1", "w2", "w3"], "target_parameters": None}
    return changed(source, root / "old", tensors, **config, rank_pattern={}, alpha_pattern={})


def test_a_module_for_each_expert_as_transformers_4_had_them(tmp_path):
    base, _ = VARIANTS["mixtral"](tmp_path / "base")
    check_one_batch(base, [adapter_by_expert(tmp_path, base, num_experts=8, width=96)])


def test_experts_have_slots_only_if_an_adapter_or_the_flag_asks(made, tmp_path):
    base, adapters = made
    attention = make_adapter(tmp_path, base, target_modules=["o_proj"])
    for modules in [], ["o_proj", "up_proj"]:
        worker = start(base, [attention], enable_lora=True, lora_target_modules=modules)
        with pytest.raises(StartupError, match=r"experts.lora_A.* --lora-target-modules all"):
            worker.runner.adapters.load(2, adapters[1])
    worker = make_worker(base, enable_lora=True, lora_target_modules=["experts"])
    worker.runner.adapters.load(1, adapters[1])
    assert error_of(*run(worker, [scored(0, 1)]), adapted_model(base, adapters[1])) < 2e-4


def test_sizing_knows_what_the_slots_hold(made):
    base, adapters = made
    settings = ModelSettings(base, lora_paths=adapters)
    held = sum(
        (each.adapters.down if each.entry_downs is None else each.entry_downs).numel()
        + each.adapters.up.numel()
        for each in start(base, adapters).runner.model.weights.linears
    )
    assert AdapterLayout.of(settings, read_config(settings)).num_values() == held


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (
            {"target_parameters": ["experts.down_proj"]},
            r"experts.lora_A.* target_parameters leaves",
        ),
        ({"peft_version": "0.18.1"}, "experts.lora_A.* PEFT 0.18.1"),
        ({"r": 2}, r"experts.lora_A.weight is \[64, 64\].* \[32, 64\]"),
        ({"tensors": {f"{EXPERTS}.lora_B.weight": torch.ones(64, 60)}}, "experts.lora_B.weight is"),
        (
            {"tensors": {f"{EXPERTS}.16.up_proj.lora_{x}.weight": torch.ones(4, 4) for x in "AB"}},
            "experts.16.up_proj.* no matrix",
        ),
    ],
)
def test_one_that_does_not_fit_is_refused_by_name(made, tmp_path, change, named):
    base, adapters = made
    worker = make_worker(base, enable_lora=True, max_lora_rank=4, lora_target_modules=["all"])
    with pytest.raises(StartupError, match=named):
        worker.runner.adapters.load(1, changed(adapters[1], tmp_path / "bad", **change))


@pytest.mark.long
def test_a_replacement_has_the_same_slots_though_the_adapter_that_chose_them_is_gone(
    made, tmp_path
):
    base, adapters = made
    first, asked = changed(adapters[2], tmp_path / "first"), {"input_ids": PROMPT, "lora_path": "b"}
    asked["sampling_params"] = {"temperature": 0, "max_new_tokens": 8}
    settings = {
        "dp_size": 2,
        "device": "cpu",
        "max_total_tokens": 1024,
        "skip_tokenizer_init": True,
    }
    with sapwood.Engine(base, lora_paths=[first], **settings) as engine:
        assert engine.load_lora_adapter("b", adapters[2]).success
        before, replicas = engine.generate(**asked), engine._core.supervisor.replicas
        shutil.rmtree(first)
        for replica in replicas:
            os.kill(pid := replica.process.pid, signal.SIGKILL)
            wait_until(
                lambda x=replica, pid=pid: x.process.pid != pid and not x.failure, timeout_s=120
            )
        assert engine.generate(**asked)["output_ids"] == before["output_ids"]

"""Adapters in a worker in this process, against PEFT."""

import json
import shutil
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification

from sapwood.kernels.backend import triton_backend
from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.models.adapters.base_copies import check_base_copies
from sapwood.models.adapters.config import CONFIG, WEIGHTS, AdapterConfig
from sapwood.models.config import read_config
from sapwood.models.loader import load_model
from sapwood.models.shard import Shard
from sapwood.protocol.adapters import Adapter
from sapwood.protocol.errors import StartupError
from sapwood.protocol.request import LogprobOptions, Sampling
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.serve import rank_calls
from tests.adapters.making import EVERYTHING, PROJECTIONS, adapted_model, make_adapter
from tests.checkpoints import tiny_checkpoint
from tests.models.driving import CPU, random_ids, store, stored
from tests.models.variants import VARIANTS
from tests.ranks.test_shards import Threads
from tests.worker.oracle import real_prompts
from tests.worker.test_loop import joined, make_request, make_worker, run

PROMPT = random_ids(90)
Q = "base_model.model.model.layers.1.self_attn.q_proj"
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
PATTERNS = {
    "rank_pattern": {"k_proj": 2, r"layers\.1\.mlp\.up_proj": 20, "proj": 3},
    "alpha_pattern": {"v_proj": 30, r"^model\.layers\.0\..*": 3},
}
long = partial(pytest.param, marks=pytest.mark.long)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    configs = [
        {"r": 16, "use_rslora": True, "target_modules": EVERYTHING},
        {"r": 1, "target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]},
        PATTERNS,
    ]
    return [
        make_adapter(tmp_path_factory.mktemp("adapter"), base, seed, **config)
        for seed, config in enumerate(configs)
    ]


@pytest.fixture(scope="module")
def worker(base):
    return make_worker(base, enable_lora=True, max_lora_rank=20)


def start(base, adapters, **settings):
    """Their ids are 1, 2 and so on."""
    worker = make_worker(base, lora_paths=adapters, **settings)
    for adapter_id, path in enumerate(adapters, 1):
        worker.runner.adapters.load(adapter_id, path)
    return worker


def scored(id, adapter, prompt=PROMPT, start=0):
    fields = {"sampling": Sampling(temperature=0), "logprobs": LogprobOptions(start)}
    return make_request(id, prompt, 4, adapter=adapter, **fields)


def error_of(events, model, prompt=PROMPT, summary=torch.max):
    """How far the logprobs are from that model's."""
    assert events[-1].finish == "length", events[-1].error
    entries = joined(events, "prompt_logprobs") + joined(events, "logprobs")
    token_ids = torch.tensor(prompt + joined(events, "token_ids"))
    with torch.no_grad():
        logits = model(input_ids=token_ids[None], use_cache=False).logits[0, :-1]
    expected = logits.log_softmax(1).gather(1, token_ids[1:, None])[-len(entries) :, 0]
    return summary((torch.tensor([entry.logprob for entry in entries]) - expected).abs())


def check_one_batch(base, adapters, prompt=PROMPT, tolerance=2e-4, summary=torch.max, **settings):
    worker, ids = start(base, adapters, **settings), range(len(adapters) + 1)
    replies = run(worker, [scored(id, id, prompt) for id in ids])
    models = [adapted_model(base, path) for path in [None, *adapters]]
    for events, model in zip(replies, models, strict=True):
        assert error_of(events, model, prompt, summary) < tolerance
    assert all(
        error_of(events, models[0], prompt, summary) > max(0.05, tolerance)
        for events in replies[1:]
    )
    return worker


def test_adapters_of_any_rank_and_modules_share_steps_with_the_base_model(base, adapters):
    assert check_one_batch(base, adapters).scheduler.load().num_steps == 4


def test_nothing_of_an_adapter_stays_in_a_slot_that_a_smaller_one_takes(base, adapters):
    check_one_batch(base, [*adapters, adapters[1]], max_loras_per_batch=1, chunked_prefill_size=37)


@pytest.mark.long
def test_the_triton_kernels_serve_them_too(base, adapters):
    from tests.kernels.harness import DEVICE, launcher

    backend = triton_backend(launcher(), DEVICE, torch.float32)
    check_one_batch(base, adapters, PROMPT[:9], backend=backend, max_loras_per_batch=2)


def test_an_adapter_changes_an_embedding_as_it_does_in_peft(base, adapters):
    worker = start(base, adapters[2:], is_embedding=True)
    (events,) = run(worker, [make_request(0, PROMPT, 0, adapter=1)])
    with torch.no_grad():
        states = adapted_model(base, adapters[2]).model.model(torch.tensor([PROMPT]))[0][0, -1]
    ours = torch.frombuffer(bytearray(events[-1].states), dtype=torch.float32)
    torch.testing.assert_close(ours, states / states.norm())


def test_so_it_does_a_classifiers_scores(tmp_path):
    auto = AutoModelForSequenceClassification
    base = tiny_checkpoint(tmp_path / "base", auto=auto, num_labels=3)
    path = make_adapter(tmp_path / "adapter", base, auto=auto, target_modules=["score", "v_proj"])
    replies = run(start(base, [path]), [make_request(id, PROMPT, 0, adapter=id) for id in (0, 1)])
    for events, adapter in zip(replies, [None, path], strict=True):
        with torch.no_grad():
            theirs = adapted_model(base, adapter, auto)(torch.tensor([PROMPT])).logits[0]
        ours = torch.frombuffer(bytearray(events[-1].states), dtype=torch.float32)
        torch.testing.assert_close(ours, theirs)


@pytest.mark.gpu
@pytest.mark.parametrize("num_slots", [2, 8])
def test_both_sets_of_graphs_serve_any_adapter(base, adapters, num_slots):
    worker = check_one_batch(base, adapters, tolerance=2e-3, max_loras_per_batch=num_slots)
    assert worker.runner.graph_sizes[-1] > len(PROMPT)
    (alone,) = run(worker, [scored(9, 0)])
    assert error_of(alone, adapted_model(base, None)) < 2e-3


@pytest.mark.parametrize(
    ("variant", "modules"),
    [
        ("gpt2", ["c_attn", "c_proj", "c_fc", "wte", "wpe", "lm_head"]),
        ("phi3", ["qkv_proj", "gate_up_proj", "o_proj", "down_proj"]),
        ("deepseek_v3", LATENT),
        ("qwen3_5", ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj", "q_proj"]),
        long("qwen3_next", ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"]),
        long("lfm2", "all-linear"),
        long("nemotron_h", ["in_proj", "q_proj", "up_proj", "down_proj"]),
        long("granitemoehybrid", ["in_proj", "input_linear", "output_linear"]),
        long("deepseek_v2", ["q_proj", "kv_a_proj_with_mqa"]),
        long("gemma3", EVERYTHING),
        long("gemma2", EVERYTHING),
        long("stablelm", EVERYTHING),
        long("minicpm3", [*LATENT, "down_proj", "embed_tokens", "lm_head"]),
        long("llama tied", EVERYTHING),
        long("llama with MLP biases and GELU", PROJECTIONS),
        long(
            "qwen2_moe",
            ["q_proj", "shared_expert_gate", *(f"shared_expert.{x}" for x in PROJECTIONS[4:])],
        ),
    ],
    ids=lambda value: value if value in [*VARIANTS] else "",
)
def test_families_that_name_fuse_or_order_their_matrices_otherwise(tmp_path, variant, modules):
    base, _ = VARIANTS[variant](tmp_path / "base")
    check_one_batch(base, [make_adapter(tmp_path / "adapter", base, target_modules=modules)])


@pytest.mark.long
def test_logprobs_equal_pefts_on_real_weights(smollm, tmp_path):
    configs = [{"r": 16, "use_rslora": True, "target_modules": EVERYTHING}, PATTERNS]
    adapters = [
        make_adapter(tmp_path / str(seed), smollm, seed, size=0.1, **config)
        for seed, config in enumerate(configs)
    ]
    check_one_batch(smollm, adapters, real_prompts(smollm, 1)[0], tolerance=1e-3)


def test_rslora_divides_alpha_by_the_root_of_the_rank():
    assert AdapterConfig(r=16, lora_alpha=32, use_rslora=True).scale_of("q_proj") == 32 / 4


def test_the_cache_is_shared_only_within_one_load_of_an_adapter(base, adapters):
    worker, last = start(base, adapters), len(PROMPT) - 1
    for id, adapter in enumerate([1, 2, 0, 3] * 2):
        (events,) = run(worker, [scored(id, adapter, start=last)])
        assert events[-1].num_cached == (0 if id < 4 else last)
        assert error_of(events, adapted_model(base, [None, *adapters][adapter])) < 2e-4


def changed(source, folder, tensors=None, **config):
    """A copy of an adapter. A tensor of None is left out."""
    shutil.copytree(source, folder)
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | config))
    merged = load_file(f"{source}/{WEIGHTS}") | (tensors or {})
    save_file({key: x for key, x in merged.items() if x is not None}, folder / WEIGHTS)
    return str(folder)


def pair(module, outputs=64, rank=16):
    a, b = torch.ones(rank, 64), torch.ones(outputs, rank)
    return {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"use_dora": True}, "use_dora"),
        ({"bias": "all"}, "bias"),
        ({"target_parameters": ["q_proj.weight"]}, r"q_proj.lora_A.* target_parameters"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"future_config": {"on": 1}}, "future_config"),
        ({"rank_pattern": {"q_proj": 10**400}}, "rank_pattern"),
        ({"lora_alpha": 10**400}, "lora_alpha"),
        ({"alpha_pattern": {"(a{999}){999}": 1}}, "repeats too much"),
        ({"target_modules": EVERYTHING[1:]}, r"q_proj.lora_A.* target_modules leaves out"),
        ({"target_modules": r".*\.0\..*|.*(head|tokens)"}, r"layers\.1\..* target_modules"),
        ({"exclude_modules": ["1.mlp.up_proj"]}, r"1.mlp.up_proj.* exclude_modules"),
        ({"exclude_modules": ".*head"}, r"lm_head.* exclude_modules"),
        (
            {
                "target_modules": [*PROJECTIONS, "model.embed_tokens", "lm_head"],
                "layers_to_transform": 0,
            },
            r"layers\.1\..* layers_to_transform",
        ),
        ({"r": 0}, r"\$\.r"),
        ({"r": 8}, r"lora_\w*A.* is \[16, "),
        ({"alpha_pattern": {"(": 1}}, r"pattern '\('"),
        ({"tensors": pair(Q, outputs=65)}, rf"{Q}.lora_B.weight is \[65, 16\].*\[64, 16\]"),
        ({"tensors": pair(Q.replace("1", "2"))}, "layers.2.self_attn.q_proj.lora_A"),
        ({"tensors": pair(Q.removeprefix("base_model.model."))}, "second update"),
        (
            {"tensors": pair(Q, rank=21), "rank_pattern": {"1.self_attn.q_proj": 21}},
            f"{Q}.*--max-lora-rank",
        ),
        ({"tensors": {f"{Q}.lora_A.weight": None}}, f"{Q}.lora_B.weight comes without"),
        ({"tensors": {f"{Q}.lora_A.weight": torch.ones(16, 64) / 0}}, f"{Q}.*not finite"),
        ({"tensors": {f"{Q}.lora_magnitude_vector": torch.ones(64)}}, "lora_magnitude_vector"),
        ({"tensors": {f"{Q}.base_layer.weight": torch.ones(64, 64)}}, f"{Q}.base_layer"),
        (
            {"tensors": {"base_model.model.lm_head.base_layer.weight": torch.ones(256, 64)}},
            "lm_head.base_layer.weight differs",
        ),
        (
            {"tensors": {"base_model.model.lm_head.base_layer.bias": torch.ones(256)}},
            "lm_head.base_layer.bias is a bias that the model lacks",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(worker, adapters, tmp_path, change, named):
    with pytest.raises(StartupError, match=named):
        worker.runner.adapters.load(1, changed(adapters[0], tmp_path / "bad", **change))
    assert 1 not in worker.runner.adapters


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": "all-linear", "exclude_modules": ["k_proj"]},
        {"target_modules": None, "layers_to_transform": 0},
        {"target_modules": r"(?i).*\.1\..*_PROJ", "exclude_modules": ".*up_proj"},
        {
            "target_modules": ["v_proj", "lm_head", "model.layers.0.mlp.up_proj"],
            "layers_to_transform": [1],
            "layers_pattern": "layers",
        },
    ],
)
def test_every_way_in_which_peft_chooses_modules_is_taken(base, tmp_path, config):
    check_one_batch(base, [make_adapter(tmp_path, base, **config)])


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("scheme", [None, "int4wo-32", "fp8wo"])
def test_a_saved_head_is_compared_with_the_rows_that_each_rank_holds(tmp_path, scheme, tied):
    folder = tiny_checkpoint(tmp_path, tie_word_embeddings=tied)
    settings = ModelSettings(folder, torchao_config=scheme)
    head = stored(folder)["model.embed_tokens.weight" if tied else "lm_head.weight"]
    trained = torch.cat([head[:-1], head[:1]])
    for rank in range(2):
        shard = Shard(rank, 2, Threads(rank, None, None))
        place = ReferenceOps(), CPU, torch.bfloat16, shard
        weights = load_model(read_config(settings), settings, *place).weights
        check_base_copies({"lm_head.weight": ("key", head.half())}, weights)
        with pytest.raises(StartupError, match="differs") if rank or tied else nullcontext():
            check_base_copies({"lm_head.weight": ("key", trained)}, weights)


@pytest.mark.parametrize("settings", [{"load_format": "dummy"}, {"torchao_config": "int8wo"}])
def test_a_saved_embedding_is_compared_with_the_latest_weights(base, adapters, tmp_path, settings):
    first, second = (shutil.copytree(base, tmp_path / name) for name in ("first", "second"))
    store(second, {name: -x for name, x in stored(base).items()})
    later = make_adapter(tmp_path / "later", second, target_modules=EVERYTHING)
    runner = make_worker(first, enable_lora=True, **settings).runner
    calls = rank_calls(runner, ModelSettings(first, **settings))
    earlier = Adapter(1, adapters[0], runner.adapters.load(1, adapters[0]))
    calls["stage_checkpoint"](str(second), "auto")
    calls["apply_weights"]()
    shutil.rmtree(first)
    with pytest.raises(StartupError, match="differs from the model's own"):
        runner.adapters.load(2, adapters[0])
    calls["release_memory"](["weights"])
    with pytest.raises(StartupError, match="resume its weights"):
        runner.adapters.load(2, later)
    calls["resume_memory"](["weights"])
    runner.adapters.load(2, later)
    for listed in [], [earlier]:  # as in a replacement, which may get the update first
        runner.adapters.keep(listed, [])
    assert 1 in runner.adapters


def test_slots_are_made_only_for_the_modules_asked_for(base, adapters):
    worker = start(base, adapters[1:2], lora_target_modules=["qkv_proj", "up_proj"])
    assert sum(each.adapters is not None for each in worker.runner.model.weights.linears) == 4
    with pytest.raises(StartupError, match=r"lm_head.*--lora-target-modules"):
        worker.runner.adapters.load(2, adapters[0])
    with pytest.raises(StartupError, match="no w_proj"):
        start(base, adapters, lora_target_modules=["w_proj"])


def test_a_replacement_refuses_only_the_adapters_whose_files_changed(base, adapters, tmp_path):
    paths = [changed(adapters[0], tmp_path / name) for name in ("same", "edited", "deleted")]
    old, new = (make_worker(base, enable_lora=True) for _ in range(2))
    held = [
        Adapter(id, path, old.runner.adapters.load(id, path)) for id, path in enumerate(paths, 1)
    ]
    shutil.copy(f"{adapters[1]}/{WEIGHTS}", paths[1])
    shutil.copy(f"{adapters[1]}/{CONFIG}", paths[1])
    shutil.rmtree(paths[2])
    new.runner.adapters.keep(held, [])
    refusals = new.submit([scored(id, id) for id in (2, 3)])
    assert [(event.request_id, event.finish) for event in refusals] == [
        (2, "refused"),
        (3, "refused"),
    ]
    assert error_of(*run(new, [scored(1, 1)]), adapted_model(base, adapters[0])) < 2e-4

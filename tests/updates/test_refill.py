"""An updated model is bit for bit one that was loaded with those weights. All in this process."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from sapwood.engine.api.given_tensors import pieces_of_tensors
from sapwood.kernels.cpu.extension import is_built
from sapwood.models.loader import read_checkpoint
from sapwood.protocol.request import LogprobOptions, Sampling
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.barrier import UpdateBarrier
from sapwood.worker.calls import attempt
from sapwood.worker.updates.memory import HalfCapturedError, Loan, MemorySaver
from sapwood.worker.updates.weights import WeightUpdater
from tests.checkpoints import tiny_checkpoint
from tests.models.driving import edit_json, load, our_logits, random_ids, store, stored, their_model
from tests.models.variants import FAMILIES, VARIANTS
from tests.updates.replies import PROMPT
from tests.worker.test_loop import joined, make_request, make_worker, run

# Each holds its tensors in some way that no earlier one does.
UNALIKE = ["llama tied", "gemma3", "stablelm", "gpt2", "qwen2_moe", "deepseek_v3", "qwen3_next"]
NORM, QUERIES = "model.norm.weight", "model.layers.1.self_attn.q_proj.weight"
FOREIGN = {"gpt_neox": {}, "olmoe": {"num_experts": 4, "num_experts_per_tok": 2}}
IDS = random_ids(20)
QUANTISED = Path(__file__).parents[1] / "models" / "quantized" / "fixtures"


def send(updates, tensors):
    for piece in pieces_of_tensors(tensors):
        updates.take_piece(*piece)
    updates.stage_tensors()
    updates.apply()


def from_disk(updates, folder):
    updates.stage_checkpoint(str(folder), "auto")
    updates.apply()


def random_model(folder, **keywords):
    keywords |= {"load_format": "dummy"}
    model = load(folder, **keywords)
    return model, WeightUpdater(model, ModelSettings(folder, **keywords))


def logprobs(worker):
    worker.flush_cache()
    options = {"sampling": Sampling(temperature=0), "logprobs": LogprobOptions()}
    (events,) = run(worker, [make_request(0, PROMPT, 4, **options)])
    return [each.logprob for each in joined(events, "logprobs")]


@pytest.mark.parametrize(
    "name",
    [*UNALIKE, *(pytest.param(x, marks=pytest.mark.long) for x in FAMILIES if x not in UNALIKE)],
)
def test_from_disk_tensor_by_tensor_and_back(name, tmp_path):
    folder, _ = VARIANTS[name](tmp_path)
    expected = our_logits(load(folder), IDS)
    model, updates = random_model(folder)
    assert not torch.allclose(our_logits(model, IDS), expected)
    from_disk(updates, folder)
    assert torch.equal(our_logits(model, IDS), expected)

    model, updates = random_model(folder)
    for pair in stored(folder).items():
        send(updates, [pair])
    assert torch.equal(our_logits(model, IDS), expected)
    for own, x in read_checkpoint(model.config, ModelSettings(folder))[1].items():
        torch.testing.assert_close(torch.tensor(updates.read(own, 21)), x[:21], atol=2e-7, rtol=0)


@pytest.mark.parametrize(("family", "tied"), [("gpt_neox", True), ("olmoe", False)])
def test_a_model_that_runs_on_transformers_code(family, tied, tmp_path):
    folder = tiny_checkpoint(tmp_path, family, tie_word_embeddings=tied, **FOREIGN[family])
    expected = our_logits(load(folder), IDS)
    for update in from_disk, lambda updates, at: send(updates, their_model(at).named_parameters()):
        model, updates = random_model(folder)
        update(updates, folder)
        assert torch.equal(our_logits(model, IDS), expected)
    edit_json(folder / "config.json", hidden_act="relu")
    with pytest.raises(ValueError, match=r"differs in hidden_act \('relu', but the model's is"):
        from_disk(updates, folder)


@pytest.mark.parametrize(
    "family",
    [
        "original",
        "qwen2.5-vl",
        *(pytest.param(x, marks=pytest.mark.long) for x in ("gemma3", "gemma4-small")),
    ],
)
def test_a_tower_is_updated_and_keeps_what_a_later_update_leaves_out(family, tmp_path):
    from tests.vision.oracles import FAMILIES
    from tests.vision.pictures import noise
    from tests.vision.test_families import Ours

    kind, options = FAMILIES[family]
    folder = kind(tmp_path, **options).folder
    loaded, ours = Ours(folder), Ours(folder, dtype=torch.float32, load_format="dummy")
    updates, expanded = (
        WeightUpdater(ours.model, ModelSettings(folder)),
        ours.expand("<image>", noise(40, 50)),
    )
    from_disk(updates, folder)
    assert torch.equal(ours.embeddings(expanded), loaded.embeddings(expanded))

    name = next(x for x in ours.model.weights.holders if x.startswith("tower.") and ".0." in x)
    changed = torch.tensor(updates.read(name, 1000)) + 1
    send(updates, {name: changed})
    send(updates, {NORM: torch.ones(64)})
    assert updates.read(name, 1000) == changed.tolist()
    assert not torch.equal(ours.embeddings(expanded), loaded.embeddings(expanded))

    overrides = {"image_processor": {"image_mean": [0.1, 0.2, 0.3]}}
    with pytest.raises(ValueError, match="image processor"):
        from_disk(
            WeightUpdater(ours.model, ModelSettings(folder, json_model_override_args=overrides)),
            folder,
        )


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=pytest.mark.skipif(not is_built(), reason="needs the kernels")),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("scheme", [None, "int8dq", "int4wo-32", "fp8wo"])
def test_packed_and_quantised_matrices(checkpoints, scheme, device):
    """On a GPU, the steps replay graphs that were captured with the old weights."""
    settings = {"device": device, "dtype": "bfloat16", "torchao_config": scheme}
    settings |= {"cuda_graph_max_bs": 4}
    worker = make_worker(checkpoints.old, **settings)
    updates = WeightUpdater(worker.runner.model, ModelSettings(checkpoints.old, **settings))
    old, new = logprobs(worker), logprobs(make_worker(checkpoints.new, **settings))
    from_disk(updates, checkpoints.new)
    assert logprobs(worker) == new != old
    for pair in stored(checkpoints.old).items():
        send(updates, [pair])
    assert logprobs(worker) == old
    read = torch.tensor(updates.read(QUERIES, 5))
    torch.testing.assert_close(read, stored(checkpoints.old)[QUERIES][:5], atol=0.06, rtol=0)


@pytest.mark.parametrize("name", ["awq", "gptq-4-ordered", "fp8-blocks", "compressed-w8a8"])
def test_a_checkpoint_that_came_quantised(name):
    folder = QUANTISED / name
    model, ids = load(folder), [3, 1, 4, 1, 5]
    updates, before = WeightUpdater(model, ModelSettings(folder)), our_logits(model, ids)
    queries, values = (f"model.layers.0.self_attn.{x}_proj.weight" for x in "qv")
    kept, new = updates.read(values, 1000), -torch.tensor(updates.read(queries, 1000))
    send(updates, {queries: new})
    assert (torch.tensor(updates.read(queries, 1000)) - new).norm() < 0.15 * new.norm()
    assert updates.read(values, 1000) == kept
    from_disk(updates, folder)
    assert torch.equal(our_logits(model, ids), before)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"model.layers.2.mlp.up_proj.weight": torch.ones(96, 64)}, "no tensor 'model.layers.2"),
        ({QUERIES: torch.ones(64, 63)}, r"is \[64, 63\], but the model's is \[64, 64\]"),
        ({QUERIES: torch.ones(64, 64).fill_diagonal_(torch.nan)}, "not finite"),
        ({QUERIES: torch.full((64, 64), 1e5)}, "not finite in torch.float16"),
        ({"norm.weight": torch.ones(64)}, "under two names"),
    ],
)
def test_one_bad_tensor_keeps_the_good_ones_out(checkpoints, bad, message):
    model = load(checkpoints.old, torch.float16)
    updates = WeightUpdater(model, ModelSettings(checkpoints.old))
    before = updates.read(NORM, 64)
    with pytest.raises(ValueError, match=message):
        send(updates, {NORM: torch.zeros(64)} | bad)
    assert updates.read(NORM, 64) == before


def test_a_tied_head_may_come_too_if_it_is_the_same(tmp_path):
    folder, _ = VARIANTS["llama tied"](tmp_path)
    _, updates = random_model(folder)
    x = torch.randn(256, 64)
    send(updates, {"lm_head.weight": x, "model.embed_tokens.weight": x.clone()})
    assert updates.read("lm_head.weight", 2) == x[:2].tolist()
    with pytest.raises(ValueError, match="ties the two"):
        send(updates, {"lm_head.weight": x + 1, "model.embed_tokens.weight": x})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda at: edit_json(at / "config.json", num_hidden_layers=1, layer_types=None),
            r"differs in num_hidden_layers \(1, but the model's is 2\)",
        ),
        (lambda at: edit_json(at / "config.json", rms_norm_eps=0.1), r"in rms_norm_eps \(0.1, "),
        (lambda at: (at / "model.safetensors").unlink(), ": load_format can be .* pt for"),
        (lambda at: edit_json(at / "config.json", intermediate_size=32), "its config calls for"),
        (lambda at: (at / "model.safetensors").write_bytes(b"oak"), "cannot read"),
        (lambda at: store(at, {k: x for k, x in stored(at).items() if k != NORM}), "lacks"),
        (lambda at: store(at, stored(at) | {NORM: torch.full([64], torch.inf)}), "not finite"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(checkpoints, spoil, message, tmp_path):
    spoil(folder := shutil.copytree(checkpoints.new, tmp_path / "bad"))
    model = load(checkpoints.old)
    before = our_logits(model, IDS)
    with pytest.raises(ValueError, match=message):
        from_disk(WeightUpdater(model, ModelSettings(checkpoints.old)), folder)
    assert torch.equal(our_logits(model, IDS), before)


@pytest.mark.parametrize(
    ("scaling", "matters"),
    [
        ({"rope_type": "default"}, False),
        ({"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}, False),
        ({"rope_type": "yarn", "original_max_position_embeddings": 32}, True),
        ({"rope_type": "dynamic", "factor": 2.0}, True),
    ],
)
def test_another_stated_length_is_refused_only_where_rope_reads_it(scaling, matters, tmp_path):
    config = tiny_checkpoint(tmp_path) / "config.json"
    edit_json(config, rope_parameters=scaling, max_position_embeddings=128)
    _, updates = random_model(tmp_path, context_length=128)
    edit_json(config, max_position_embeddings=64)
    refusal = pytest.raises(ValueError, match=r"max_position_embeddings \(64, but .* 128\)")
    with refusal if matters else nullcontext():
        from_disk(updates, tmp_path)


def test_the_flag_that_named_the_first_checkpoints_format_does_not_bind_the_next(tmp_path):
    settings = ModelSettings(QUANTISED / "awq", quantization="awq")
    model = load(QUANTISED / "awq", quantization="awq")
    updates = WeightUpdater(model, settings)
    shutil.copy(QUANTISED / "awq" / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=None)
    plain = {name: -torch.tensor(updates.read(name, 1000)) for name in model.weights.holders}
    store(tmp_path, plain)
    from_disk(updates, tmp_path)
    assert updates.read(NORM, 1000) == plain[NORM].tolist()


@pytest.mark.parametrize("nan", [0x7F, 0xFF])
def test_an_fp8_checkpoint_with_a_nan_is_refused(nan, tmp_path):
    folder = shutil.copytree(QUANTISED / "fp8-blocks", tmp_path / "bad")
    updates, tensors = WeightUpdater(load(folder), ModelSettings(folder)), stored(folder)
    name = "model.layers.0.mlp.up_proj.weight"
    tensors[name] = tensors[name].clone()
    tensors[name].view(torch.uint8)[1, 2] = nan
    store(folder, tensors)
    with pytest.raises(ValueError, match="not finite"):
        from_disk(updates, folder)


def test_files_that_change_after_they_were_checked_are_refused(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints.new, tmp_path / "new")
    _, updates = random_model(folder)
    stamp = updates.stage_checkpoint(str(folder), "auto")
    store(folder, stored(checkpoints.old))
    with pytest.raises(ValueError, match="files changed"):
        updates.apply()
    with pytest.raises(ValueError, match="have changed"):
        updates.reload_checkpoint(str(folder), "auto", stamp)


def test_the_barrier_holds_a_paused_worker_until_it_opens(checkpoints):
    worker = make_worker(checkpoints.old)
    barrier = UpdateBarrier(worker, pytest.fail)
    barrier.submit([make_request(0, PROMPT, 50)])
    worker.step()
    assert not barrier.close()
    barrier.submit([make_request(1, PROMPT, 2), make_request(2, PROMPT, 2)])
    barrier.pause(retract=False)
    worker.step()  # commits the step in flight
    assert barrier.close()
    barrier.resume()
    load = barrier.load()
    assert worker.is_idle and (load.num_waiting, load.used_tokens, load.cached_tokens) == (3, 0, 0)
    assert [(each.request_id, each.finish) for each in barrier.abort([2])] == [(2, "abort")]
    barrier.open()
    assert not worker.is_idle and barrier.load().num_waiting == 2


def test_a_failure_while_capturing_again_is_no_refusal(checkpoints, monkeypatch):
    def run_out():
        raise torch.OutOfMemoryError("none left")

    runner = make_worker(checkpoints.old).runner
    monkeypatch.setattr(runner, "recapture", run_out)
    memory = MemorySaver(runner)
    memory.release(["kv_cache"])
    with pytest.raises(HalfCapturedError, match="none left"):
        attempt(memory.resume, [["kv_cache"]])


def test_lent_memory_comes_back_under_every_view():
    x = torch.arange(1000.0)
    views = x[10:], x.view(10, 100)[3]
    loan = Loan(views, keeps_values=True)
    loan.release()
    assert loan.is_out and x.untyped_storage().nbytes() == 0
    loan.resume()
    assert not loan.is_out and (views[0][0], views[1][0]) == (10, 300)

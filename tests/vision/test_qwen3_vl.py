"""What is Qwen3-VL's own: times in a video, deep features, and the way that it stacks experts."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.models.config import read_config
from sapwood.models.fallback.reference import Reference
from sapwood.models.loader import load_model
from sapwood.models.refill import Refill
from sapwood.models.shard import Shard
from sapwood.protocol.errors import StartupError
from sapwood.protocol.request import Array, Span
from sapwood.protocol.settings import ModelSettings
from tests.models.driving import (
    CPU,
    Sequences,
    assert_same_logits,
    edit_json,
    load,
    our_logits,
    random_ids,
    store,
    stored,
)
from tests.ranks.test_shards import Threads
from tests.vision.pictures import as_entry, frames, noise, video_file
from tests.vision.test_families import Ours, edited
from tests.vision.test_worker import TEXT, Driver
from tests.worker.test_loop import joined, run

START, END = "<|vision_start|>", "<|vision_end|>"


def timed(*times_s):
    return "".join(f"<{each} seconds>{START}<image>{END}" for each in times_s)


@pytest.mark.parametrize("family", ["qwen3-vl", "qwen3.5"])
@pytest.mark.parametrize("placeholder", ["<image>", f"{START}<image>{END}"])
def test_each_pair_of_frames_follows_its_time(family, placeholder, oracle_of):
    oracle, video = oracle_of(family), frames(5, 40, 24)
    driver = Driver(oracle, "cpu")
    (events,) = run(driver.worker, [driver.request(f"a{placeholder}b", video, 3)])
    output = joined(events, "token_ids")
    theirs = oracle.logprobs(
        f"a{timed(0.2, 1.2, 2.0)}b", [video[:2], video[2:4], video[4:]], output
    )
    ours = torch.tensor([each.logprob for each in joined(events, "logprobs")])
    torch.testing.assert_close(ours, theirs[range(3), output], atol=5e-4, rtol=0)


def test_only_a_video_takes_the_place_of_its_brackets(oracle_of):
    pytest.importorskip("av")
    ours, video = Ours(oracle_of("qwen3-vl").folder), video_file(frames(4), rate=5)
    text = f"{START}<video>{END}{START}<image>{END}"
    expanded = ours.expand(text, as_entry(noise(30, 30)), video)
    ids = expanded.token_ids
    words = ids[~np.isin(ids, ours.media.placeholder_ids)].tolist()
    expected = f"{timed(0.1, 0.5)}{START}{END}".replace("<image>", "")
    assert words == ours.tokenizer.encode([expected])[0]


def test_frames_share_the_pixels_of_their_video(oracle_of, tmp_path):
    folder, least, most = edited(oracle_of("qwen3-vl"), tmp_path), 2000, 9000
    sizes = {"size": {"shortest_edge": least, "longest_edge": most}}
    (folder / "video_preprocessor_config.json").write_text(json.dumps(sizes))
    ours = Ours(folder)
    for count, width, height in (4, 90, 70), (3, 90, 70), (2, 13, 9), (6, 70, 5), (4, 41, 30):
        (span, *_) = ours.expand("<video>", videos=as_entry(frames(count, width, height))).spans
        expected = smart_resize(count, height, width, 2, 8, least, most)
        assert tuple(span.inputs["pixels"].shape[1:3]) == expected


def test_given_embeddings_share_a_step_with_an_image(oracle_of):
    oracle = oracle_of("qwen3-vl")
    driver = Driver(oracle, "cpu", chunked_prefill_size=200)
    seeing, plain = driver.request(TEXT, noise(58, 25), 2), random_ids(9)
    rows = {"embeddings": Array.of(oracle.embed(plain).numpy())}
    reading = replace(
        seeing, id=100, prompt=np.int32(plain).tobytes(), rope_positions=None, spans=()
    )
    given = replace(reading, id=101, spans=(Span(0, 9, b"given", rows),))
    _, *results = run(driver.worker, [seeing, reading, given])
    by_ids, by_rows = ([each.logprob for each in joined(x, "logprobs")] for x in results)
    assert by_rows == pytest.approx(by_ids, abs=1e-5) and len(by_ids) == 2


def test_deep_features_reach_every_rank(oracle_of):
    folder, ids = oracle_of("qwen3-vl-moe").folder, random_ids(9)
    features = torch.arange(2, 7), torch.randn(5, 192, generator=torch.Generator().manual_seed(0))
    settings, barrier, table = (
        ModelSettings(folder, tp_size=2),
        threading.Barrier(2, timeout=60),
        [None] * 2,
    )
    shards = [Shard(rank, 2, Threads(rank, barrier, table)) for rank in range(2)]
    form = ReferenceOps(), CPU, torch.float32
    models = [load_model(read_config(settings), settings, *form, shard) for shard in shards]

    def states(model):
        own = features if model.tower else (torch.empty(0), torch.empty(0))
        return Sequences(model, [9]).forward(ids, features=own)

    whole = states(load(folder))
    with ThreadPoolExecutor(2) as pool:
        for each in pool.map(states, models):
            assert_same_logits(each, whole)


def test_experts_are_read_as_qwen_stacks_them(oracle_of, tmp_path):
    """Transposed, also in fp8 blocks. Here `gate_up_proj` is square, and so does not tell."""
    oracle, ids = oracle_of("qwen3-vl-moe"), random_ids(12)
    folder, generator = edited(oracle, tmp_path), torch.Generator().manual_seed(0)
    plain, scaled = stored(folder), stored(folder)
    for name in [name for name in plain if ".experts." in name]:
        values = plain[name].mT.contiguous().to(torch.float8_e4m3fn)
        count, inputs, outputs = values.shape
        scales = 0.5 + torch.rand(count, inputs // 32, outputs // 32, generator=generator)
        scaled |= {name: values, f"{name}_scale_inv": scales}
        plain[name] = values.float() * scales.repeat_interleave(32, 1).repeat_interleave(32, 2)
    store(folder, {name: x.mT.contiguous() if x.ndim == 3 else x for name, x in plain.items()})
    expected = our_logits(load(folder), ids)
    store(folder, plain)
    assert_same_logits(our_logits(load(folder), ids), expected)

    store(folder, scaled)
    fp8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    edit_json(folder / "config.json", quantization_config=fp8)
    # Not the logits, since an fp8 product rounds its inputs too.
    refill, name = Refill(load(folder), ModelSettings(folder)), "layers.1.mlp.experts"
    for projection, stack in ("up_proj", "gate_up_proj"), ("down_proj", "down_proj"):
        held = refill.read(f"model.{name}.3.{projection}.weight", 64)
        whole = plain[f"model.language_model.{name}.{stack}"][3].T
        torch.testing.assert_close(held, whole[-len(held) :])


@pytest.mark.parametrize("family", ["qwen3-vl", "qwen3-vl-moe"])
def test_check_has_a_reference_that_agrees(family, oracle_of):
    folder, ids = oracle_of(family).folder, random_ids(12)
    best = our_logits(load(folder), ids[:-1]).log_softmax(1).topk(3)
    rows = zip(best.values.tolist(), best.indices.tolist(), strict=True)
    tops = [list(zip(*row, strict=True)) for row in rows]
    differences, _ = Reference(ModelSettings(folder)).compare(ids, tops, "float32", "cpu")
    assert differences.max() < 1e-4


@pytest.mark.parametrize("layers", [[0, 0], [3], [0, 1, 2]])
def test_deep_features_without_a_layer_are_refused(layers, oracle_of, tmp_path):
    oracle = oracle_of("qwen3-vl")
    vit = oracle.model.config.vision_config.to_dict() | {"deepstack_visual_indexes": layers}
    with pytest.raises(StartupError, match="deepstack_visual_indexes"):
        load(edited(oracle, tmp_path, vision_config=vit))


@pytest.mark.parametrize("overrides", [{}, {"vision_config": None}])
def test_a_fine_tune_may_repeat_its_prefix(oracle_of, tmp_path, overrides):
    oracle, ids, prefix = oracle_of("qwen3.5"), random_ids(5), "model.language_model."
    folder, nested = edited(oracle, tmp_path), {}
    for name, x in stored(folder).items():
        repeated = name.replace(prefix, prefix + "language_model." * 2)
        nested[repeated.replace("model.visual.", f"{prefix}visual.")] = x
    store(folder, nested)
    model = load(folder, json_model_override_args=overrides)
    assert torch.equal(our_logits(model, ids), our_logits(load(oracle.folder), ids))

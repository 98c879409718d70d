"""Models from GGUF files, against transformers on the weights that those stand for."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModel

import sapwood
from sapwood.kernels.blocks import Blocks
from sapwood.kernels.cpu.extension import is_built
from sapwood.kernels.reference.rounding import dequantize
from sapwood.models.config import read_config
from sapwood.models.gguf.matrix import as_4_bit_floats, fuse_blocks, plan_fusion
from sapwood.models.heads.loading import find_head, read_head
from sapwood.models.loader import outline, read_checkpoint
from sapwood.models.shard import Shard
from sapwood.models.sizes import weight_bytes
from sapwood.models.weights import tensors_of
from sapwood.protocol.blocks import KEPT_TYPES
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from tests.adapters.making import adapted_model, make_adapter
from tests.checkpoints import tiny_checkpoint
from tests.kernels.blocks import TYPES, random_rows
from tests.models.driving import (
    CPU,
    assert_same_logits,
    edit_json,
    load,
    our_logits,
    random_ids,
    stored,
    their_logits,
    their_model,
)
from tests.models.gguf.writing import TOKENS, converted, converted_adapter, write
from tests.models.serving import logprob_errors
from tests.models.variants import DELTA, DELTA_MOE, GEMMA3_ROPES, QWEN_MOE

needs_kernels = pytest.mark.skipif(not is_built(), reason="needs the CPU kernels")
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
Q4_K_M = {"v_proj|down_proj|lm_head": "Q6_K", "proj|embed": "Q4_K"}
GEMMA3 = {"sliding_window": 7, "query_pre_attn_scalar": 16, "rope_parameters": GEMMA3_ROPES}
GEMMA3_KEYS = {"rope.freq_base_swa": GEMMA3_ROPES["sliding_attention"]["rope_theta"]}
if factor := GEMMA3_ROPES["full_attention"].get("factor"):
    GEMMA3_KEYS |= {"rope.scaling.type": "linear", "rope.scaling.factor": factor}
# The architecture, and what `tiny_checkpoint` and `converted` take.
FAMILIES = {
    "llama": ("llama", {"attention_bias": True}, {}),
    "mistral3": ("mistral", {"sliding_window": None}, {}),
    "gemma3": ("gemma3_text", GEMMA3 | {"num_hidden_layers": 6}, GEMMA3_KEYS),
    "qwen3moe": ("qwen3_moe", QWEN_MOE | {"norm_topk_prob": True}, {}),
    "qwen35": ("qwen3_5_text", DELTA, {}),
    "qwen35moe": ("qwen3_5_moe_text", DELTA_MOE, {}),
}


def family_file(folder, name, types, **fields):
    model_type, own, keys = FAMILIES[name]
    tiny_checkpoint(folder, model_type, **own | fields)
    return write(folder / "m.gguf", *converted(folder, name, types, keys=keys))


def cpu_ops():
    from sapwood.kernels.cpu._native import Kernels, levels
    from sapwood.kernels.cpu.ops import CpuOps

    return CpuOps(Kernels(levels()[0], 1))


@pytest.mark.parametrize("types", [None, {"proj|embed": "Q5_1"}], ids=["plain", "blocks"])
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers(tmp_path, name, types):
    model, token_ids = load(family_file(tmp_path, name, types)), random_ids(30)
    assert_same_logits(our_logits(model, token_ids), their_logits(tmp_path, token_ids))


def test_llama_3s_rope_comes_as_a_factor_for_each_pair(tmp_path):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"rope_theta": 500.0, "original_max_position_embeddings": 32}
    slowed = their_model(tiny_checkpoint(tmp_path, rope_parameters=rope)).model.rotary_emb.inv_freq
    extra = {"rope_freqs.weight": (500 ** -(torch.arange(8) / 8) / slowed).numpy()}
    file, ids = (
        write(tmp_path / "m.gguf", *converted(tmp_path, "llama", extra=extra)),
        random_ids(40),
    )
    assert_same_logits(our_logits(load(file), ids), their_logits(tmp_path, ids))


@needs_kernels
def test_every_type_loads_and_the_listed_ones_keep_their_size(tmp_path):
    names = [name for name, type in TYPES.items() if not type.is_plain]
    places = [f"{i}.*{x}_proj" for i in range(4) for x in ("q", "k", "v", "o", "down", "(gate|up)")]
    types = dict(zip(places, names, strict=False))
    file = family_file(tmp_path, "llama", types, **WIDE, num_hidden_layers=4)
    model, num_held = load(file, torch.float16, cpu_ops()), 0
    held = {type.name for x in model.weights.linears for type, _ in x.matrix.kind.block_types}
    assert held == set(KEPT_TYPES)
    for holder in model.weights.linears + model.weights.stacks:
        num_held += sum(x.nbytes for x in tensors_of(holder))
    settings = ModelSettings(file)
    assert num_held <= weight_bytes(model.config, settings, torch.float16, CPU)
    assert logprob_errors(file, tmp_path, device="cpu").mean() < 0.04


@needs_kernels
@pytest.mark.parametrize("name", ["qwen3moe", "qwen35"])
def test_a_worker_with_the_cpu_kernels(tmp_path, name):
    fields = WIDE | ({"linear_value_head_dim": 32} if name == "qwen35" else {})
    file = family_file(tmp_path, name, Q4_K_M, **fields)
    assert logprob_errors(file, tmp_path, device="cpu", dtype="auto").mean() < 0.04


@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(x, marks=pytest.mark.long) for x in ("qwen3moe", "qwen35"))]
)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_ranks_hold_their_own_columns_within_the_planned_bytes(tmp_path, name, device):
    """Each rank has one and a half blocks, which it keeps on a card and widens on a CPU."""
    fields = WIDE | {"intermediate_size": 768}
    fields |= {
        "qwen3moe": {"moe_intermediate_size": 768},
        "qwen35": {"linear_value_head_dim": 64},
    }.get(name, {})
    settings = ModelSettings(family_file(tmp_path, name, Q4_K_M, **fields), tp_size=2, device="cpu")
    config, tensors = read_checkpoint(read_config(settings), settings)
    kind = torch.device(device)
    for rank in range(2):
        num_bytes, num_cut = 0, 0
        for linear in outline(config, Shard(rank, 2)).weights.linears:
            sources = [tensors[part.name] for part in linear.parts]
            plain = torch.cat(
                [x.decode(part) for x, part in zip(sources, linear.parts, strict=True)]
            )
            fusion = plan_fusion(linear, sources, kind)
            if fusion is None or linear.kind == "exact":
                num_bytes += 2 * plain.numel()
                continue
            blocks = fuse_blocks(linear, sources, fusion, CPU, torch.float32)
            assert torch.equal(blocks.decode(), linear.shaped(plain))
            num_bytes += sum(each.data.nbytes for each in blocks.sections)
            num_cut += len(fusion.columns) > plain.shape[1]
        assert bool(num_cut) == (device == "cuda")
        assert num_bytes <= weight_bytes(config, settings, torch.float16, kind) < 1.5 * num_bytes


def test_mxfp4_experts_are_a_checkpoints_4_bit_floats():
    blocks = Blocks((random_rows("MXFP4", 6, 96),), (2, 3, 96), torch.float32)
    assert torch.equal(dequantize(as_4_bit_floats(blocks)), blocks.decode())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "qwen3moe", "qwen35"])
def test_a_worker_on_a_gpu(tmp_path, name):
    fields = WIDE | ({"linear_value_head_dim": 32} if name == "qwen35" else {})
    file = family_file(tmp_path, name, Q4_K_M, **fields)
    assert logprob_errors(file, tmp_path, graphs=True, dtype="float16").mean() < 0.01


@pytest.mark.parametrize("is_apart", [False, True])
def test_an_mtp_head_is_the_layer_after_the_last(tmp_path, is_apart):
    tiny_checkpoint(tmp_path, "qwen3_5_text", **DELTA)
    metadata, tensors = converted(tmp_path, "qwen35", {"mlp|self_attn|lm_head|embed": "Q5_0"})
    file = write(tmp_path / "without.gguf", metadata, tensors)
    tensors |= {x.replace("blk.1.", "blk.3."): y for x, y in tensors.items() if "blk.1." in x}
    tensors["blk.3.nextn.eh_proj.weight"] = np.ones((64, 128), np.float32)
    for name in "enorm", "hnorm", "shared_head_norm":
        tensors[f"blk.3.nextn.{name}.weight"] = np.full(64, 1.25, np.float32)
    metadata |= {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    drafts = {"speculative_algorithm": "nextn"}
    if is_apart:
        own = {name: x for name, x in tensors.items() if not re.match(r"blk\.[012]", name)}
        drafts["speculative_draft_model_path"] = write(tmp_path / "mtp-m.gguf", metadata, own)
    else:
        file = write(tmp_path / "m.gguf", metadata, tensors)
    settings = ModelSettings(file, **drafts)
    head = read_head(find_head(settings, read_config(settings)), settings, CPU, torch.float32)
    assert (head.tensors["model.layers.3.hnorm.weight"] == 0.25).all()
    errors = logprob_errors(file, tmp_path, num_new=9, device="cpu", **drafts)
    assert errors.mean() < 0.04


@torch.no_grad()
def test_an_encoder_pools_as_its_file_says(tmp_path):
    tiny_checkpoint(
        tmp_path, "bert", auto=AutoModel, num_key_value_heads=4, max_position_embeddings=64
    )
    keys, ids = {"pooling_type": 2, "attention.causal": False}, [254, *map(TOKENS.index, "oak")]
    file = write(tmp_path / "m.gguf", *converted(tmp_path, "bert", {"dense": "Q8_0"}, keys=keys))
    first = their_model(tmp_path, AutoModel)(torch.tensor([ids])).last_hidden_state[0, 0]
    with sapwood.Engine(model_path=file) as engine:
        ours = torch.tensor(engine.encode("oak")["embedding"])
    assert (ours - first / first.norm()).norm() < 0.03


@torch.no_grad()
def test_embedding_gemma_attends_both_ways_and_then_projects(tmp_path):
    fields = GEMMA3 | {"num_hidden_layers": 6, "use_bidirectional_attention": True}
    tiny_checkpoint(tmp_path, "gemma3_text", **fields)
    edit_json(tmp_path / "config.json", sliding_window=7)  # which transformers halves as it reads
    up, down, text = torch.randn(96, 64), torch.randn(32, 96), "oak.elm.and.yew"
    extra = {"dense_2.weight": up.numpy(), "dense_3.weight": down.numpy()}
    parts = converted(tmp_path, "gemma-embedding", keys=GEMMA3_KEYS, extra=extra)
    states = their_model(tmp_path).model(torch.tensor([[254, *map(TOKENS.index, text)]]))[0]
    theirs = down @ up @ states[0].mean(0)
    with sapwood.Engine(model_path=write(tmp_path / "m.gguf", *parts), dtype="float32") as engine:
        ours = torch.tensor(engine.encode(text)["embedding"])
    assert (ours - theirs / theirs.norm()).norm() < 1e-4


def test_a_reranker_gives_the_chance_of_yes_in_the_files_own_prompt(tmp_path):
    answers = stored(tiny_checkpoint(tmp_path, "qwen3"))["lm_head.weight"][[9, 5]].numpy()
    keys = {"pooling_type": 4, "classifier.output_labels": ["yes", "no"]}
    metadata, tensors = converted(
        tmp_path, "qwen3", keys=keys, extra={"cls.output.weight": answers}
    )
    metadata["tokenizer.chat_template.rerank"] = 'Q"{query}{{\\{document}?'
    del tensors["output.weight"]
    logits = their_logits(tmp_path, [254, *map(TOKENS.index, 'Q"oak{{\\elm?')])[-1]
    file = write(tmp_path / "m.gguf", metadata, tensors)
    with sapwood.Engine(model_path=file, dtype="float32") as engine:
        (ranked,) = engine.rerank("oak", ["elm"])
    assert ranked["score"] == pytest.approx(logits[[9, 5]].softmax(0)[0].item(), abs=1e-4)


def test_a_classifier_without_its_pooler_is_refused(tmp_path):
    tiny_checkpoint(tmp_path, "bert", auto=AutoModel, num_key_value_heads=4)
    parts = converted(tmp_path, "bert", extra={"cls.output.weight": np.ones(64, np.float32)})
    parts[1].pop("cls.weight", None)
    with pytest.raises(StartupError, match="left this classifier's pooler out"):
        read_config(ModelSettings(write(tmp_path / "m.gguf", *parts)))


def test_the_tokens_that_a_file_bars(tmp_path):
    metadata, tensors = converted(tiny_checkpoint(tmp_path), "llama")
    file = write(tmp_path / "m.gguf", metadata | {"tokenizer.ggml.suppress_tokens": [7]}, tensors)
    assert read_config(ModelSettings(file)).token_bias == {7: -np.inf}


@needs_kernels
def test_an_engine_with_a_grammar_an_adapter_a_draft_and_an_update(tmp_path):
    file = family_file(tmp_path / "base", "llama", Q4_K_M, **WIDE)
    other = family_file(tmp_path / "other", "llama", {"proj": "Q8_0"}, **WIDE)
    adapter, prompt = make_adapter(tmp_path / "adapter", tmp_path / "base"), random_ids(80)
    own = write(tmp_path / "a.gguf", *converted_adapter(adapter, tmp_path / "base", "llama"))
    drafts = {"speculative_algorithm": "standalone", "speculative_draft_model_path": other}
    with sapwood.Engine(model_path=file, lora_paths=[f"a={own}"], device="cpu", **drafts) as engine:
        reply = engine.generate("ab", {"regex": "(ab){3}[0-9]", "max_new_tokens": 20})
        assert reply["text"][:6] == "ababab" and reply["meta_info"]["prompt_tokens"] == 2
        options = {"return_logprob": True, "lora_path": "a"}
        for num_cached in 0, 79:
            reply = engine.generate(
                input_ids=prompt, sampling_params={"max_new_tokens": 6}, **options
            )
            assert reply["meta_info"]["cached_tokens"] == num_cached
        ours, token_ids, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
        logits = adapted_model(tmp_path / "base", adapter)(
            torch.tensor([[*prompt, *token_ids]])
        ).logits
        theirs = logits[0, 79:-1].log_softmax(1)[range(len(ours)), token_ids]
        assert (torch.tensor(ours) - theirs).abs().max() < 0.15
        assert engine.update_weights_from_disk(file)[0]
        is_done, message, *_ = engine.update_weights_from_disk(other)
        assert not is_done and "GGUF" in message


_PEAK = """
import sys
from sapwood.worker.startup.build import ModelSettings, start_worker
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10
before = peak()
start_worker(ModelSettings(sys.argv[1], device="cpu"))
print(peak() - before)
"""


@needs_kernels
@pytest.mark.long
def test_loading_takes_little_more_memory_than_the_file(tmp_path):
    wide = {"hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128, "num_hidden_layers": 1}
    metadata, tensors = converted(tiny_checkpoint(tmp_path, **wide), "llama", Q4_K_M)
    layer = {name: x for name, x in tensors.items() if name.startswith("blk.0.")}
    tensors |= {name.replace("0", str(i)): x for i in range(48) for name, x in layer.items()}
    file = write(tmp_path / "m.gguf", metadata | {"llama.block_count": 48}, tensors)
    num_bytes = int(subprocess.check_output([sys.executable, "-c", _PEAK, file]))
    assert num_bytes < 1.25 * (tmp_path / "m.gguf").stat().st_size

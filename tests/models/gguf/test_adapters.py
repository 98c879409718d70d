"""Adapters on a GGUF model, against the same on the checkpoint that it was made from."""

from pathlib import Path

import numpy as np
import pytest
import torch

from sapwood.models.adapters.config import find_adapter
from sapwood.models.adapters.layout import AdapterLayout
from sapwood.models.adapters.reading import read_adapter
from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config import read_config
from sapwood.protocol.errors import RequestError, StartupError
from sapwood.protocol.settings import ModelSettings, ServerSettings
from sapwood.server.admin.folders import permitted_path
from tests.adapters.making import EVERYTHING, make_adapter
from tests.checkpoints import tiny_checkpoint
from tests.models.driving import loaded_weights, store, stored
from tests.models.gguf.writing import converted, converted_adapter, write
from tests.models.variants import DELTA, DELTA_MOE, QWEN_MOE


def changes(model, adapter):
    """What it adds to each matrix, in slots that are sized for it."""
    settings = ModelSettings(str(model), lora_paths=(f"a={adapter}",))
    layout, source = (
        AdapterLayout.of(settings, read_config(settings)),
        find_adapter(str(adapter), settings),
    )
    updates, _ = read_adapter(source, Checkpoint.of(settings), layout, torch.float32)
    return {f"{module}.weight": each.up @ each.down for module, each in updates.items()}


def made(folder, architecture, family, fields, **options):
    """The model's file, the PEFT folder, and what `write` takes for that."""
    base = tiny_checkpoint(folder / "base", family, **fields)
    model = write(folder / "m.gguf", *converted(base, architecture))
    peft = make_adapter(folder / "peft", base, has_base_copies=False, **options)
    return model, peft, converted_adapter(peft, base, architecture)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    options = {"target_modules": EVERYTHING, "rank_pattern": {"k_proj": 20}}
    return made(tmp_path_factory.mktemp("llama"), "llama", "llama", {}, **options)


def test_a_file_gives_the_updates_of_the_folder_that_it_lies_in(llama):
    model, peft, parts = llama
    file, theirs = write(Path(peft, "a.gguf"), *parts), changes(Path(model).parent / "base", peft)
    assert len(theirs) == 16
    torch.testing.assert_close(changes(model, file), theirs)


def test_a_request_may_name_a_link_to_a_blob_but_none_that_leads_out(llama, tmp_path):
    model, _, parts = llama
    settings, blob = ServerSettings(load_dirs=(str(tmp_path),)), write(tmp_path / "blob", *parts)
    (tmp_path / "a.gguf").symlink_to(blob)  # as in the hub's cache
    (tmp_path / "out.gguf").symlink_to(model)
    assert permitted_path(settings, "lora_path", "a.gguf") == blob
    with pytest.raises(RequestError, match="within --load-dirs"):
        permitted_path(settings, "lora_path", "out.gguf")


def test_a_file_without_an_alpha_is_unscaled_at_every_rank(llama, tmp_path):
    model, _, (metadata, tensors) = llama
    write(tmp_path / "a.gguf", metadata | {"adapter.lora.alpha": 0.0}, tensors)
    (tmp_path / "adapter_config.json").write_text("{}")  # left over, without its weights
    down, up = (torch.tensor(tensors[f"blk.0.attn_v.weight.lora_{x}"]) for x in "ab")
    ours = changes(model, tmp_path)["model.layers.0.self_attn.v_proj.weight"]
    torch.testing.assert_close(ours, up @ down)


def test_the_delta_rules_heads_are_put_back(tmp_path):
    model, peft, parts = made(
        tmp_path, "qwen35", "qwen3_5_text", DELTA, target_modules="all-linear"
    )
    ours = changes(model, write(tmp_path / "a.gguf", *parts))
    assert "model.layers.0.linear_attn.out_proj.weight" in ours
    torch.testing.assert_close(ours, changes(tmp_path / "base", peft))


def test_a_stack_of_experts_gets_slots(llama, tmp_path):
    model = write(
        tmp_path / "m.gguf",
        *converted(tiny_checkpoint(tmp_path, "qwen3_moe", **QWEN_MOE), "qwen3moe"),
    )
    count, width = QWEN_MOE["num_experts"], QWEN_MOE["moe_intermediate_size"]
    down, up = torch.randn(count, 2, 64), torch.randn(count, width, 2)
    tensors = {f"blk.1.ffn_up_exps.weight.lora_{x}": y.numpy() for x, y in (("a", down), ("b", up))}
    file = write(tmp_path / "a.gguf", llama[2][0] | {"general.architecture": "qwen3moe"}, tensors)
    theirs = {
        f"model.layers.1.mlp.experts.{i}.up_proj.weight": 4 * x for i, x in enumerate(up @ down)
    }
    torch.testing.assert_close(changes(model, file), theirs)


def test_qwen3_nexts_fused_updates_are_cut_as_its_matrices_are(tmp_path):
    base = tiny_checkpoint(tmp_path / "base", "qwen3_next", **DELTA_MOE)
    peft = make_adapter(tmp_path / "peft", base, target_modules=["in_proj_qkvz", "in_proj_ba"])
    before = write(tmp_path / "before.gguf", *converted(base, "qwen3next"))
    added = changes(base, peft)
    store(base, {name: x + added.get(name, 0) for name, x in stored(base).items()})
    after = loaded_weights(write(tmp_path / "after.gguf", *converted(base, "qwen3next")))
    ours = changes(before, peft)
    assert len(ours) == 2 * len(added) > 0
    torch.testing.assert_close(
        {x: y + ours.get(x, 0) for x, y in loaded_weights(before).items()}, after
    )


ONES = np.ones((4, 64), np.float32)


@pytest.mark.parametrize(
    ("keys", "tensors", "problem"),
    [
        ({"general.type": "model"}, {}, "is no adapter"),
        ({"general.architecture": "qwen3"}, {}, "for the architecture qwen3, and not for llama"),
        ({"split.count": 2}, {}, "is in several files"),
        ({}, {f"blk.0.ffn_up_exps.weight.lora_{x}": ONES[None] for x in "ab"}, "number of experts"),
        ({"adapter.alora.invocation_tokens": [1]}, {}, "alora_invocation_tokens"),
        ({}, {"blk.0.attn_norm.weight": ONES[0]}, "attn_norm.weight is not one of a whole pair"),
        ({}, {"blk.0.attn_q.weight.lora_b": ONES.T[:7]}, "attn_q.weight does not fit the model"),
        ({}, {"blk.0.ffn_up.weight.lora_a": ONES[:, :8]}, "made for another model"),
        ({}, {"blk.0.ffn_up.weight.lora_a": ONES * np.nan}, "not finite"),
    ],
)
def test_an_unfit_file_is_refused(llama, tmp_path, keys, tensors, problem):
    model, _, (metadata, own) = llama
    with pytest.raises(StartupError, match=problem):
        changes(model, write(tmp_path / "a.gguf", metadata | keys, own | tensors))


def test_a_file_is_no_model_and_needs_one_of_its_own_format(llama, tmp_path):
    model, _, parts = llama
    with pytest.raises(StartupError, match="is an adapter: give it as --lora-paths"):
        read_config(ModelSettings(file := write(tmp_path / "a.gguf", *parts)))
    with pytest.raises(StartupError, match="needs its model as a GGUF file"):
        changes(Path(model).parent / "base", file)


def test_queries_are_put_back_even_where_no_rope_would_show_it(tmp_path):
    base = tiny_checkpoint(tmp_path, "nemotron_h", layers_block_type=["attention", "mlp"])
    keys = dict.fromkeys(
        ("time_step_rank", "group_count", "inner_size", "state_size", "conv_kernel"), 4
    )
    keys = {f"ssm.{key}": x for key, x in keys.items()} | {
        "attention.layer_norm_rms_epsilon": 1e-5,
        "block_count": 2,
    }
    model = write(tmp_path / "m.gguf", *converted(base, "nemotron_h", keys=keys))
    torch.testing.assert_close(loaded_weights(model), loaded_weights(base))

"""An `mmproj` file's tensors, as the vision towers name and shape them."""

import re
from collections.abc import Callable

import torch
from torch import Tensor

from sapwood.models.gguf.header import GgufHeader
from sapwood.models.gguf.projectors import TOWER_STARTS, projector_type
from sapwood.protocol.errors import StartupError

# For a name less its suffix, in which `{}` stands for a layer's index.
_SIGLIP = {
    "v.patch_embd": "vit.embeddings.patch_embedding",
    "v.position_embd": "vit.embeddings.position_embedding",
    "v.post_ln": "vit.post_layernorm",
    **{f"v.blk.{{}}.ln{x}": f"vit.encoder.layers.{{}}.layer_norm{x}" for x in "12"},
    **{
        f"v.blk.{{}}.attn_{x}": f"vit.encoder.layers.{{}}.self_attn.{x}_proj"
        for x in ("q", "k", "v", "out")
    },
    "v.blk.{}.ffn_up": "vit.encoder.layers.{}.mlp.fc1",
    "v.blk.{}.ffn_down": "vit.encoder.layers.{}.mlp.fc2",
    "mm.model.fc": "projector",
    "mm.soft_emb_norm": "projector.mm_soft_emb_norm",
}
_QWEN = {
    "v.patch_embd": "patch_embed.proj",
    "v.position_embd": "pos_embed",
    **{f"v.blk.{{}}.ln{x}": f"blocks.{{}}.norm{x}" for x in "12"},
    "v.blk.{}.attn_qkv": "blocks.{}.attn.qkv",
    "v.blk.{}.attn_out": "blocks.{}.attn.proj",
}
_NAMES = {
    "gemma3": _SIGLIP,
    "idefics3": _SIGLIP,
    "qwen2.5vl_merger": _QWEN
    | {f"v.blk.{{}}.ffn_{x}": f"blocks.{{}}.mlp.{x}_proj" for x in ("gate", "up", "down")}
    | {"v.post_ln": "merger.ln_q", "mm.0": "merger.mlp.0", "mm.2": "merger.mlp.2"},
    "qwen3vl_merger": _QWEN
    | {
        "v.blk.{}.ffn_up": "blocks.{}.mlp.linear_fc1",
        "v.blk.{}.ffn_down": "blocks.{}.mlp.linear_fc2",
    }
    | {"v.post_ln": "merger.norm", "mm.0": "merger.linear_fc1", "mm.2": "merger.linear_fc2"}
    | {f"v.deepstack.{{}}.fc{x}": f"deepstack_merger_list.{{}}.linear_fc{x}" for x in "12"}
    | {"v.deepstack.{}.norm": "deepstack_merger_list.{}.norm"},
}
_NUMBERED = re.compile(r"(?P<run>v\.(blk|deepstack))\.(?P<index>\d{1,6})(?P<rest>\..*)")
_PATCHES, _LATER_PATCHES = "v.patch_embd.weight", "v.patch_embd.weight.1"  # for a pair of frames


def tower_tensors(header: GgufHeader, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
    """`read` gives the plain values of one, in its own shape."""
    kind = projector_type(header) or ""
    held = {name: read(name) for name in header.tensors if name.startswith(TOWER_STARTS)}
    try:
        held = _in_original_shapes(held, joins_qkv=kind.startswith("qwen"))
    except (KeyError, IndexError, RuntimeError) as error:
        raise StartupError("the tensors of the mmproj file do not fit each other") from error
    matches = (_NUMBERED.fullmatch(name) for name in held if name.startswith("v.deepstack."))
    deep_layers = sorted({int(match["index"]) for match in matches if match})
    tensors = {}
    for name, x in held.items():
        index = 0
        if match := _NUMBERED.fullmatch(name):
            name, index = f"{match['run']}.{{}}{match['rest']}", int(match["index"])
            index = deep_layers.index(index) if "deepstack" in match["run"] else index
        stem, _, suffix = name.rpartition(".")
        own = f"{_NAMES.get(kind, {}).get(stem, stem)}.{suffix}".replace("{}", str(index))
        if stem == "mm.input_projection":
            own = "projector.mm_input_projection_weight"
        tensors[f"tower.{own}"] = x.float() - 1 if stem == "mm.soft_emb_norm" else x
    return tensors


def _in_original_shapes(held: dict[str, Tensor], *, joins_qkv: bool) -> dict[str, Tensor]:
    if _LATER_PATCHES in held:
        held[_PATCHES] = torch.stack([held[_PATCHES], held.pop(_LATER_PATCHES)], 2)
    for name in [name for name in held if ".attn_q." in name and joins_qkv]:
        parts = [held.pop(name.replace(".attn_q.", f".attn_{x}.")) for x in "qkv"]
        held[name.replace(".attn_q.", ".attn_qkv.")] = torch.cat(parts)
    first = held["v.blk.0.ffn_up.weight"]
    if first.shape[0] >= first.shape[1]:
        return held
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}  # as early files have them
    return {re.sub("ffn_(up|down)", lambda x: other[x[0]], name): x for name, x in held.items()}

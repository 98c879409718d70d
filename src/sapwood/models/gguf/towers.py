"""An `mmproj` file's tensors, as the vision towers name and shape them."""

import re
from collections.abc import Callable

import torch
from torch import Tensor

from sapwood.models.gguf.header import GgufHeader
from sapwood.models.gguf.projectors import TOWER_STARTS, projector_type
from sapwood.protocol.errors import StartupError

# For a whole name, or one less its suffix, in which `{}` stands for a layer's index.
_VIT = {
    "v.patch_embd": "vit.embeddings.patch_embedding",
    "v.position_embd": "vit.embeddings.position_embedding",
    **{f"v.blk.{{}}.ln{x}": f"vit.encoder.layers.{{}}.layer_norm{x}" for x in "12"},
    **{
        f"v.blk.{{}}.attn_{x}": f"vit.encoder.layers.{{}}.self_attn.{x}_proj"
        for x in ("q", "k", "v", "out")
    },
    "v.blk.{}.ffn_up": "vit.encoder.layers.{}.mlp.fc1",
    "v.blk.{}.ffn_down": "vit.encoder.layers.{}.mlp.fc2",
}
_LLAVA = _VIT | {
    "v.class_embd": "vit.embeddings.class_embedding",
    "v.pre_ln": "vit.pre_layrnorm",
    "mm.0": "projector.linear_1",
    "mm.2": "projector.linear_2",
    "model.image_newline": "newline",
}
_SIGLIP = _VIT | {
    "v.post_ln": "vit.post_layernorm",
    "mm.model.fc": "projector",
    "mm.input_projection.weight": "projector.mm_input_projection_weight",
    "mm.soft_emb_norm": "projector.mm_soft_emb_norm",
}
_QWEN = {
    "v.patch_embd": "patch_embed.proj",
    "v.position_embd": "pos_embed",
    **{f"v.blk.{{}}.ln{x}": f"blocks.{{}}.norm{x}" for x in "12"},
    "v.blk.{}.attn_qkv": "blocks.{}.attn.qkv",
    "v.blk.{}.attn_out": "blocks.{}.attn.proj",
}
_GEMMA4_LAYER = {
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"attn_{x}": f"self_attn.{x[0]}_proj" for x in ("q", "k", "v", "out")},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}
_GEMMA4 = {f"v.blk.{{}}.{x}": f"encoder.layers.{{}}.{y}" for x, y in _GEMMA4_LAYER.items()}
_GEMMA4 |= {
    # These names are matched whole. A matrix that may be clipped lies one module further in.
    **{f"{x}.weight": f"{y}.linear.weight" for x, y in _GEMMA4.items() if y.endswith("_proj")},
    "v.position_embd.weight": "patch_embedder.position_embedding_table",
    "v.std_bias": "std_bias",
    "v.std_scale": "std_scale",
    "v.patch_embd": "patch_embedder.input_proj",
    "mm.input_projection": "embedding_projection",
}
_GEMMA4_UNIFIED = {
    "v.patch_norm.1": "patch_ln1",
    "v.patch_embd": "patch_dense",
    "v.patch_norm.2": "patch_ln2",
    "v.position_embd.weight": "pos_embedding",
    "v.patch_norm.3": "pos_norm",
    "mm.input_projection": "embedding_projection",
}
_NAMES = {
    "gemma4uv": _GEMMA4_UNIFIED,
    "gemma4v": _GEMMA4,
    "gemma3": _SIGLIP,
    "idefics3": _SIGLIP,
    "mlp": _LLAVA,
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
_UNUSED = ("a.", "mm.a.", "v.head.")  # for sound, and for SigLIP's own pooling
_NUMBERED = re.compile(r"(?P<run>v\.(blk|deepstack))\.(?P<index>\d{1,6})(?P<rest>\..*)")
_PATCHES, _LATER_PATCHES = "v.patch_embd.weight", "v.patch_embd.weight.1"  # for a pair of frames
_PLACES = "v.position_embd.weight"


def tower_tensors(header: GgufHeader, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
    """`read` gives the plain values of one, in its own shape."""
    kind = projector_type(header) or ""
    seeing = (x for x in header.tensors if x.startswith(TOWER_STARTS) and not x.startswith(_UNUSED))
    held, names = {name: read(name) for name in seeing}, _NAMES.get(kind, {})
    try:
        held = _in_original_shapes(held, kind)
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
        own = names.get(name, f"{names.get(stem, stem)}.{suffix}").replace("{}", str(index))
        tensors[f"tower.{own}"] = x.float() - 1 if stem == "mm.soft_emb_norm" else x
    return tensors


def _in_original_shapes(held: dict[str, Tensor], kind: str) -> dict[str, Tensor]:
    if kind == "gemma4uv":  # whose patches have their colours last, and their table its two axes
        for name in _PATCHES, "v.patch_norm.1.weight", "v.patch_norm.1.bias":
            held[name] = held[name].unflatten(-1, (3, -1)).mT.flatten(-2)
        return held | {_PLACES: held[_PLACES].transpose(0, 1)}
    if kind == "gemma4v":  # whose patches have their colours last
        held[_PATCHES] = held[_PATCHES].permute(0, 2, 3, 1)
    if _LATER_PATCHES in held:
        held[_PATCHES] = torch.stack([held[_PATCHES], held.pop(_LATER_PATCHES)], 2)
    for name in [name for name in held if ".attn_q." in name and kind.startswith("qwen")]:
        parts = [held.pop(name.replace(".attn_q.", f".attn_{x}.")) for x in "qkv"]
        held[name.replace(".attn_q.", ".attn_qkv.")] = torch.cat(parts)
    first = held["v.blk.0.ffn_up.weight"]
    if first.shape[0] >= first.shape[1]:
        return held
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}  # as early files have them
    return {re.sub("ffn_(up|down)", lambda x: other[x[0]], name): x for name, x in held.items()}

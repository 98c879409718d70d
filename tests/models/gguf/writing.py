"""Tiny checkpoints as GGUF files, changed in the ways that llama.cpp's converter changes them."""

import json
import re
from collections import defaultdict
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file
from tokenizers.pre_tokenizers import ByteLevel

from sapwood.models.adapters.config import CONFIG, WEIGHTS
from tests.kernels.blocks import TYPES, random_rows
from tests.models.driving import store, stored

KINDS = gguf.GGMLQuantizationType
_ARCHITECTURES = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attention.sliding_window": "sliding_window",
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
# All but three rare bytes, and then "ab", a start and an end.
TOKENS = [*sorted(ByteLevel.alphabet())[:-3], "ab", "<s>", "<|im_end|>"]
VOCABULARY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "qwen2",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [1] * 254 + [3, 3],
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.bos_token_id": 254,
    "tokenizer.ggml.add_bos_token": True,
    "tokenizer.chat_template": "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}",
}


def write(path, metadata, tensors=None, **options):
    """Each tensor is an array, or bytes by rows with the name of their type."""
    metadata = dict(metadata)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", "llama"), **options)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, x in (tensors or {}).items():
        data, kind = x if isinstance(x, tuple) else (x, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind and KINDS[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def converted(folder, architecture, types=None, *, keys=None, extra=None):
    """What `write` takes. `types` names a type for the matrices that each pattern finds.

    Those get random blocks, and the folder gets what they stand for, so it stays the oracle.
    """
    config, plain = json.loads((Path(folder) / "config.json").read_text()), stored(folder)
    own = {key: config[x] for key, names in _KEYS.items() for x in names.split() if config.get(x)}
    if rope := config.get("rope_parameters"):
        own["rope.freq_base"] = rope.get("full_attention", rope)["rope_theta"]
        own["rope.dimension_count"] = int(config["head_dim"] * rope.get("partial_rotary_factor", 1))
    if heads := config.get("linear_num_value_heads"):
        own["ssm.inner_size"] = heads * config["linear_value_head_dim"]
    own = {f"{architecture}.{key}": x for key, x in (own | (keys or {})).items()}
    names, members = gguf.TensorNameMap(_ARCHITECTURES[architecture], 9), defaultdict(list)
    for seed, (name, x) in enumerate(sorted(plain.items())):
        kind = next((y for each, y in (types or {}).items() if re.search(each, name)), None)
        rows, columns = _places(architecture, config, name, x)
        if kind and x.ndim == 2 and x.shape[1] % TYPES[kind].num_weights == 0:
            blocks = random_rows(kind, *x.shape, seed)
            plain[name] = blocks.decode()[rows.argsort()][:, columns.argsort()].contiguous()
            held = blocks.data.numpy(), kind
        else:
            x = x[rows][..., columns] if x.ndim == 2 else x[rows]
            held = _changed(architecture, name, x).numpy(), None
        spelt = re.sub(r"experts\.\d+\.", "experts.", name).replace("dt_bias", "dt_proj.bias")
        spelt = spelt.replace("language_model.", "")
        if new := names.get_name(spelt, try_suffixes=(".weight", ".bias")):
            members[new].append(held)
    store(folder, plain)
    tensors = {
        name: (np.stack([x for x, _ in held]) if "_exps" in name else held[0][0], held[0][1])
        for name, held in members.items()
    }
    return {"general.architecture": architecture} | own | VOCABULARY, tensors | (extra or {})


def converted_adapter(folder, base, architecture):
    """What `write` takes for a PEFT folder."""
    config, stated = (
        json.loads(Path(x).read_text()) for x in (f"{base}/config.json", f"{folder}/{CONFIG}")
    )
    names, tensors = gguf.TensorNameMap(_ARCHITECTURES[architecture], 9), {}
    for key, x in load_file(f"{folder}/{WEIGHTS}").items():
        module, _, half = key.removeprefix("base_model.model.").partition(".lora_")
        if ("B" in half) != ("out_proj" in module):  # whose columns move, and not its rows
            rows, columns = _places(architecture, config, module, x)
            x = x[rows][:, columns]
        name = f"{names.get_name(module)}.weight.lora_{'b' if 'B' in half else 'a'}"
        tensors[name] = (x.T if half == "embedding_A" else x).numpy()
    metadata = {"general.architecture": architecture, "general.type": "adapter"}
    return metadata | {
        "adapter.type": "lora",
        "adapter.lora.alpha": 1.0 * stated["lora_alpha"],
    }, tensors


def _changed(architecture, name, x):
    if name.endswith("A_log"):
        return -x.exp()
    if name.endswith("norm.weight") and architecture.startswith(("gemma", "qwen35", "qwen3next")):
        return x if "linear_attn" in name else x + 1
    return x.squeeze()


def _places(architecture, config, name, x):
    """Which of the checkpoint's rows each of the file's is, and likewise its columns."""
    rows, columns = torch.arange(len(x)), torch.arange(x.shape[-1])
    if architecture in ("llama", "mistral3", "nemotron_h") and re.search("[qk]_proj", name):
        rows = rows.view(-1, 2, config["head_dim"] // 2).mT.flatten()
    if ".linear_attn." not in name or ".norm." in name or architecture == "qwen3next":
        return rows, columns
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]

    def in_turn(places):
        return places.view(keys, values // keys, -1).transpose(0, 1).flatten()

    if "out_proj" in name:
        return rows, in_turn(columns)
    first = 2 * keys * config["linear_key_head_dim"] * ("qkv" in name or "conv1d" in name)
    return torch.cat([rows[:first], in_turn(rows[first:])]), columns

"""Writes a GGUF file of random blocks in the shape of a Llama, with the types that Q4_K_M gives.

Usage: python benchmarks/random_q4_k_m.py CONFIG.json FILE.gguf

It has no tokenizer: `sapwood bench FILE.gguf --skip-tokenizer-init` times it.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

Q4_K, Q6_K = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K
DRAWN_ROWS = 1024  # a taller matrix repeats them
# Where a block's float16 scales lie, and those that give weights a deviation of about 0.02.
SCALES = {Q4_K: (0, [8e-5, 6e-4]), Q6_K: (208, [1.5e-5])}


def matrices(config: dict[str, Any]) -> Iterator[tuple[str, int, int, gguf.GGMLQuantizationType]]:
    width, inner = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    yield "token_embd", config["vocab_size"], width, Q4_K
    yield "output", config["vocab_size"], width, Q6_K
    count = config["num_hidden_layers"]
    for index in range(count):
        is_inner = count // 8 <= index < 7 * count // 8
        finer = Q4_K if is_inner and (index - count // 8) % 3 != 2 else Q6_K
        yield f"blk.{index}.attn_q", width, width, Q4_K
        yield f"blk.{index}.attn_k", keys, width, Q4_K
        yield f"blk.{index}.attn_v", keys, width, finer
        yield f"blk.{index}.attn_output", width, width, Q4_K
        yield f"blk.{index}.ffn_gate", inner, width, Q4_K
        yield f"blk.{index}.ffn_up", inner, width, Q4_K
        yield f"blk.{index}.ffn_down", width, inner, finer


def random_rows(
    rng: np.random.Generator, num_rows: int, width: int, kind: gguf.GGMLQuantizationType
) -> np.ndarray:
    (num_weights, num_bytes), (start, scales) = gguf.GGML_QUANT_SIZES[kind], SCALES[kind]
    blocks = rng.integers(0, 256, (DRAWN_ROWS, width // num_weights, num_bytes), np.uint8)
    blocks[..., start : start + 2 * len(scales)] = np.array(scales, np.float16).view(np.uint8)
    return np.resize(blocks, (num_rows, blocks[0].size))


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a Q4_K_M file of random blocks.")
    parser.add_argument("config", type=Path)
    parser.add_argument("file", type=Path)
    args = parser.parse_args()
    config, rng = json.loads(args.config.read_text()), np.random.default_rng(0)
    writer = gguf.GGUFWriter(args.file, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    layers = range(config["num_hidden_layers"])
    for name in "output", *(f"blk.{index}.{of}" for index in layers for of in ("attn", "ffn")):
        writer.add_tensor(f"{name}_norm.weight", np.ones(config["hidden_size"], np.float32))
    for name, num_rows, width, kind in matrices(config):
        writer.add_tensor(f"{name}.weight", random_rows(rng, num_rows, width, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()

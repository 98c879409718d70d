"""Lets llama.cpp and Sapwood serve random weights in the shape of a dense Qwen3.5, for a race.

Usage: python benchmarks/cpu/random_gguf.py CONFIG.json FOLDER [--type f16|bf16|q8_0]

FOLDER gets the text model's config and a made-up tokenizer, for `sapwood serve --load-format
dummy`, and a GGUF file with the same vocabulary.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Config = dict[str, Any]
END = "<|endoftext|>"
DRAWN_ROWS = 4096  # a taller matrix repeats them


def write_tokenizer(folder: Path, config: Config) -> list[str]:
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += ["ab", *(f"w{id}" for id in range(len(tokens) + 1, config["vocab_size"]))]
    tokens[config["eos_token_id"]] = END
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))
    return tokens


def describe(writer: gguf.GGUFWriter, config: Config, tokens: list[str]) -> None:
    rope, heads = config["rope_parameters"], config["linear_num_value_heads"]
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_full_attention_interval(config["full_attention_interval"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_inner_size(heads * config["linear_value_head_dim"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token == END else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def shapes(config: Config) -> Iterator[tuple[str, tuple[int, ...]]]:
    """With the projections joined, as recent versions of llama.cpp take them."""
    width, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    heads, value_size = config["linear_num_value_heads"], config["linear_value_head_dim"]
    values = heads * value_size
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    mixers = {
        "full_attention": {
            "attn_qkv.weight": (2 * queries + 2 * keys, width),
            "attn_q_norm.weight": (size,),
            "attn_k_norm.weight": (size,),
            "attn_output.weight": (width, queries),
        },
        "linear_attention": {
            "attn_qkv_gate.weight": (channels + values, width),
            "ssm_beta_alpha.weight": (2 * heads, width),
            "ssm_conv1d.weight": (channels, config["linear_conv_kernel_dim"]),
            "ssm_dt.bias": (heads,),
            "ssm_a": (heads,),
            "ssm_norm.weight": (value_size,),
            "ssm_out.weight": (width, values),
        },
    }
    common = {
        "attn_norm.weight": (width,),
        "post_attention_norm.weight": (width,),
        "ffn_gate.weight": (inner, width),
        "ffn_up.weight": (inner, width),
        "ffn_down.weight": (width, inner),
    }
    yield "token_embd.weight", (config["vocab_size"], width)
    yield "output_norm.weight", (width,)
    if not config.get("tie_word_embeddings"):
        yield "output.weight", (config["vocab_size"], width)
    for index, kind in enumerate(config["layer_types"]):
        for name, shape in (mixers[kind] | common).items():
            yield f"blk.{index}.{name}", shape


def add_weights(writer: gguf.GGUFWriter, config: Config, kind: gguf.GGMLQuantizationType) -> None:
    rng = np.random.default_rng(0)
    for name, shape in shapes(config):
        if len(shape) == 1:  # ssm_a is -exp(A_log)
            writer.add_tensor(name, np.full(shape, -0.1 if "ssm_a" in name else 1, np.float32))
        elif "conv1d" in name:
            writer.add_tensor(name, rng.standard_normal(shape, np.float32) / 2)
        else:
            drawn = rng.standard_normal((min(shape[0], DRAWN_ROWS), shape[1]), np.float32)
            rows = gguf.quantize(drawn * config["initializer_range"], kind)
            writer.add_tensor(name, np.resize(rows, (shape[0], rows.shape[1])), raw_dtype=kind)


def main() -> None:
    parser = argparse.ArgumentParser(description="Write random weights for llama.cpp.")
    parser.add_argument("config", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--type", choices=["f16", "bf16", "q8_0"], default="f16")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    config = json.loads(args.config.read_text())["text_config"]
    config["architectures"] = ["Qwen3_5ForCausalLM"]
    (args.folder / "config.json").write_text(json.dumps(config))
    writer = gguf.GGUFWriter(args.folder / f"{args.type}.gguf", "qwen35")
    describe(writer, config, write_tokenizer(args.folder, config))
    add_weights(writer, config, gguf.GGMLQuantizationType[args.type.upper()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()

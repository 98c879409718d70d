"""For each of the format's architectures, the family and its own keys of config.json."""

from collections.abc import Callable
from typing import Any

from sapwood.models.gguf.metadata import GgufMetadata

Fields = dict[str, Any]
_SIGMOID = 2  # as expert_gating_func
_LARGEST_GEMMAS = {"gemma2": 46, "gemma3": 62}  # by their layers


def _llama(file: GgufMetadata) -> Fields:
    if file.get("expert_count", 0):
        return {"family": "Mixtral", "sliding_window": None} | _local_experts(file)
    return {"family": "Llama"} | _biases(file)


def _biases(file: GgufMetadata) -> Fields:
    return {"attention_bias": file.has("attn_q.bias"), "mlp_bias": file.has("ffn_up.bias")}


def _local_experts(file: GgufMetadata) -> Fields:
    return {
        "num_local_experts": file.get("expert_count"),
        "num_experts_per_tok": file.get("expert_used_count"),
        "intermediate_size": file.rows("ffn_up_exps") or file.rows("ffn_gate_up_exps") // 2,
    }


def _experts(file: GgufMetadata, count_key: str = "num_experts") -> Fields:
    count, chosen, width = _local_experts(file).values()
    return {count_key: count, "num_experts_per_tok": chosen, "moe_intermediate_size": width}


def _balanced_experts(file: GgufMetadata) -> Fields:
    fields = _experts(file, "n_routed_experts")
    return fields | {
        "n_shared_experts": file.rows("ffn_up_shexp") // fields["moe_intermediate_size"],
        "first_k_dense_replace": file.get("leading_dense_block_count", 0),
        "routed_scaling_factor": file.get("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": file.get("expert_weights_norm", False),
        "n_group": file.get("expert_group_count", 0) or 1,
        "topk_group": file.get("expert_group_used_count", 0) or 1,
        "num_nextn_predict_layers": file.num_drafts,
    }


def _qwen2_moe(file: GgufMetadata) -> Fields:
    shared = {"shared_expert_intermediate_size": file.rows("ffn_up_shexp")}
    return {"family": "Qwen2Moe", "mlp_only_layers": _dense_layers(file)} | _experts(file) | shared


def _qwen3_moe(file: GgufMetadata) -> Fields:
    return _qwen2_moe(file) | _biases(file) | {"family": "Qwen3Moe", "norm_topk_prob": True}


def _dense_layers(file: GgufMetadata) -> list[int]:
    return [index for index, has in enumerate(file.layers_with("ffn_up.weight")) if has]


def _qwen3_5(file: GgufMetadata) -> Fields:
    """Qwen3-Next too, whose delta rule a file holds in the same pieces."""
    value_heads = file.get("ssm.time_step_rank")
    kinds = "full_attention", "linear_attention"
    fields = {
        "family": "Qwen3_5Text",
        "layer_types": [kinds[has] for has in file.layers_with("ssm_out.weight")],
        "linear_num_key_heads": file.get("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": file.get("ssm.state_size"),
        "linear_value_head_dim": file.get("ssm.inner_size") // value_heads,
        "linear_conv_kernel_dim": file.get("ssm.conv_kernel"),
        "mtp_num_hidden_layers": file.num_drafts,
        "attention_bias": file.has("attn_q.bias"),
    }
    if not file.get("expert_count", 0):
        return fields
    return _qwen2_moe(file) | fields | {"family": "Qwen3_5MoeText"}


def _gemma2(file: GgufMetadata) -> Fields:
    """The file does not hold the scale of scores, which is the usual one but in the largest."""
    size = file.get("attention.key_length")
    if file.num_layers == _LARGEST_GEMMAS.get(file.architecture):
        size = file.get("embedding_length") // file.get("attention.head_count")
    window = file.get("attention.sliding_window", 4096 if file.architecture == "gemma2" else 0)
    fields = {
        "family": "Gemma2",
        "query_pre_attn_scalar": size,
        "attn_logit_softcapping": file.get("attn_logit_softcapping", None) or None,
        "final_logit_softcapping": file.get("final_logit_softcapping", None) or None,
    }
    if not window:
        return fields | {"sliding_window": None, "sliding_window_pattern": 1}
    return fields | {"sliding_window": window} | _window_pattern(file, "sliding_window_pattern")


def _window_pattern(file: GgufMetadata, period_key: str) -> Fields:
    key, kinds = "attention.sliding_window_pattern", ("full_attention", "sliding_attention")
    if file.is_by_layer(key):
        return {"layer_types": [kinds[bool(slides)] for slides in file.by_layer(key)]}
    return file.fields(**{period_key: key})


def _gemma3(file: GgufMetadata) -> Fields:
    local = file.fields(rope_local_base_freq="rope.freq_base_swa")
    return _gemma2(file) | local | {"family": "Gemma3"}


def _gemma_embedding(file: GgufMetadata) -> Fields:
    return _gemma3(file) | {"use_bidirectional_attention": True}


def _gemma4(file: GgufMetadata) -> Fields:
    fields, widths = _gemma3(file), file.by_layer("feed_forward_length")
    counts = dict(zip(fields["layer_types"], file.by_layer("attention.head_count_kv"), strict=True))
    has_keys, has_values = (file.layers_with(f"attn_{of}.weight") for of in "kv")
    fields |= {
        "family": "Gemma4",
        "head_dim": file.get("attention.key_length_swa"),
        "global_head_dim": file.get("attention.key_length"),
        "partial_rotary_factor": None,
        "num_key_value_heads": counts.get("sliding_attention", counts["full_attention"]),
        "num_global_key_value_heads": counts["full_attention"],
        "attention_k_eq_v": has_keys != has_values,
        "num_kv_shared_layers": file.get("attention.shared_kv_layers", 0),
        "intermediate_size": min(widths),
        "use_double_wide_mlp": len(set(widths)) > 1,
        "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": file.rows("per_layer_token_embd"),
    }
    if not file.get("expert_count", 0):
        return fields
    chosen = file.get("expert_used_count")
    return fields | _experts(file) | {"enable_moe_block": True, "top_k_experts": chosen}


def _phi3(file: GgufMetadata) -> Fields:
    return {
        "family": "Phi3",
        "sliding_window": file.get("attention.sliding_window", 0) or None,
        "original_max_position_embeddings": file.get("rope.scaling.original_context_length", None),
    }


def _granite(file: GgufMetadata) -> Fields:
    """The first MiniCPMs too, whose scalings a file holds in the same terms."""
    size = file.get("embedding_length") // file.get("attention.head_count")
    fields = {"family": "Granite", "attention_multiplier": size**-0.5} | _biases(file)
    fields |= file.fields(
        attention_multiplier="attention.scale",
        embedding_multiplier="embedding_scale",
        residual_multiplier="residual_scale",
        logits_scaling="logit_scale",
    )
    if not file.get("expert_count", 0):
        return fields
    shared = {"shared_intermediate_size": file.rows("ffn_up_shexp")}
    return fields | _local_experts(file) | shared | {"family": "GraniteMoe"}


def _granite_hybrid(file: GgufMetadata) -> Fields:
    dense = {"num_local_experts": 0, "shared_intermediate_size": file.rows("ffn_up")}
    own = {
        "family": "GraniteMoeHybrid",
        "layer_types": ["mamba" if has else "attention" for has in file.layers_with("ssm_a")],
        "position_embedding_type": "rope" if file.get("rope.scaling.finetuned", True) else "nope",
        "mamba_n_heads": file.get("ssm.time_step_rank"),
        "mamba_n_groups": file.get("ssm.group_count"),
        "mamba_d_state": file.get("ssm.state_size"),
        "mamba_d_conv": file.get("ssm.conv_kernel"),
        "mamba_expand": file.get("ssm.inner_size") // file.get("embedding_length"),
        "mamba_conv_bias": file.has("ssm_conv1d.bias"),
        "mamba_proj_bias": file.has("ssm_in.bias"),
    }
    return dense | _granite(file) | own


def _nemotron_h(file: GgufMetadata) -> Fields:
    marks = {"mamba": "ssm_a", "attention": "attn_output.weight", "moe": "ffn_gate_inp.weight"}
    found, heads = map(file.layers_with, marks.values()), file.get("ssm.time_step_rank")
    kinds = [[*marks, "mlp"][[*has, True].index(True)] for has in zip(*found, strict=True)]
    fields = _biases(file) | {
        "family": "NemotronH",
        "layers_block_type": kinds,
        "intermediate_size": file.rows("ffn_up") or 1,
        "mlp_bias": file.has("ffn_up.bias") or file.has("ffn_up_shexp.bias"),
        "mamba_num_heads": heads,
        "mamba_head_dim": file.get("ssm.inner_size") // heads,
        "n_groups": file.get("ssm.group_count"),
        "ssm_state_size": file.get("ssm.state_size"),
        "conv_kernel": file.get("ssm.conv_kernel"),
        "use_conv_bias": file.has("ssm_conv1d.bias"),
        "use_bias": file.has("ssm_in.bias"),
    }
    if "moe" not in kinds:
        return fields
    shared = {
        "n_shared_experts": 1,
        "moe_shared_expert_intermediate_size": file.rows("ffn_up_shexp"),
        "moe_latent_size": file.rows("ffn_latent_down") or None,
    }
    return fields | _balanced_experts(file) | shared


def _lfm2(file: GgufMetadata) -> Fields:
    convolves = file.layers_with("shortconv.conv.weight")
    fields = {
        "family": "Lfm2",
        "layer_types": ["conv" if has else "full_attention" for has in convolves],
        "conv_L_cache": file.get("shortconv.l_cache"),
        "conv_bias": file.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }
    if not file.get("expert_count", 0):
        return fields
    own = {
        "family": "Lfm2Moe",
        "num_dense_layers": file.get("leading_dense_block_count", 0),
        "use_expert_bias": file.has("exp_probs_b.bias"),
        "routed_scaling_factor": file.get("expert_weights_scale", 0) or 1.0,
    }
    return fields | _experts(file) | own


def _gpt_oss(file: GgufMetadata) -> Fields:
    window = {"sliding_window": file.get("attention.sliding_window")}
    return {"family": "GptOss"} | _local_experts(file) | window


def _glm4_moe(file: GgufMetadata) -> Fields:
    norms = {"use_qk_norm": file.has("attn_q_norm.weight")}
    return {"family": "Glm4Moe"} | _balanced_experts(file) | _biases(file) | norms


def _latent(file: GgufMetadata) -> Fields:
    rotary, size = file.get("rope.dimension_count"), file.get("attention.key_length")
    return {
        "head_dim": None,
        "partial_rotary_factor": None,
        "num_key_value_heads": None,
        "kv_lora_rank": file.get("attention.kv_lora_rank"),
        "q_lora_rank": file.rows("attn_q_a") or None,
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": file.get("attention.key_length_mla", size) - rotary,
        "v_head_dim": file.shape("attn_output.weight")[1] // file.get("attention.head_count"),
    }


def _deepseek(file: GgufMetadata) -> Fields:
    fields = _latent(file) | _balanced_experts(file)
    if file.has("exp_probs_b.bias") or file.get("expert_gating_func", 0) == _SIGMOID:
        return fields | {"family": "DeepseekV3"}
    method = "group_limited_greedy" if fields["n_group"] > 1 else "greedy"
    return fields | {"family": "DeepseekV2", "topk_method": method}


def _minicpm3(file: GgufMetadata) -> Fields:
    """The file does not hold its scalings. These are the published model's."""
    scalings = {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 256}
    return {"family": "MiniCPM3"} | _latent(file) | scalings


def _stablelm(file: GgufMetadata) -> Fields:
    return {
        "family": "StableLm",
        "use_qkv_bias": file.has("attn_q.bias"),
        "qk_layernorm": file.has("attn_q_norm.weight"),
        "use_parallel_residual": not file.has("ffn_norm.weight"),
    }


def _bert(file: GgufMetadata) -> Fields:
    """RoBERTa too: the converter cuts off the positions that it skips."""
    positions = {"max_position_embeddings": file.rows("position_embd")}
    types = file.rows("token_types")
    return {"family": "Bert" if types else "DistilBert", "type_vocab_size": types} | positions


def _modernbert(file: GgufMetadata) -> Fields:
    fields = file.fields(
        local_attention="attention.sliding_window",
        global_rope_theta="rope.freq_base",
        local_rope_theta="rope.freq_base_swa",
        hidden_act="hidden_activation",
    )
    own = {
        "family": "ModernBert",
        "norm_bias": file.has("output_norm.bias"),
        "attention_bias": file.has("attn_qkv.bias"),
        "mlp_bias": file.has("ffn_up.bias"),
        "classifier_bias": file.has("cls.bias"),
        "classifier_pooling": "mean",  # as llama.cpp has it, since the file does not say
    }
    return fields | own | _window_pattern(file, "global_attn_every_n_layers")


ARCHITECTURES: dict[str, Callable[[GgufMetadata], Fields]] = {
    "bert": _bert,
    "deepseek2": _deepseek,
    "gemma": lambda file: {"family": "Gemma"},
    "gemma-embedding": _gemma_embedding,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
    "gpt2": lambda file: {"family": "GPT2", "n_inner": file.rows("ffn_up")},
    "granite": _granite,
    "granitehybrid": _granite_hybrid,
    "granitemoe": _granite,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2,
    "llama": _llama,
    "minicpm": _granite,
    "minicpm3": _minicpm3,
    "minimax-m2": lambda file: {"family": "MiniMaxM2"} | _local_experts(file),
    "mistral3": _llama,
    "modern-bert": _modernbert,
    "nemotron_h": _nemotron_h,
    "nemotron_h_moe": _nemotron_h,
    "nomic-bert": lambda file: {"family": "NomicBert", "type_vocab_size": file.rows("token_types")},
    "phi3": _phi3,
    "qwen2": lambda file: {"family": "Qwen2"},
    "qwen2moe": _qwen2_moe,
    "qwen2vl": lambda file: {"family": "Qwen2"},
    "qwen3": lambda file: {"family": "Qwen3"} | _biases(file),
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5,
    "qwen3moe": _qwen3_moe,
    "qwen3next": _qwen3_5,
    "qwen3vl": lambda file: {"family": "Qwen3"},
    "qwen3vlmoe": _qwen3_moe,
    "stablelm": _stablelm,
    "xverse": _llama,
}
ENCODERS = ("bert", "modern-bert", "nomic-bert")

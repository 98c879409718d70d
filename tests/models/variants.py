"""A tiny checkpoint of each form of each family, and a model of transformers that equals it."""

import shutil
from functools import partial

from tests.checkpoints import tiny_checkpoint
from tests.models.driving import edit_json, store, stored

WINDOWED = {"use_sliding_window": True, "sliding_window": 7}
FIRST_SLIDES = ["sliding_attention", "full_attention"]
UNGROUPED = {"num_key_value_heads": 4}
# Caps so low that they bend every score.
GEMMA2 = {"sliding_window": 7, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
GEMMA3_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
}
GEMMA4 = {
    "sliding_window": 7,
    "layer_types": FIRST_SLIDES,
    "final_logit_softcapping": 3.0,
    "rms_norm_eps": 0.01,
    "global_head_dim": 32,
    "rope_parameters": GEMMA3_ROPES
    | {
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 900.0,
        }
    },
}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 32,
}
GEMMA4_MOE = GEMMA4_LARGE | GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 0}
# Layers 3 and 4 read the keys of layers 2 and 1.
GEMMA4_SMALL = GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": [*FIRST_SLIDES, "sliding_attention", *FIRST_SLIDES],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 256,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [2.0, 3.0, 4.0, 5.0, 6.0, 7.0],
    "partial_rotary_factor": 0.75,
}
PHI3 = {"pad_token_id": None}
QWEN_MOE = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
LATENT = UNGROUPED | {
    "kv_lora_rank": 32,
    "q_lora_rank": 48,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
}
DEEPSEEK = LATENT | {
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.7,
    "n_group": 4,
    "topk_group": 2,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 500.0,
        "factor": 8.0,
        "original_max_position_embeddings": 1024,
        "mscale": 0.7,
        "mscale_all_dim": 1.1,
    },
}
GLM = {key: x for key, x in DEEPSEEK.items() if key not in LATENT and key != "rope_parameters"}
GLM |= {"n_routed_experts": 12, "n_group": 1, "topk_group": 1}
GLM_LITE = LATENT | GLM | {"qk_nope_head_dim": 48, "v_head_dim": 64}
DELTA = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "partial_rotary_factor": 0.5,
}
DELTA_MOE = DELTA | QWEN_MOE | {"shared_expert_intermediate_size": 64}
LFM2 = {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3, "norm_eps": 0.1}
NEMOTRON = {
    "hybrid_override_pattern": "M-M*-",
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 32,
    "chunk_size": 16,
    "layer_norm_epsilon": 0.1,
}
NEMOTRON_MOE = NEMOTRON | GLM | {"hybrid_override_pattern": "ME*EM"}
NEMOTRON_MOE |= {"moe_shared_expert_intermediate_size": 64}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.15,
    "logits_scaling": 1.5,
    "rms_norm_eps": 0.1,
}
GRANITE4 = GRANITE | {
    "layer_types": ["mamba", "attention", "mamba"],
    "num_hidden_layers": 3,
    "position_embedding_type": "nope",
    "shared_intermediate_size": 64,
    "mamba_n_heads": 8,
    "mamba_d_state": 32,
    "mamba_chunk_size": 16,
}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}


def shipped(model_type, **fields):
    """A family that transformers has: the checkpoint is its own oracle."""
    return partial(_shipped, model_type, fields)


def _shipped(model_type, fields, folder):
    return tiny_checkpoint(folder, model_type, **fields), folder


def _copy(oracle, architecture, model_type, **changes):
    ours = shutil.copytree(oracle, oracle.with_name("ours"))
    edit_json(ours / "config.json", architectures=[architecture], model_type=model_type, **changes)
    return ours


def xverse(folder):
    oracle = tiny_checkpoint(folder / "oracle")
    return _copy(oracle, "XverseForCausalLM", "xverse"), oracle


def xverse_moe(folder, architecture="XverseMoeForCausalLM", normalized=False):
    """Qwen2-MoE whose shared expert's gate is always one half, and whose output is twice ours."""
    fields = {"norm_topk_prob": normalized, "shared_expert_intermediate_size": 64}
    oracle = tiny_checkpoint(folder / "oracle", "qwen2_moe", qkv_bias=False, **QWEN_MOE | fields)
    ours = _copy(
        oracle, architecture, "xverse", moe_top_k=3, num_shared_experts=2, intermediate_size=32
    )
    tensors = stored(oracle)
    gates = [name for name in tensors if "shared_expert_gate" in name]
    store(oracle, tensors | {name: 0 * tensors[name] for name in gates})
    store(
        ours,
        {
            name.replace("mlp.gate.", "mlp.router.").replace("_expert.", "_experts."): (
                x / 2 if "shared_expert.down_proj" in name else x
            )
            for name, x in tensors.items()
            if name not in gates
        },
    )
    return ours, oracle


def minicpm(folder):
    """An untied Llama with the three scalings multiplied into its weights."""
    oracle = tiny_checkpoint(folder / "oracle", rms_norm_eps=0.1)
    scalings = {"scale_emb": 3, "scale_depth": 0.6, "dim_model_base": 40}
    ours = _copy(oracle, "MiniCPMForCausalLM", "minicpm", drop=["tie_word_embeddings"], **scalings)
    tensors = stored(oracle)
    del tensors["lm_head.weight"]
    store(ours, tensors)
    embedding = tensors["model.embed_tokens.weight"]
    outputs = [name for name in tensors if "o_proj" in name or "down_proj" in name]
    tensors |= {name: tensors[name] * 0.6 / 2**0.5 for name in outputs}
    tensors |= {"model.embed_tokens.weight": 3 * embedding, "lm_head.weight": embedding * 40 / 64}
    store(oracle, tensors)
    return ours, oracle


def gpt_oss(folder):
    """With biases so large that the clamps matter."""
    sizes = {"num_local_experts": 6, "num_experts_per_tok": 3, "sliding_window": 7}
    tensors = stored(tiny_checkpoint(folder, "gpt_oss", **sizes))
    for name, x in tensors.items():
        if name.endswith("gate_up_proj_bias"):
            x[:, :16] *= 50
    store(folder, tensors)
    return folder, folder


# Each takes an empty folder, and returns the checkpoint and its oracle.
FAMILIES = {
    "llama": shipped("llama"),
    "mistral": shipped("mistral", sliding_window=7),
    "qwen2": shipped("qwen2", **WINDOWED, max_window_layers=1),
    "qwen3": shipped("qwen3"),
    "gemma": shipped("gemma"),
    "gemma2": shipped("gemma2", **GEMMA2, query_pre_attn_scalar=24),
    "gemma3": shipped(
        "gemma3_text", sliding_window=7, layer_types=FIRST_SLIDES, rope_parameters=GEMMA3_ROPES
    ),
    "gemma4_moe": shipped("gemma4_text", **GEMMA4_MOE),
    "gemma4_small": shipped("gemma4_text", **GEMMA4_SMALL),
    "stablelm": shipped("stablelm", qk_layernorm=True, use_parallel_residual=True),
    "phi3": shipped("phi3", **PHI3, sliding_window=7),
    "gpt2": shipped("gpt2", **UNGROUPED, max_position_embeddings=128),
    "xverse": xverse,
    "minicpm": minicpm,
    "mixtral": shipped("mixtral", sliding_window=7),
    "qwen2_moe": shipped("qwen2_moe", **QWEN_MOE, shared_expert_intermediate_size=64),
    "qwen3_moe": shipped("qwen3_moe", **QWEN_MOE, norm_topk_prob=True),
    "xverse_moe": xverse_moe,
    "gpt_oss": gpt_oss,
    "minicpm3": shipped("minicpm3", **LATENT, dim_model_base=40, rms_norm_eps=0.1),
    "deepseek_v2": shipped("deepseek_v2", **DEEPSEEK | {"q_lora_rank": None}),
    "deepseek_v3": shipped("deepseek_v3", **DEEPSEEK),
    "glm4_moe": shipped("glm4_moe", **GLM, attention_bias=True, use_qk_norm=True),
    "glm4_moe_lite": shipped("glm4_moe_lite", **GLM_LITE, mlp_layer_types=["sparse", "dense"]),
    "minimax_m2": shipped(
        "minimax_m2", num_local_experts=8, num_experts_per_tok=3, partial_rotary_factor=0.5
    ),
    "qwen3_5": shipped("qwen3_5_text", **DELTA),
    "qwen3_5_moe": shipped("qwen3_5_moe_text", **DELTA_MOE),
    "qwen3_next": shipped("qwen3_next", **DELTA_MOE, mlp_only_layers=[1], norm_topk_prob=False),
    "lfm2": shipped("lfm2", **LFM2, block_multiple_of=32, block_ffn_dim_multiplier=1.2),
    "lfm2_moe": shipped(
        "lfm2_moe", **LFM2 | QWEN_MOE, num_dense_layers=1, routed_scaling_factor=1.7, conv_bias=True
    ),
    "nemotron_h": shipped("nemotron_h", **NEMOTRON),
    "granite": shipped("granite", **GRANITE),
    "granitemoehybrid": shipped("granitemoehybrid", **GRANITE4),
}
VARIANTS = FAMILIES | {
    "nemotron_h with experts": shipped("nemotron_h", **NEMOTRON_MOE),
    "nemotron_h with latent experts": shipped(
        "nemotron_h", **NEMOTRON_MOE, moe_latent_size=32, mlp_bias=True, use_bias=True
    ),
    "granitemoe": shipped("granitemoe", **GRANITE),
    "granitemoehybrid with biases": shipped(
        "granitemoehybrid",
        **GRANITE4 | NO_EXPERTS | {"position_embedding_type": "rope"},
        mamba_n_groups=4,
        mamba_proj_bias=True,
        mamba_conv_bias=False,
    ),
    "llama with attention biases": shipped("llama", attention_bias=True),
    "llama with MLP biases and GELU": shipped("llama", mlp_bias=True, hidden_act="gelu"),
    "llama with wide heads": shipped("llama", head_dim=32, num_key_value_heads=1),
    "llama with heads of 128": shipped("llama", head_dim=128),
    "qwen3 of width 512": shipped("qwen3", hidden_size=512, head_dim=128),
    "llama tied": shipped("llama", **UNGROUPED, tie_word_embeddings=True, rms_norm_eps=0.1),
    "mistral without a window": shipped("mistral", sliding_window=None),
    "qwen2 with layer types": shipped("qwen2", **WINDOWED, layer_types=FIRST_SLIDES),
    "qwen3 with biases and windows": shipped(
        "qwen3", **WINDOWED, attention_bias=True, head_dim=32, layer_types=FIRST_SLIDES
    ),
    "gemma4 unified": shipped("gemma4_unified_text", **GEMMA4_LARGE, attention_bias=True),
    "stablelm in sequence": shipped("stablelm", use_qkv_bias=True, layer_norm_eps=0.1),
    "phi3 with partial longrope": shipped(
        "phi3", **PHI3, rope_parameters=LONGROPE, original_max_position_embeddings=24
    ),
    "gpt2 scaled by layer": shipped(
        "gpt2", **UNGROUPED, n_inner=80, scale_attn_by_inverse_layer_idx=True
    ),
    "qwen2_moe with a dense layer": shipped(
        "qwen2_moe",
        **QWEN_MOE | WINDOWED,
        decoder_sparse_step=2,
        shared_expert_intermediate_size=48,
    ),
    "qwen3_moe with a dense layer": shipped(
        "qwen3_moe", **QWEN_MOE | WINDOWED, mlp_only_layers=[1]
    ),
    "xverse with experts": partial(xverse_moe, architecture="XverseForCausalLM", normalized=True),
    "deepseek_v2 with groups": shipped(
        "deepseek_v2", **DEEPSEEK, topk_method="group_limited_greedy"
    ),
    "glm4_moe with groups": shipped("glm4_moe", **GLM | {"n_group": 3, "topk_group": 2}),
    "glm4_moe_lite with published heads": shipped(
        "glm4_moe_lite", **GLM, num_attention_heads=20, num_key_value_heads=20, head_dim=64
    ),
    "deepseek_v3 with split rope": shipped(
        "deepseek_v3", **DEEPSEEK, rope_interleave=False, norm_topk_prob=False
    ),
}

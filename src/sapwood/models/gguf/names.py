"""What the decoder calls each of the format's tensors. Suffixes such as `.weight` are kept."""

from sapwood.models.gguf.architectures import ENCODERS

DENSE_STAGES = ("dense_2", "dense_3")  # which follow an embedder's pooling
_OUTER = {
    "token_embd": "model.embed_tokens",
    "token_embd_norm": "model.embed_norm",
    "position_embd": "model.embed_positions",
    "token_types": "model.embed_token_types",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "output_norm": "model.norm",
    "output": "lm_head",
    "cls": "score.0",
    "cls.norm": "score.norm",
    "cls.output": "score",
    **{name: f"{name}.linear" for name in DENSE_STAGES},
}
# In a layer. A name with a suffix is matched whole, and `{}` stands for an expert's index.
_INNER = {
    "attn_norm": "input_layernorm",
    "attn_output_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "layer_output_norm": "post_mlp_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"attn_{x}_norm": f"self_attn.{x}_layernorm" for x in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_output": "self_attn.o_proj",
    "attn_sinks.weight": "self_attn.sinks",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_exps": f"mlp.experts.{{}}.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_shexp": f"mlp.shared_experts.{x}_proj" for x in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ffn_latent_down": "mlp.fc1_latent_proj",
    "ffn_latent_up": "mlp.fc2_latent_proj",
    **{f"shortconv.{x}": f"conv.{x}" for x in ("conv", "in_proj", "out_proj")},
    **{f"nextn.{x}": x for x in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    **{f"nextn.shared_head_{x}": f"shared_head.{x}" for x in ("norm", "head")},
}


def _recurrent(module: str, **own: str) -> dict[str, str]:
    usual = {"ssm_a": "A_log", "ssm_dt.bias": "dt_bias", "ssm_conv1d": "conv1d"}
    usual |= {"ssm_norm": "norm", "ssm_out": "out_proj"}
    return {theirs: f"{module}.{ours}" for theirs, ours in (usual | own).items()}


_MAMBA = _recurrent("mamba", ssm_in="in_proj", ssm_d="D")
_DELTA = _recurrent(
    "linear_attn",
    attn_qkv="in_proj_qkv",
    attn_gate="in_proj_z",
    ssm_beta="in_proj_b",
    ssm_alpha="in_proj_a",
    ssm_in="in_proj_qkvz",
    ssm_ba="in_proj_ba",
)
_GEMMA2 = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA4 = _GEMMA2 | {
    **{f"ffn_{x}_exps": f"experts.{{}}.{x}_proj" for x in ("gate", "up", "down")},
    **{f"post_ffw_norm_{x}": f"post_feedforward_layernorm_{x}" for x in "12"},
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "ffn_gate_inp": "gate",
    "ffn_gate_inp.scale": "router_norm.weight",
    "ffn_down_exps.scale": "gate.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_ENCODER = {"cls.output": "score.2"}
_LFM2 = {"token_embd_norm": "model.norm"}
_OWN = {
    **dict.fromkeys(ENCODERS, _ENCODER),
    **dict.fromkeys(("gemma2", "gemma3", "gemma-embedding"), _GEMMA2),
    **dict.fromkeys(("lfm2", "lfm2moe"), _LFM2),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _MAMBA | {"attn_norm": "norm"}),
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _DELTA),
    "gemma4": _GEMMA4,
    "granitehybrid": _MAMBA,
}


def decoder_name(architecture: str, name: str, *, in_layer: bool) -> str:
    """One that is not known stays, so that the loader can say what it has no use for."""
    own, usual = _OWN.get(architecture, {}), _INNER if in_layer else _OUTER
    stem, _, suffix = name.rpartition(".")
    if whole := own.get(name) or usual.get(name):
        return whole
    module = own.get(stem) or usual.get(stem)
    return f"{module}.{suffix}" if module else name

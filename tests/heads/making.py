"""Tiny random draft heads in their published layouts, each with a module that is its oracle."""

import copy
import json
import re
from pathlib import Path

import torch
from torch import nn
from transformers import LlamaConfig
from transformers.modeling_layers import MtpLayer
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

from tests.models.driving import store, stored, their_model

QWEN_NAMES = {
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "mtp_block": "mtp.layers.0",
    "post_norm": "mtp.norm",
}


@torch.no_grad()
def with_mtp(folder):
    """Adds a head to a checkpoint of Qwen, DeepSeek or GLM. Returns transformers' own layer."""
    model = their_model(folder)
    layers, config = model.model.layers, model.config
    index = max(i for i, layer in enumerate(layers) if hasattr(layer, "self_attn"))
    head = MtpLayer(config, type(layers[index]), type(model.model.norm), index)
    if sparse := [layer.mlp for layer in layers if hasattr(layer.mlp, "experts")]:
        head.mtp_block.mlp = copy.deepcopy(sparse[0])
    is_qwen = config.model_type.startswith("qwen")
    _randomize(head, norms_at=0 if is_qwen else 1)

    layer, tensors = f"model.layers.{len(layers)}", stored(folder)
    names = {each: f"{layer}.{each}" for each in ("enorm", "hnorm", "eh_proj")}
    names |= {"mtp_block": layer, "post_norm": f"{layer}.shared_head.norm"}
    for name, x in head.state_dict().items():
        module, _, rest = name.partition(".")
        tensors |= _by_expert(f"{(QWEN_NAMES if is_qwen else names)[module]}.{rest}", x)
    if not is_qwen:
        tensors[f"{layer}.embed_tokens.weight"] = model.model.embed_tokens.weight.clone()
        tensors[f"{layer}.shared_head.head.weight"] = model.lm_head.weight.clone()
    store(folder, tensors)
    return head.eval()


class NaiveEagle3(nn.Module):
    """From the paper, on transformers' attention and MLP. Its names are SpecForge's."""

    def __init__(self, config, target_size, num_taps=3, num_logits=None, **options):
        super().__init__()
        size, eps = config.hidden_size, config.rms_norm_eps
        self.options = options
        self.fc = nn.Linear(num_taps * target_size, size, bias=options.get("bias", False))
        if options.get("norm_before_fc"):
            self.input_norm = nn.RMSNorm(num_taps * target_size, eps)
        if options.get("fc_norm"):
            self.fc_norm = nn.ModuleList(nn.RMSNorm(target_size, eps) for _ in range(num_taps))
        self.midlayer = LlamaDecoderLayer(config, 0)
        self.midlayer.hidden_norm = nn.RMSNorm(size, eps)
        attention = self.midlayer.self_attn
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(attention, name).out_features
            setattr(attention, name, nn.Linear(2 * size, outputs, bias=config.attention_bias))
        self.norm = nn.RMSNorm(size, eps)
        self.lm_head = nn.Linear(size, num_logits or config.vocab_size, bias=False)
        self.rotary = LlamaRotaryEmbedding(config)

    def fuse(self, taps):
        if hasattr(self, "fc_norm"):
            taps = [norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)]
        joined = torch.cat(taps, dim=-1)
        return self.fc(self.input_norm(joined) if hasattr(self, "input_norm") else joined)

    def forward(self, embedded, features, window=None):
        """[1, tokens, hidden] each -> the states and the logits."""
        layer, positions = self.midlayer, torch.arange(features.shape[1])
        normed = layer.hidden_norm(features)
        both = torch.cat([layer.input_layernorm(embedded), normed], dim=-1)
        rotation, mask = self.rotary(normed, positions[None]), causal_mask(len(positions), window)
        x = normed if self.options.get("norm_before_residual") else features
        x = x + layer.self_attn(both, position_embeddings=rotation, attention_mask=mask)[0]
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.norm(x) if self.options.get("norm_output") else x, self.lm_head(self.norm(x))


@torch.no_grad()
def eagle3_head(folder, target, layout="specforge", *, num_logits=96, taps=None, **fields):
    """Saves a head for the checkpoint in `target`, and returns its oracle.

    `taps` count the layers that have run, and by default suit two. `fields` go in its config.
    """
    folder, theirs = Path(folder), json.loads((Path(target) / "config.json").read_text())
    theirs = theirs.get("text_config", theirs)
    taps = [0, 1, 2] if taps is None and theirs["num_hidden_layers"] < 6 else taps
    flags = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output", "bias")
    options = {name: fields.pop(name) for name in flags if name in fields}
    layer = {key: theirs[key] for key in ("vocab_size", "hidden_size")}
    layer |= {"intermediate_size": 96, "num_hidden_layers": 1, "model_type": "llama"}
    layer |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    layer |= {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "rope_theta": 500.0} | fields
    config = LlamaConfig(**layer, attn_implementation="eager")
    head = NaiveEagle3(config, theirs["hidden_size"], len(taps or "123"), num_logits, **options)
    _randomize(head, norms_at=1)

    tensors, vocab = head.state_dict(), theirs["vocab_size"]
    head.token_ids = torch.arange(vocab)
    if num_logits:
        order = torch.randperm(vocab, generator=torch.Generator().manual_seed(2))
        head.token_ids = order[:num_logits].sort().values
        tensors["d2t"] = head.token_ids - torch.arange(num_logits)
        tensors["t2d"] = torch.isin(torch.arange(vocab), head.token_ids)
    written = options | {"draft_vocab_size": num_logits}
    if config.hidden_size != theirs["hidden_size"]:
        written["target_hidden_size"] = theirs["hidden_size"]
    if layout == "specforge":
        written |= layer | {"architectures": ["LlamaForCausalLMEagle3"]}
        if taps:
            outputs = [tap - 1 for tap in taps]
            written["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": outputs}
    else:
        written |= {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3"}
        written |= {"transformer_layer_config": layer, "eagle_aux_hidden_state_layer_ids": taps}
        tensors = {name.replace("midlayer.", "layers.0."): x for name, x in tensors.items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(written))
    store(folder, tensors)
    return head.eval()


def causal_mask(length, window=None):
    distances = torch.arange(length)[:, None] - torch.arange(length)
    is_seen = (distances >= 0) & (distances < (window or length))
    return torch.where(is_seen, 0.0, -torch.inf)[None, None]


def _randomize(module, norms_at):
    generator = torch.Generator().manual_seed(1)
    for name, x in module.state_dict().items():
        if x.ndim > 1:
            x.normal_(0, 1.5 * x.shape[-1] ** -0.5, generator=generator)
        else:
            x.normal_(0 if name.endswith("bias") else norms_at, 0.3, generator=generator)


def _by_expert(name, x):
    """Published heads have a tensor for each expert."""
    if not (match := re.fullmatch(r"(.*\.experts)\.(gate_up_proj|down_proj)", name)):
        return {name: x}
    parts = ["gate_proj", "up_proj"] if match[2] == "gate_up_proj" else ["down_proj"]
    return {
        f"{match[1]}.{index}.{part}.weight": rows.clone()
        for index, expert in enumerate(x)
        for part, rows in zip(parts, expert.chunk(len(parts)), strict=True)
    }

"""Tiny random checkpoints, written by transformers so that it can be their oracle."""

import shutil
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from sapwood.models.checkpoint import Checkpoint

_TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
_LEARNED = "_bias", "layer_scalar"  # of buffers


def tiny_checkpoint(
    folder, family="llama", *, tokenizer_from=None, auto=AutoModelForCausalLM, **config_overrides
) -> Path:
    """Saves a seeded two-layer float32 model of the `model_type` given as `family`.

    Without `tokenizer_from`, a hub id or a folder, it has 256 tokens, no tokenizer and EOS id 2.
    `auto` is the class of transformers that picks its head.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    fields = {
        "vocab_size": 256,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 8192,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if tokenizer_from is not None:
        fields |= _copy_tokenizer(str(tokenizer_from), folder)
    config = AutoConfig.for_model(family, **fields | config_overrides)
    model = auto.from_config(config, dtype=torch.float32)

    # transformers starts with tiny matrices, zero biases and unit norms, which would hide mistakes.
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        buffers = [(name, x) for name, x in model.named_buffers() if name.endswith(_LEARNED)]
        for name, weight in [*model.named_parameters(), *buffers]:
            if weight.ndim > 1:
                weight.normal_(0, 1.5 * weight.shape[-1] ** -0.5, generator=generator)
            elif name.endswith("A_log"):  # some heads remember a few tokens, and others all
                weight.uniform_(-5, 0, generator=generator)
            elif not weight.any() and name.endswith("weight"):  # a norm that is stored less 1
                weight.normal_(0, 0.3, generator=generator)
            else:
                weight.normal_(0 if name.endswith("bias") else 1, 0.3, generator=generator)
    model.save_pretrained(folder)
    return folder


def _copy_tokenizer(name, folder):
    source = Checkpoint(name).fetch(_TOKENIZER_FILES)
    for file in _TOKENIZER_FILES:
        if (source / file).is_file():
            shutil.copyfile(source / file, folder / file)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    return {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }

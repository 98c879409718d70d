"""Random adapters, written by PEFT so that it can be their oracle."""

import json
import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from tests.checkpoints import tiny_checkpoint
from tests.models.driving import their_model
from tests.text import samples

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
EVERYTHING = [*PROJECTIONS, "embed_tokens", "lm_head"]


def speaking_checkpoint(folder, family="llama", **config):
    """A tiny model with a small tokenizer and a chat template."""
    tokenizer = samples.byte_fallback()
    tiny_checkpoint(folder, family, vocab_size=tokenizer.get_vocab_size(), **config)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for each in messages %}{{ each.content }}{% endfor %}"
    config = {**samples.CONFIG, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def make_adapter(
    folder, base, seed=0, *, size=0.3, auto=AutoModelForCausalLM, has_base_copies=True, **config
):
    """An update is about `size` times as large as the product that it is added to."""
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": PROJECTIONS} | config)
    generator = torch.Generator().manual_seed(seed)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = get_peft_model(auto.from_pretrained(base, dtype=torch.float32), config)
        for name, x in model.named_parameters():
            if "lora_embedding_A" in name:
                x.normal_(0, 0.2, generator=generator)
            elif "lora_" in name:
                scale = size / 2 if "B" in name else 1
                x.normal_(0, scale * x[0].numel() ** -0.5, generator=generator)
        model.save_pretrained(folder, save_embedding_layers="auto" if has_base_copies else False)
    return str(folder)


def adapted_model(base, adapter, auto=AutoModelForCausalLM):
    """transformers' model, under that adapter if there is one."""
    model = their_model(base, auto)
    with warnings.catch_warnings(action="ignore"):
        return PeftModel.from_pretrained(model, adapter).eval() if adapter else model

"""A family is the schema of its config.json, and how it differs from the shared decoder."""

from sapwood.models.families.base import Family
from sapwood.models.families.llama import Llama
from sapwood.models.families.mistral import Mistral
from sapwood.models.families.qwen2 import Qwen2
from sapwood.models.families.qwen3 import Qwen3

# By the config's `architectures`.
FAMILIES: dict[str, type[Family]] = {
    "LlamaForCausalLM": Llama,
    "TorchNativeLlamaForCausalLM": Llama,
    "MistralForCausalLM": Mistral,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
}

"""Vision families: how an image becomes tokens, and the tower that gives them their features.

Only `towers` loads torch, so the engine's process can lay out a prompt. A text model imports
nothing but this file.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sapwood.protocol.settings import ModelSettings

if TYPE_CHECKING:
    from sapwood.models.vision.family import Vision

# By the config's `architectures`: a module of this package, and its class.
VISION_FAMILIES = {
    "LlavaLlamaForCausalLM": ("llava_original", "LlavaLlama"),
    "LlavaMistralForCausalLM": ("llava_original", "LlavaMistral"),
    "LlavaQwenForCausalLM": ("llava_original", "LlavaQwen"),
    "LlavaVidForCausalLM": ("llava_original", "LlavaVid"),
    "LlavaForConditionalGeneration": ("llava", "Llava"),
    "LlavaNextForConditionalGeneration": ("llava", "LlavaNext"),
    "LlavaOnevisionForConditionalGeneration": ("llava", "LlavaOnevision"),
    "Idefics3ForConditionalGeneration": ("idefics3", "Idefics3"),
    "SmolVLMForConditionalGeneration": ("idefics3", "Idefics3"),
    "Gemma3ForConditionalGeneration": ("gemma3", "Gemma3Vision"),
    "Gemma4ForConditionalGeneration": ("gemma4", "Gemma4Vision"),
    "Gemma4UnifiedForConditionalGeneration": ("gemma4", "Gemma4UnifiedVision"),
    "Qwen2_5_VLForConditionalGeneration": ("qwen2_5_vl", "Qwen25VL"),
    "Qwen3VLForConditionalGeneration": ("qwen3_vl", "Qwen3VL"),
    "Qwen3VLMoeForConditionalGeneration": ("qwen3_vl", "Qwen3VLMoe"),
    "Qwen3_5ForConditionalGeneration": ("qwen3_5", "Qwen35VL"),
    "Qwen3_5MoeForConditionalGeneration": ("qwen3_5", "Qwen35MoeVL"),
}
# The modules whose towers are left out if a config has no `vision_config`.
_OPTIONAL = "gemma3", "gemma4", "qwen3_5"


def read_vision(raw: dict[str, Any], settings: ModelSettings) -> "Vision | None":
    """`raw` is config.json with the user's overrides. None for a model that reads only text."""
    names = raw.get("architectures")
    for architecture, (module, name) in VISION_FAMILIES.items():
        if isinstance(names, list) and architecture in names:
            if module in _OPTIONAL and raw.get("vision_config") is None:
                return None  # its language model's family reads the rest
            vision: Vision = getattr(import_module(f"{__name__}.{module}"), name)(raw, settings)
            return vision
    return None

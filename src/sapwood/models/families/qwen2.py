"""Qwen2: biases on queries, keys and values, and an optional window on the later layers."""

from sapwood.models.config_files import Count
from sapwood.models.families.base import Family, LayerType
from sapwood.models.spec import ArchitectureSpec


class Qwen2(Family, kw_only=True):
    model_type: str = "qwen2"
    vocab_size: Count = 151936
    intermediate_size: Count = 22016
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32768
    eos_token_id: int | list[int] | None = None
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    max_window_layers: int = 28  # despite its name, the number of leading layers without a window
    layer_types: list[LayerType] | None = None

    def spec(self) -> ArchitectureSpec:
        return super().spec()._replace(qkv_bias=True)

    def windows(self) -> list[int | None]:
        window = self.sliding_window if self.use_sliding_window else None
        if self.layer_types is not None:
            return self.windows_by_type(self.layer_types, window)
        layers = range(self.num_hidden_layers)
        return [None if index < self.max_window_layers else window for index in layers]

"""Mistral: a sliding window, on every layer unless `layer_types` picks some."""

from sapwood.models.config_files import Count
from sapwood.models.families.base import Family, LayerType


class Mistral(Family, kw_only=True):
    model_type: str = "mistral"
    intermediate_size: Count = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: Count | None = 4096
    layer_types: list[LayerType] | None = None

    def windows(self) -> list[int | None]:
        if self.layer_types is None:
            return [self.sliding_window] * self.num_hidden_layers
        return self.windows_by_type(self.layer_types, self.sliding_window)

"""A file's keys and tensors' shapes, as a config is written from them."""

from typing import Any

from sapwood.models.gguf.header import GgufHeader
from sapwood.protocol.errors import StartupError

_REQUIRED: Any = object()
_MAX_SIZE = 1 << 24  # of a width, or of the context
_MAX_COUNT = 1 << 12  # of layers, heads or experts
_COUNTS = ("_count", "_count_kv", "_layers", "time_step_rank")  # how their keys end


class GgufMetadata:
    def __init__(self, header: GgufHeader, prefix: str | None = None) -> None:
        """Its keys start with `prefix`, by default the architecture's name."""
        self.header = header
        self.architecture = prefix or str(header.metadata.get("general.architecture"))
        # The format counts the layers of a draft head with the others.
        self.num_drafts: int = self.get("nextn_predict_layers", 0)
        self.num_layers: int = self.get("block_count") - self.num_drafts

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        """One of the architecture's own. Of a number for each layer, the largest."""
        value = self._stated(key, default)
        return max(value) if isinstance(value, list) else value

    def by_layer(self, key: str, default: Any = _REQUIRED) -> list[Any]:
        value = self._stated(key, default)
        return value[: self.num_layers] if isinstance(value, list) else [value] * self.num_layers

    def is_by_layer(self, key: str) -> bool:
        return isinstance(self._stated(key, None), list)

    def fields(self, **keys: str) -> dict[str, Any]:
        """Each keyword with that key's value, if the file has it."""
        return {name: x for name, key in keys.items() if (x := self.get(key, None)) is not None}

    def shape(self, name: str) -> tuple[int, ...]:
        """Of that tensor, or of the first layer's that has one so named. Empty if there is none."""
        tensors = self.header.tensors
        indices = range(self.num_layers + self.num_drafts)  # a file may hold only the latter
        names = (name, *(f"blk.{index}.{name}" for index in indices))
        return next((tensors[each].shape for each in names if each in tensors), ())

    def has(self, name: str) -> bool:
        return bool(self.shape(name))

    def rows(self, name: str) -> int:
        """Of a matrix, or of each in a stack. 0 if there is none."""
        shape = self.shape(f"{name}.weight")
        return (1, *shape)[-2] if shape else 0

    def layers_with(self, name: str) -> list[bool]:
        tensors = self.header.tensors
        return [f"blk.{index}.{name}" in tensors for index in range(self.num_layers)]

    def _stated(self, key: str, default: Any) -> Any:
        name = f"{self.architecture}.{key}"
        if (value := self.header.metadata.get(name, default)) is _REQUIRED:
            raise StartupError(f"the GGUF file lacks the key {name}: convert it again")
        limit = _MAX_COUNT if key.endswith(_COUNTS) else _MAX_SIZE
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, int) and not 0 <= each <= limit:
                raise StartupError(f"the GGUF file's {name} is {each}, and may be up to {limit:,}")
        return value

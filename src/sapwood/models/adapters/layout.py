"""What the settings leave room for: which of a model's matrices, and up to what rank."""

from dataclasses import dataclass
from typing import Self

from sapwood.models.adapters.config import AdapterConfig, find_folder, named_paths
from sapwood.models.config import ModelConfig
from sapwood.models.decoder import Decoder
from sapwood.models.linear import Linear
from sapwood.models.loader import outline
from sapwood.models.shard import Shard
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import Settings

DEFAULT_RANK = 64  # that --enable-lora makes room for
_RANK_MULTIPLE = 16  # of a slot, for the kernels' sake
_FUSED = {"qkv_proj": "q_proj", "gate_up_proj": "up_proj"}  # SGLang's names, and a part of each


@dataclass(frozen=True)
class Layout:
    config: ModelConfig
    num_slots: int
    max_rank: int
    # Every module that an adapter can change in such a model -> its whole [outputs, inputs].
    shapes: dict[str, tuple[int, ...]]
    targets: frozenset[str]  # those of them that have slots

    @classmethod
    def of(cls, settings: Settings, config: ModelConfig) -> Self:
        if config.family.is_foreign:
            raise StartupError(
                f"{config.architecture} runs on transformers' code, which takes no adapters: "
                "drop --lora-paths and --enable-lora, and merge the adapter into the model"
            )
        linears = _adaptable(outline(config))
        shapes = {
            module: part.shape
            for linear in linears
            for module, part in zip(modules_of(linear), linear.parts, strict=True)
        }
        kinds = {_kind_of(module) for module in shapes}
        asked = {_FUSED.get(each, each) for each in settings.lora_target_modules} or {"all"}
        if unknown := asked - kinds - {"all"}:
            raise StartupError(
                f"--lora-target-modules: the model has no {min(unknown)} that an adapter can "
                f"change: choose from all, {', '.join(sorted(kinds))}"
            )
        # The parts of a fused matrix have their slots together.
        targets = frozenset(
            module
            for modules in map(modules_of, linears)
            if asked & {"all", *map(_kind_of, modules)}
            for module in modules
        )
        return cls(config, settings.max_loras_per_batch, _max_rank(settings), shapes, targets)

    @property
    def slot_rank(self) -> int:
        return -(-self.max_rank // _RANK_MULTIPLE) * _RANK_MULTIPLE

    def linears(self, model: Decoder) -> list[Linear]:
        """Those of this rank that have slots."""
        return [each for each in _adaptable(model) if modules_of(each)[0] in self.targets]

    def num_values(self, shard: Shard | None = None) -> int:
        """In all of one rank's slots."""
        parts = (part for each in self.linears(outline(self.config, shard)) for part in each.parts)
        return self.num_slots * self.slot_rank * sum(sum(part.held_shape) for part in parts)


def modules_of(linear: Linear) -> list[str]:
    """The name of each part. A head has its own, even where it shares the embedding's matrix."""
    if linear.kind == "head":
        return ["lm_head"]
    return [part.name.removesuffix(".weight") for part in linear.parts]


def _adaptable(model: Decoder) -> list[Linear]:
    """Routers, routed experts and latent attention's kv_b_proj are inside other operations."""
    inner = [
        linear
        for linear in model.weights.linears
        if linear.kind in ("projection", "embedding")
        or _kind_of(modules_of(linear)[0]) == "shared_expert_gate"
    ]
    return inner if model.head is None else [*inner, model.head]


def _kind_of(module: str) -> str:
    return module.rpartition(".")[2]


def _max_rank(settings: Settings) -> int:
    if settings.max_lora_rank is not None:
        return settings.max_lora_rank
    ranks = [DEFAULT_RANK if settings.enable_lora else _RANK_MULTIPLE]
    for name, path in named_paths(settings):
        try:
            ranks.append(AdapterConfig.read(find_folder(path, settings)).max_rank)
        except StartupError as error:
            raise StartupError(f"--lora-paths {name}: {error}") from None
    return max(ranks)

"""What the settings leave room for: which of a model's matrices, and up to what rank."""

from dataclasses import dataclass
from typing import Self

from sapwood.models.adapters.room import max_rank_for, modules_for
from sapwood.models.config import ModelConfig
from sapwood.models.decoder import Decoder
from sapwood.models.linear import Linear
from sapwood.models.loader import outline
from sapwood.models.shard import Shard
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

_RANK_MULTIPLE = 16  # of a slot, for the kernels' sake
_TOWER_TABLES = ("position_embedding", "pos_embed")
# SGLang's names, which also stand for their parts.
_FUSED = {"qkv_proj": {"q_proj", "k_proj", "v_proj"}, "gate_up_proj": {"gate_proj", "up_proj"}}


@dataclass(frozen=True)
class AdapterLayout:
    config: ModelConfig
    num_slots: int
    max_rank: int
    # Every module that an adapter can change in such a model -> its whole shape, as it is stored.
    shapes: dict[str, tuple[int, ...]]
    tower: frozenset[str]  # those of them that need no slots
    targets: frozenset[str]  # those that have them
    tables: frozenset[str]  # those that are stored as [entries, outputs]
    vocabulary: frozenset[str]  # and the embeddings and the head

    @classmethod
    def of(cls, settings: ModelSettings, config: ModelConfig) -> Self:
        linears, tower = _outline(config)
        shapes = {
            module: part.shape
            for linear in linears
            for module, part in zip(linear.modules, linear.parts, strict=True)
        }
        max_rank = max_rank_for(settings)
        # Only a mixture's default depends on the adapters' files.
        has_experts = any(linear.kind == "experts" for linear in linears)
        names = modules_for(settings) if has_experts else settings.lora_target_modules
        tables = [x.modules[0] for x in linears if x.is_table]
        return cls(
            config,
            settings.max_loras_per_batch,
            max_rank,
            shapes | tower,
            frozenset(tower),
            _targets(names, linears),
            frozenset([*tables, *(x for x in tower if _kind_of(x) in _TOWER_TABLES)]),
            frozenset(x.modules[0] for x in linears if x.kind in ("embedding", "head")),
        )

    @property
    def slot_rank(self) -> int:
        return -(-self.max_rank // _RANK_MULTIPLE) * _RANK_MULTIPLE

    def linears(self, model: Decoder) -> list[Linear]:
        """Those of this rank that have slots."""
        return [each for each in model.linears if each.modules[0] in self.targets]

    def num_values(self, shard: Shard | None = None) -> int:
        """In all of one rank's slots, and in one adapter of the tower."""
        linears = (x for x in _outline(self.config, shard)[0] if x.modules[0] in self.targets)
        in_slot = sum(
            members * (sum(part_rows) + len(part_rows) * inputs)
            for members, part_rows, inputs in map(slot_shape, linears)
        )
        in_tower = sum(sum(self.shapes[module]) for module in self.tower)
        return self.slot_rank * (self.num_slots * in_slot + in_tower)


def slot_shape(linear: Linear) -> tuple[int, tuple[int, ...], int]:
    """The members of its stack, the outputs of each part of one, and its inputs."""
    members, (rows, columns) = linear.num_stacked or 1, linear.parts[0].held_shape
    if linear.kind == "heads":
        rows //= members
    if linear.transposed or linear.is_table:
        return members, (columns,), rows
    others = linear.parts[1 : len(linear.parts) // members]
    return members, (rows, *(len(part.rows) for part in others)), columns


def _outline(
    config: ModelConfig, shard: Shard | None = None
) -> tuple[list[Linear], dict[str, tuple[int, ...]]]:
    """The matrices that could have slots, and the shapes of a tower's."""
    if config.family.is_foreign:
        from sapwood.models.fallback.decoder import outline_linears

        return outline_linears(config), {}
    model = outline(config, shard)
    return model.linears, model.tower.shapes if model.tower else {}


def _targets(names: tuple[str, ...], linears: list[Linear]) -> frozenset[str]:
    """The parts of a fused matrix have their slots together, and so have all routed experts."""

    def kinds_of(linear: Linear) -> set[str]:
        return {"experts"} if linear.kind == "experts" else {*map(_kind_of, linear.modules)}

    kinds = {kind for linear in linears for kind in kinds_of(linear)}
    meant = (_FUSED.get(name, set()) & kinds or {name} for name in names)
    asked = set[str]().union(*meant) or kinds - {"experts"}
    if unknown := asked - kinds - {"all"}:
        raise StartupError(
            f"--lora-target-modules: the model has no {min(unknown)} that an adapter can "
            f"change: choose from all, {', '.join(sorted(kinds))}"
        )
    chosen = (linear for linear in linears if asked & {"all", *kinds_of(linear)})
    return frozenset(module for linear in chosen for module in linear.modules)


def _kind_of(module: str) -> str:
    return module.rpartition(".")[2]

"""Holds adapters in host memory, and copies them into the slots that a plan names."""

import logging
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.interface import upload
from sapwood.models.adapters.base_copies import check_base_copies
from sapwood.models.adapters.config import find_adapter
from sapwood.models.adapters.layout import AdapterLayout
from sapwood.models.adapters.reading import digest_of, read_adapter
from sapwood.models.adapters.slots import AdapterPool, AdapterWeights
from sapwood.models.checkpoint import Checkpoint
from sapwood.models.decoder import Decoder
from sapwood.models.linear import Update
from sapwood.protocol.adapters import Adapter
from sapwood.protocol.errors import StartupError
from sapwood.protocol.plan import Plan
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.ranks.agreement import agreed

logger = logging.getLogger(__name__)

LOST = "lora_path: the adapter's files had changed or gone when the worker restarted: load it anew"


class AdapterManager:
    """Every rank has one, with its own pieces of each adapter."""

    def __init__(
        self, model: Decoder, layout: AdapterLayout, settings: ModelSettings, max_tokens: int
    ) -> None:
        self.pinned: set[int] = set()  # the scheduler reads it
        self.digests: dict[int, str] = {}  # of their files, by id
        self._model = model
        self._layout = layout
        self._settings = settings
        self._dtype = model.weights.dtype
        self._slots = AdapterPool(model, layout)
        self._weights: dict[int, AdapterWeights] = {}  # by id
        self._lost: set[int] = set()
        self._in_slot = [0] * layout.num_slots
        self._in_tower: tuple[int, dict[str, Update]] = 0, {}  # the latest used, on the device
        self._token_slots = torch.empty(max_tokens, dtype=torch.int32, device=model.weights.device)

    def __contains__(self, adapter_id: int) -> bool:
        return adapter_id in self._weights

    def load(self, adapter_id: int, path: str, *, is_new: bool = True) -> str:
        """Returns the digest of its files. Raises StartupError, or OSError."""
        source, weights = find_adapter(path, self._settings), self._model.weights
        model = Checkpoint.of(self._settings)
        updates, base_copies = read_adapter(source, model, self._layout, self._dtype)
        are_random = self._settings.load_format == "dummy" and not weights.are_updated
        if is_new and not are_random:  # one that was accepted outlives any update of the weights
            check_base_copies(base_copies, weights)
        digest = digest_of(source)
        self._weights[adapter_id] = self._slots.prepare(updates)
        self.digests[adapter_id] = digest
        return digest

    def keep(self, listed: list[Any], pinned: list[int]) -> None:
        """Drops all but those `Adapter`s. A worker that replaces another reads them here."""
        adapters = {each.id: each for each in msgspec.convert(listed, list[Adapter])}
        self._weights = {id_: each for id_, each in self._weights.items() if id_ in adapters}
        for adapter_id in self.digests.keys() - adapters.keys():
            del self.digests[adapter_id]
        self.pinned.clear()
        self.pinned.update(pinned)
        self._lost &= adapters.keys()
        for adapter_id in sorted(adapters.keys() - self._weights.keys() - self._lost):
            self._restore(adapters[adapter_id])

    @torch.inference_mode()
    def stage(self, plan: Plan, size: int) -> Tensor:
        """Fills the plan's slots. Returns each token's, padded to `size`, at a fixed address."""
        for slot, adapter_id in plan.adapters.items():
            if self._in_slot[slot] != adapter_id:
                self._in_slot[slot] = 0  # until it is whole
                self._slots.fill(slot, self._weights[adapter_id])
                self._in_slot[slot] = adapter_id
        token_slots = np.full(size, -1, np.int32)
        if plan.adapter_slots is not None:
            token_slots[: len(plan.token_ids)] = plan.adapter_slots.repeat(plan.counts)
        return upload(token_slots, self._token_slots.device, out=self._token_slots)

    def changes_tower(self, adapter_id: int) -> bool:
        return adapter_id in self._weights and bool(self._weights[adapter_id].tower)

    def tower_updates(self, adapter_id: int) -> dict[str, Update]:
        if self._in_tower[0] != adapter_id:
            self._in_tower = 0, {}  # there is room for only one
            device, updates = self._token_slots.device, self._weights[adapter_id].tower
            moved = {key: Update(*(x.to(device) for x in each)) for key, each in updates.items()}
            self._in_tower = adapter_id, moved
        return self._in_tower[1]

    def _restore(self, adapter: Adapter) -> None:
        """Losing one adapter costs only the requests that name it."""
        try:
            with agreed(self._model):  # a rank that alone lacked it would fall at its first use
                if self.load(adapter.id, adapter.path, is_new=False) != adapter.digest:
                    raise StartupError("its files have changed")
        except (RuntimeError, OSError) as error:
            logger.error("Cannot load the adapter %s again: %s", adapter.path, error)
            self._weights.pop(adapter.id, None)
            self._lost.add(adapter.id)

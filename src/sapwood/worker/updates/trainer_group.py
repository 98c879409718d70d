"""The process group over which a trainer broadcasts tensors."""

from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

dist: Any = distributed  # its stubs lack most of the classes


class TrainerGroup:
    """Stands apart from PyTorch's default group, which the ranks of the model may be using."""

    def __init__(
        self,
        address: tuple[str, int],
        name: str,
        backend: str,
        rank: int,
        size: int,
        device: torch.device,
        timeout_s: float,
    ) -> None:
        if backend == "nccl" and device.type != "cuda":
            raise ValueError("the backend nccl needs a GPU: use gloo")
        self._device = device if backend == "nccl" else torch.device("cpu")
        self._timeout = timeout = timedelta(seconds=timeout_s)
        store = dist.TCPStore(*address, size, is_master=False, timeout=timeout)
        # The prefixes that a trainer's keys get, from its own code and then from PyTorch's.
        for prefix in (name, f"{name}/", f"{self._device.type}/"):
            store = dist.PrefixStore(prefix, store)
        if backend == "gloo":
            self._backend = dist.ProcessGroupGloo(store, rank, size, timeout)
        else:
            # NCCL's own timeout ends the process, so it is left longer than that of `receive`.
            self._backend = dist.ProcessGroupNCCL(store, rank, size)

    def receive(self, shape: list[int], dtype: torch.dtype) -> Tensor:
        """Rank 0's next broadcast. Any part that it leaves unwritten is NaN."""
        x = torch.full(shape, torch.nan, dtype=dtype, device=self._device)
        options = dist.BroadcastOptions()
        options.rootRank = 0
        self._backend.broadcast([x], options).wait(self._timeout)
        return x

    def close(self) -> None:
        self._backend.abort()

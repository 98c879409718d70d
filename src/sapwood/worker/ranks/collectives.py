"""Moves tensors between ranks: by NCCL between cards, and otherwise by gloo.

The process group is not PyTorch's default one, which stays free for a trainer's.
"""

import os
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.ranks.group import RankGroup
from sapwood.worker.ranks.meeting import listen

_WATCHDOG_S = 0.3  # a few rounds of the thread in which PyTorch checks on NCCL's work
# NCCL chooses an algorithm by a sum's size, and each has connections and buffers of its own.
_FIRST_SUM_LENGTHS = 1 << 16, 1 << 20, 1 << 24


class TorchCollectives:
    def __init__(self, group: RankGroup, settings: ModelSettings, device: torch.device) -> None:
        """Every rank makes its own at the same time. A card must be the current device."""
        if not dist.is_available():
            raise StartupError("--tp-size needs torch.distributed, which this PyTorch lacks")
        # NCCL refuses two ranks on one card.
        shares_card = any(group.share(settings.gpu_id_step == 0)) and group.size > settings.nnodes
        self.replayable = device.type == "cuda" and not shares_card
        self._rank, self._size = group.rank, group.size
        # A ring adds each number in an order that depends on its place. Two addends have no order.
        self._is_ordered = settings.enable_deterministic_inference and group.size > 2
        self._backend = (_nccl if self.replayable else _gloo)(group, settings)
        self._summing = _options(dist.AllreduceOptions(), reduceOp=dist.ReduceOp.SUM)
        self._maximising = _options(dist.AllreduceOptions(), reduceOp=dist.ReduceOp.MAX)
        self._broadcasting = _options(dist.BroadcastOptions(), rootRank=0, rootTensor=0)
        self._gathering = _options(dist.GatherOptions(), rootRank=0)
        # NCCL connects and takes its buffers at first use, which must precede sizing the KV pool.
        self.gather(self.broadcast(self.sum(torch.zeros(8, device=device))))
        for length in _FIRST_SUM_LENGTHS if self.replayable and not self._is_ordered else ():
            self.sum(torch.zeros(length, device=device))

    def sum(self, x: Tensor) -> Tensor:
        if not self._is_ordered:
            _wait(self._backend.allreduce([x], self._summing))
            return x
        if addends := self.gather(x):
            total = addends[0].float()
            for addend in addends[1:]:
                total.add_(addend)
            x.copy_(total)
        return self.broadcast(x)

    def max(self, x: Tensor) -> Tensor:
        _wait(self._backend.allreduce([x], self._maximising))
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        _wait(self._backend.broadcast([x], self._broadcasting))
        return x

    def gather(self, x: Tensor) -> list[Tensor]:
        pieces = [] if self._rank else [torch.empty_like(x) for _ in range(self._size)]
        _wait(self._backend.gather([pieces] if pieces else [], [x], self._gathering))
        return pieces

    def settle(self) -> None:
        """Before a capture, which a question about earlier work could spoil."""
        torch.cuda.synchronize()
        time.sleep(_WATCHDOG_S)


def _options(options: Any, **fields: object) -> Any:
    """Without `asyncOp`, NCCL runs on the current stream, and so inside its graph."""
    for name, value in (fields | {"asyncOp": False}).items():
        setattr(options, name, value)
    return options


def _wait(work: Any) -> None:
    if work is not None:
        work.wait()


def _store(group: RankGroup, timeout: timedelta) -> Any:
    """Given only a port, the store would listen on every interface."""
    tcp_store: Any = dist.TCPStore  # type: ignore[attr-defined]
    if group.rank:
        return tcp_store(group.home, group.share()[0], timeout=timeout)
    listener = listen(group.address)
    port = listener.getsockname()[1]
    store = tcp_store(
        group.address,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    group.share(port)
    return store


def _nccl(group: RankGroup, settings: ModelSettings) -> Any:
    if not dist.is_nccl_available():
        raise StartupError("--tp-size on GPUs needs NCCL, which this PyTorch lacks")
    if settings.nnodes == 1:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout = timedelta(seconds=settings.dist_timeout)
    return dist.ProcessGroupNCCL(_store(group, timeout), group.rank, group.size, options)


def _gloo(group: RankGroup, settings: ModelSettings) -> Any:
    """By default it would listen at whatever address the machine's name has."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = timeout = timedelta(seconds=settings.dist_timeout)
    options._devices = [gloo.create_device(hostname=group.address)]
    return gloo(_store(group, timeout), group.rank, group.size, options)

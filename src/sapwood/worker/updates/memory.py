"""Gives a rank's memory back to the device, and takes it again.

Tensors stay the objects that they are, and only their storage comes and goes. Its address changes,
so the graphs are captured again.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import torch
from torch import Tensor, UntypedStorage

from sapwood.models.config_files import first_line
from sapwood.models.weights import tensors_of
from sapwood.worker.execution.runner import ModelRunner
from sapwood.worker.ranks.agreement import agreed


class HalfCapturedError(Exception):
    """No refusal, so it ends the worker: its stream still captures, and other ranks await it."""


class Loan:
    """Some tensors' memory. Either method can be called again after it has failed halfway."""

    def __init__(self, tensors: Iterable[Tensor], *, keeps_values: bool) -> None:
        storages = (x.untyped_storage() for x in tensors)
        self._held = list({each.data_ptr(): each for each in storages if each.nbytes()}.values())
        self._released: list[tuple[UntypedStorage, int, UntypedStorage | None]] = []
        self._keeps_values = keeps_values

    @property
    def is_out(self) -> bool:
        return bool(self._released)

    def release(self) -> None:
        while self._held:
            storage, copy = self._held[-1], None
            if self._keeps_values:
                copy = UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)
            num_bytes = storage.nbytes()
            storage.resize_(0)
            self._released.append((self._held.pop(), num_bytes, copy))

    def resume(self) -> None:
        while self._released:
            storage, num_bytes, copy = self._released[-1]
            storage.resize_(num_bytes)
            if copy is not None:
                storage.copy_(copy)
            self._held.append(self._released.pop()[0])


class MemorySaver:
    """The engine sees to it that no request runs, and no KV is wanted, while any is released."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._has_graphs = True
        self._is_gpu = runner.device.type == "cuda"

    def calls(self) -> dict[str, Callable[..., object]]:
        return {"release_memory": self.release, "resume_memory": self.resume}

    @torch.inference_mode()
    def release(self, tags: list[str]) -> None:
        if self._runner.mover:
            self._runner.mover.release()
        if self._is_gpu:
            torch.cuda.synchronize()
        self._runner.drop_graphs()
        self._has_graphs = False
        self._runner.model.weights.are_released |= "weights" in tags
        for tag in tags:
            self._loans[tag].release()
        if self._is_gpu:
            torch.cuda.empty_cache()

    @torch.inference_mode()
    def resume(self, tags: list[str]) -> None:
        with agreed(self._runner.model):
            try:
                for tag in tags:
                    self._loans[tag].resume()
            except torch.OutOfMemoryError:
                raise ValueError("the memory is still in use: free it, and try again") from None
        self._runner.model.weights.are_released &= "weights" not in tags
        if not (self._has_graphs or any(loan.is_out for loan in self._loans.values())):
            try:
                self._runner.recapture()
            except RuntimeError as error:  # above all, for want of memory
                raise HalfCapturedError(f"the graphs failed: {first_line(error)}") from error
            self._has_graphs = True

    @cached_property
    def _loans(self) -> dict[str, Loan]:
        # On a CPU the weights are in the host's memory already.
        weights = _tensors_of(self._runner) if self._is_gpu else ()
        return {
            "weights": Loan(weights, keeps_values=True),
            "kv_cache": Loan([self._runner.pool.pages], keeps_values=False),
        }


def _tensors_of(runner: ModelRunner) -> Iterator[Tensor]:
    model = runner.model
    for weights in [model.weights, *([model.draft_head.weights] if model.draft_head else [])]:
        for holder in weights.linears + weights.stacks:
            yield from tensors_of(holder)

"""CUDA graphs of the small pieces of work around a step, which have no result."""

from collections.abc import Callable

import torch

Work = Callable[..., None]


class SideGraphs:
    """Their memory is their own, so none spoils the states that a step's graph has left."""

    def __init__(self) -> None:
        self._graphs: dict[tuple[Work, tuple[int, ...]], torch.cuda.CUDAGraph] = {}

    def run(self, work: Work, *sizes: int) -> None:
        """`work(*sizes)`, by its graph if it has one."""
        if graph := self._graphs.get((work, sizes)):
            graph.replay()
        else:
            work(*sizes)

    def capture(self, work: Work, *sizes: int) -> None:
        """It runs once, so its inputs must be staged."""
        memory = next((each.pool() for each in self._graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(memory, capture_error_mode="thread_local")  # NCCL has threads
        work(*sizes)
        graph.capture_end()
        graph.replay()  # the first replay also uploads the graph
        self._graphs[work, sizes] = graph

    def drop(self) -> None:
        self._graphs.clear()


def padded_count(num_drafts: int) -> int:
    """The power of two whose graphs serve that many."""
    return 1 << (num_drafts - 1).bit_length()

"""The head and the sampler as one graph, after a step of a few rows that need nothing more.

A small model's step waits for the host, which would spend a quarter of it on those launches.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.interface import DRAW, upload
from sapwood.models.decoder import Decoder
from sapwood.worker.execution.graphs import SideGraphs

MAX_ROWS = 16  # with more, the device takes longer than the host

# Logits, the rows' draws on the device, and where the token ids go.
DrawInto = Callable[[Tensor, Tensor, Tensor], None]


class PlainDraws:
    def __init__(self, model: Decoder, graphs: SideGraphs, spare_row: int) -> None:
        self.draw_into: DrawInto | None = None  # without it, nothing is captured
        self._model = model
        self._graphs = graphs
        self._padding = np.zeros(MAX_ROWS, DRAW)
        self._padding[["row", "top_p"]] = spare_row, 1
        self._states: dict[int, Tensor] = {}  # that the steps' graphs leave, by their address

    def capture(self, hidden: Tensor) -> None:
        """Of the final states of a step's graph."""
        if not self.draw_into or len(hidden) > MAX_ROWS:
            return
        if not self._states:
            self._draws = upload(self._padding.view(np.int32), hidden.device)
            # The kernel writes to the host. A copy would hold up the next step.
            self._token_ids = torch.empty(MAX_ROWS, dtype=torch.int32, pin_memory=True)
        self._states[hidden.data_ptr()] = hidden
        self._graphs.capture(self._draw, hidden.data_ptr())

    def drop(self) -> None:
        self._states.clear()

    def follows(self, hidden: Tensor) -> bool:
        """Whether those are the first rows of states that it has captured."""
        return hidden.data_ptr() in self._states

    def draw(self, hidden: Tensor, draws: np.ndarray) -> Tensor:
        """A token id for each row, on the host once the device is done, and until the next call."""
        padded = self._padding.copy()
        padded[: len(draws)] = draws
        upload(padded.view(np.int32), hidden.device, out=self._draws)
        self._graphs.run(self._draw, hidden.data_ptr())
        return self._token_ids[: len(draws)]

    def _draw(self, address: int) -> None:
        assert self.draw_into is not None
        self.draw_into(self._model.logits(self._states[address]), self._draws, self._token_ids)

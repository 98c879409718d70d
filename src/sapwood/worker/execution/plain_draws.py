"""The head and the sampler as one graph, after a step whose rows need nothing more.

A small model's step waits for the host, which would spend half of it on those launches.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.interface import upload
from sapwood.models.decoder import Decoder
from sapwood.worker.execution.graphs import SideGraphs
from sapwood.worker.execution.inputs import StepInputs

# Logits, the rows' draws on the device, and where the token ids go.
DrawInto = Callable[[Tensor, Tensor, Tensor], None]


class PlainDraws:
    def __init__(self, model: Decoder, graphs: SideGraphs, inputs: StepInputs) -> None:
        self._model = model
        self._graphs = graphs
        self._inputs = inputs
        self._padding = inputs.padding_draws(0)
        self._states: dict[int, Tensor] = {}  # that the steps' graphs leave, by their address

    def enable(self, draw_into: DrawInto, max_rows: int) -> None:
        """Until then, nothing is captured."""
        self._draw_into = draw_into
        self._padding = self._inputs.padding_draws(max_rows)

    def capture(self, hidden: Tensor) -> None:
        """Of the final states of a step's graph."""
        if len(hidden) > len(self._padding):
            return
        if not self._states:
            self._draws = upload(self._padding.view(np.int32), hidden.device)
            # The kernel writes to the host. A copy would hold up the next step.
            self._token_ids = torch.empty(len(self._padding), dtype=torch.int32, pin_memory=True)
        self._states[hidden.data_ptr()] = hidden
        self._graphs.capture(self._draw, hidden.data_ptr())

    def drop(self) -> None:
        self._states.clear()

    def follows(self, hidden: Tensor) -> bool:
        """Whether those are the first rows of states that it has captured."""
        return hidden.data_ptr() in self._states

    def draw(self, hidden: Tensor, draws: np.ndarray) -> Tensor:
        """A token id for each row, on the host once the device is done, and until the next call."""
        padded = self._padding[: len(self._states[hidden.data_ptr()])].copy()
        padded[: len(draws)] = draws
        upload(padded.view(np.int32), hidden.device, out=self._draws)
        self._graphs.run(self._draw, hidden.data_ptr())
        return self._token_ids[: len(draws)]

    def _draw(self, address: int) -> None:
        self._draw_into(self._model.logits(self._states[address]), self._draws, self._token_ids)

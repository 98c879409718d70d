"""Runs processors on their requests' rows. One that fails costs only its own request."""

import json
import logging
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from sapwood.scheduler.sequence import Sequence
from sapwood.worker.sampling.processors.base import CustomLogitProcessor

logger = logging.getLogger(__name__)


class _RequestView:
    """`custom_params["__req__"]`, under SGLang's names."""

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence

    @property
    def origin_input_ids(self) -> list[int]:
        return memoryview(self._sequence.request.prompt).cast("i").tolist()

    @property
    def output_ids(self) -> list[int]:
        return self._sequence.tokens[self._sequence.prompt_len :].tolist()


def run_processors(
    processors: dict[str, CustomLogitProcessor], scores: Tensor, sequences: list[Sequence]
) -> dict[Sequence, str]:
    """Changes `scores` in place. Returns why it could not for some sequences."""
    rows_by_name = defaultdict(list)
    for row, sequence in enumerate(sequences):
        if name := sequence.request.processor:
            rows_by_name[name].append(row)
    problems = {}
    attempts = list(rows_by_name.items())
    for name, rows in attempts:
        try:
            scores[rows] = _run(processors[name], scores[rows], [sequences[row] for row in rows])
        except Exception as error:
            if len(rows) > 1:  # find out whose fault it is
                attempts += [(name, [row]) for row in rows]
                continue
            logger.debug("The logit processor %s failed.", name, exc_info=error)
            problems[sequences[rows[0]]] = f"{name} failed ({type(error).__name__}: {error!s:.200})"
    return problems


def _run(processor: CustomLogitProcessor, scores: Tensor, sequences: list[Sequence]) -> Tensor:
    params: list[dict[str, Any]] = [
        json.loads(each.request.custom_params) | {"__req__": _RequestView(each)}
        for each in sequences
    ]
    result = processor(scores, params)
    if not isinstance(result, Tensor) or result.shape != scores.shape:
        raise TypeError("it must return logits of the shape that it was given")
    if not result.amax(-1).isfinite().all():
        raise ValueError("it left no token with a finite logit, or gave NaN")
    return result.to(scores.device, torch.float32)

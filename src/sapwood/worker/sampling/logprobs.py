"""Turns rows of logits into the few logprobs that requests ask for, and brings those back."""

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.interface import upload
from sapwood.kernels.reference.invariant import log_softmax, top_indices
from sapwood.protocol.messages import LOGPROB_FLOOR, TokenLogprobs
from sapwood.protocol.request import LogprobOptions


class Logprobs:
    """Queued on the device when made; `read` it once the device has caught up."""

    def __init__(
        self, logits: Tensor, token_ids: Tensor, options: list[LogprobOptions], *, invariant: bool
    ) -> None:
        """If `invariant`, neither a row's rounding nor the order of its ties follows the others."""
        self._options = options
        logprobs = log_softmax(logits) if invariant else logits.log_softmax(-1, dtype=torch.float32)
        logprobs.clamp_(min=LOGPROB_FLOOR)
        asked = np.zeros((len(options), max(len(o.token_ids) for o in options)), np.int64)
        for row, option in zip(asked, options, strict=True):
            row[: len(option.token_ids)] = option.token_ids
        columns = torch.cat([token_ids.clamp(min=0)[:, None], upload(asked, logits.device)], 1)
        num_top = max(option.num_top for option in options)
        top_ids = top_indices(logprobs, num_top) if invariant else logprobs.topk(num_top).indices
        results = logprobs.gather(1, columns), top_ids, logprobs.gather(1, top_ids)
        self._results = [result.to("cpu", non_blocking=True) for result in results]

    def read(self) -> list[TokenLogprobs]:
        return [
            TokenLogprobs(
                float(picked[0]),
                top_ids[: option.num_top].tolist(),
                top_logprobs[: option.num_top].tolist(),
                picked[1 : 1 + len(option.token_ids)].tolist(),
            )
            for option, picked, top_ids, top_logprobs in zip(
                self._options, *(result.numpy() for result in self._results), strict=True
            )
        ]

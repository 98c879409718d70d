"""Drawing tokens from logits."""

from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

# One draw of a token. Every field is 32 bits wide, so that an array of them uploads as int32.
DRAW = np.dtype(
    [
        ("row", np.int32),  # of the `SamplerState`
        ("position", np.int32),  # of the token to draw
        ("key_low", np.int32),  # the two halves of the noise's key
        ("key_high", np.int32),
        ("top_k", np.int32),  # 0 keeps all
        ("penalized", np.int32),  # whether the row's `seen` is in use
        ("biased", np.int32),  # whether the row's `bias` is in use
        ("temperature", np.float32),  # 0 is greedy, and then no filter is set
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("frequency_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("repetition_penalty", np.float32),
    ]
)

NO_TOKEN = -1  # drawn when a row's scores hold NaN, or nothing finite


class SamplerState(NamedTuple):
    """A row for each running sequence."""

    seen: Tensor  # int32 [rows, vocab]: 2 x uses in the output + 1 if the prompt has it
    bias: Tensor  # float32 [rows, vocab]
    last_token_ids: Tensor  # int32 [rows]: the latest draw, always a valid id


class Sample(Protocol):
    def __call__(
        self, logits: Tensor, draws: np.ndarray, state: SamplerState, keep_scores: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Draws a token for each row of `logits`, and records it in `state.last_token_ids`.

        Returns the int32 ids and, if `keep_scores`, the float32 logits after penalties, bias and
        temperature.
        """


class SampleUploaded(Protocol):
    def __call__(
        self,
        logits: Tensor,
        table: Tensor,
        state: SamplerState,
        keep_scores: bool,
        out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """`Sample`, with the draws on the device. The ids go to `out`, which may be pinned."""

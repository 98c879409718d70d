"""The processors that --enable-custom-logit-processor brings."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import TYPE_CHECKING, Any

from sapwood.worker.sampling.processors.base import CustomLogitProcessor

if TYPE_CHECKING:
    from torch import Tensor


class DisallowedTokensLogitsProcessor(CustomLogitProcessor):
    """Never samples the `token_ids`."""

    def __call__(self, logits: Tensor, custom_param_list: list[dict[str, Any]]) -> Tensor:
        for row, params in zip(logits, custom_param_list, strict=True):
            token_ids = params.get("token_ids")
            # An index out of range is fatal on a GPU, and not just to this request.
            if not isinstance(token_ids, list) or not all(
                type(each) is int and 0 <= each < len(row) for each in token_ids
            ):
                raise ValueError(f"token_ids must be a list of ids below {len(row)}")
            row[token_ids] = -math.inf
        return logits


class ThinkingBudgetLogitProcessor(CustomLogitProcessor):
    """Once reasoning has run to `thinking_budget` tokens, forces a newline and its end tag."""

    @property
    @abstractmethod
    def token_ids(self) -> tuple[int, int, int]:
        """Of the opening tag, the end tag and the newline."""

    def __call__(self, logits: Tensor, custom_param_list: list[dict[str, Any]]) -> Tensor:
        opening, ending, newline = self.token_ids
        if max(self.token_ids) >= logits.shape[1]:
            raise ValueError("this processor is for another model")
        for row, params in zip(logits, custom_param_list, strict=True):
            budget, request = params.get("thinking_budget"), params["__req__"]
            if type(budget) is not int or budget < 0:
                raise ValueError("thinking_budget must be an integer of at least 0")
            latest_first = (request.origin_input_ids + request.output_ids)[::-1]
            if opening not in latest_first:
                continue
            num_thought = latest_first.index(opening)
            if num_thought >= budget and ending not in latest_first[:num_thought]:
                row.fill_(-math.inf)
                row[ending if request.output_ids[-1:] == [newline] else newline] = 0
        return logits


class Qwen3ThinkingBudgetLogitProcessor(ThinkingBudgetLogitProcessor):
    token_ids = (151667, 151668, 198)


class DeepSeekR1ThinkingBudgetLogitProcessor(ThinkingBudgetLogitProcessor):
    token_ids = (128798, 128799, 201)


class Glm4MoeThinkingBudgetLogitProcessor(ThinkingBudgetLogitProcessor):
    token_ids = (151350, 151351, 198)


BUILT_IN = (
    DisallowedTokensLogitsProcessor,
    Qwen3ThinkingBudgetLogitProcessor,
    DeepSeekR1ThinkingBudgetLogitProcessor,
    Glm4MoeThinkingBudgetLogitProcessor,
)

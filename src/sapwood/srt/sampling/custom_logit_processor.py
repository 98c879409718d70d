from sapwood.worker.sampling.processors.base import CustomLogitProcessor
from sapwood.worker.sampling.processors.builtin import (
    DeepSeekR1ThinkingBudgetLogitProcessor,
    DisallowedTokensLogitsProcessor,
    Glm4MoeThinkingBudgetLogitProcessor,
    Qwen3ThinkingBudgetLogitProcessor,
)

__all__ = [
    "CustomLogitProcessor",
    "DeepSeekR1ThinkingBudgetLogitProcessor",
    "DisallowedTokensLogitsProcessor",
    "Glm4MoeThinkingBudgetLogitProcessor",
    "Qwen3ThinkingBudgetLogitProcessor",
]

"""How `select` picks a winner from the logprobs of its choices' tokens."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from statistics import fmean
from typing import Any

# For each choice, an entry [logprob, token id, text] for each of its tokens.
TokenRows = list[list[Any]]


@dataclass
class ChoicesDecision:
    decision: str
    meta_info: dict[str, Any] | None = None


class ChoicesSamplingMethod(ABC):
    @property
    def requires_unconditional_logprobs(self) -> bool:
        """Whether to score the choices' tokens with no prompt too, which costs a request."""
        return False

    @abstractmethod
    def __call__(
        self,
        *,
        choices: list[str],
        normalized_prompt_logprobs: list[float],
        input_token_logprobs: TokenRows,
        output_token_logprobs: TokenRows,
        unconditional_token_logprobs: TokenRows | None = None,
    ) -> ChoicesDecision: ...

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class TokenLengthNormalized(ChoicesSamplingMethod):
    """The highest mean logprob."""

    def __call__(self, *, choices: list[str], **scores: Any) -> ChoicesDecision:
        return _best(choices, scores["normalized_prompt_logprobs"], scores)


class GreedyTokenSelection(ChoicesSamplingMethod):
    """The likeliest first token, then second, and so on. A short choice goes on at its mean."""

    def __call__(self, *, choices: list[str], **scores: Any) -> ChoicesDecision:
        rows = [logprobs_of(row) for row in scores["input_token_logprobs"]]
        width = max(map(len, rows))
        matrix = [row + [fmean(row)] * (width - len(row)) for row in rows]
        # Lists compare column by column, which is this method's rule.
        return _best(choices, matrix, scores | {"greedy_logprob_matrix": matrix})


class UnconditionalLikelihoodNormalized(ChoicesSamplingMethod):
    """The highest mean gain over the same tokens with no prompt."""

    @property
    def requires_unconditional_logprobs(self) -> bool:
        return True

    def __call__(self, *, choices: list[str], **scores: Any) -> ChoicesDecision:
        if scores.get("unconditional_token_logprobs") is None:
            raise ValueError("unconditional_token_logprobs: this method needs them")
        rows = zip(
            scores["input_token_logprobs"], scores["unconditional_token_logprobs"], strict=True
        )
        gains = [fmean(logprobs_of(given)) - fmean(logprobs_of(alone)) for given, alone in rows]
        return _best(choices, gains, scores | {"normalized_unconditional_prompt_logprobs": gains})


token_length_normalized = TokenLengthNormalized()
greedy_token_selection = GreedyTokenSelection()
unconditional_likelihood_normalized = UnconditionalLikelihoodNormalized()


def logprobs_of(entries: list[Any]) -> list[float]:
    """A token with nothing before it has no logprob, and counts as 0."""
    return [entry[0] or 0.0 for entry in entries]


def _best(choices: list[str], ranks: list[Any], scores: dict[str, Any]) -> ChoicesDecision:
    """A tie goes to the earliest choice."""
    meta_info = {name: value for name, value in scores.items() if value is not None}
    return ChoicesDecision(choices[ranks.index(max(ranks))], meta_info)

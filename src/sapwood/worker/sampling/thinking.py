"""Closes reasoning that has spent its budget. An output costs nothing until it is that long."""

import torch
from torch import Tensor

from sapwood.scheduler.sequence import Sequence

_OTHER = b"\0"  # stands for a token that has no part in a marker
_MAX_LEADING_BYTES = 16  # of white space before the opening marker


def _is_watched(sequence: Sequence) -> bool:
    """Whether its next token may have to be forced."""
    budget, length = sequence.request.thinking_budget, len(sequence.tokens)
    if budget is None or length < sequence.prompt_len + budget.num_tokens:
        return False
    return sequence.closed_at is None or length < sequence.closed_at


def with_closing_forced(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """`logits` is left as it is. Grammars have had their say in it."""
    forced = {
        index: token_id
        for index, each in enumerate(sequences)
        if _is_watched(each) and (token_id := _forced_token(each, logits[index])) is not None
    }
    logits = logits.clone() if forced else logits
    for index, token_id in forced.items():
        logits[index] = -torch.inf
        logits[index, token_id] = 0
    return logits


def _forced_token(sequence: Sequence, logits: Tensor) -> int | None:
    budget, length = sequence.request.thinking_budget, len(sequence.tokens)
    assert budget

    def is_allowed(token_id: int) -> bool:
        """A grammar first has a character finished."""
        return not sequence.request.grammar or bool(logits[token_id] > -torch.inf)

    if sequence.closed_at is None:
        output = sequence.tokens[sequence.prompt_len :]
        spelled = b"".join([budget.spellings.get(token_id, _OTHER) for token_id in output])
        text = spelled.lstrip()
        if not text.startswith(budget.opening):
            may_open = budget.opening.startswith(text)
            if not (may_open and len(spelled) - len(text) < _MAX_LEADING_BYTES):
                sequence.closed_at = length
            return None
        if any(end in text[len(budget.opening) :] for end in budget.ends):
            sequence.closed_at = length
            return None
        if not is_allowed(budget.closing_ids[0]):
            return None
        sequence.closed_at = length + len(budget.closing_ids)
    token_id = budget.closing_ids[length - sequence.closed_at]
    return token_id if is_allowed(token_id) else None

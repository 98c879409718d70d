"""Says when a model's reasoning must end, in terms that a worker without a tokenizer can follow."""

from functools import lru_cache

from sapwood.protocol.request import ThinkingBudget
from sapwood.text.efforts import Effort
from sapwood.text.reasoning import Phase, ReasoningFormat
from sapwood.text.tokenizer import Tokenizer

# The highest has only the limit of the whole output.
EFFORT_TOKENS: dict[Effort, int] = {
    "none": 0,
    "minimal": 512,
    "low": 2048,
    "medium": 8192,
    "high": 32768,
    "xhigh": 65536,
    "max": 1 << 30,
}


def thinking_budget(
    num_tokens: int, layout: ReasoningFormat, phase: Phase, tokenizer: Tokenizer, follows: str
) -> ThinkingBudget:
    """`follows` is written after the closing marker, unless a grammar sees to that."""
    ends = tuple(layout.states["reasoning"].moves)
    (closing_ids,) = tokenizer.encode([layout.closing + follows], add_special_tokens=False)
    return ThinkingBudget(
        num_tokens,
        opening=b"" if phase == "inside" else layout.opening.encode(),
        ends=tuple(map(str.encode, ends)),
        spellings=_spellings(tokenizer, (layout.opening, *ends)),
        closing_ids=tuple(closing_ids),
    )


@lru_cache(16)
def _spellings(tokenizer: Tokenizer, markers: tuple[str, ...]) -> dict[int, bytes]:
    """Of the tokens that may have a part in a marker, or in the white space before one."""
    encoded = tokenizer.encode([*markers, "\n", "\n\n", " "], add_special_tokens=False)
    token_ids = {token_id for each in encoded for token_id in each}
    # A marker that is plain text may share a token with its neighbour, as in ".</think>".
    plain = (each for each in markers if isinstance(tokenizer.cut_at_added_tokens(each)[0], str))
    for marker in map(str.encode, plain):
        starts = tuple(marker[:cut] for cut in range(1, len(marker)))
        ends = tuple(marker[cut:] for cut in range(1, len(marker)))
        token_ids.update(
            token_id
            for token_id, text in enumerate(map(tokenizer.token_bytes, range(tokenizer.vocab_size)))
            if text.endswith(starts) or text.startswith(ends) or text in marker or marker in text
        )
    return {token_id: tokenizer.token_bytes(token_id) for token_id in token_ids}

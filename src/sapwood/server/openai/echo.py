"""A prompt as `echo` repeats it: its text, and where each of its tokens begins."""

from dataclasses import dataclass
from typing import Self

from sapwood.engine.inputs.job import Prompt
from sapwood.text.detokenizer import Detokenizer
from sapwood.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Echo:
    text: str
    offsets: list[int]  # in characters; only when logprobs are asked for

    @classmethod
    def of(cls, prompt: Prompt, given: object, tokenizer: Tokenizer) -> Self:
        """`given` is what the client sent: text, or token ids."""
        token_ids = prompt.token_ids.tolist()
        if isinstance(given, str):
            text, skips_special = given, False
        else:
            skips_special = prompt.params.skips_special_tokens
            text = tokenizer.decode(token_ids, skip_special_tokens=skips_special)
        if not prompt.request.logprobs:
            return cls(text, [])

        # The tokens may spell more than the text: a BOS, a leading space, an EOS.
        #   spelled  <s> Oaks grow
        #   text         Oaks grow      start = 4
        spelled, offsets = _spell(token_ids, tokenizer, skips_special)
        start = spelled.rfind(text)
        if start < 0:  # normalised or truncated: offsets can refer only to what the model read
            return cls(spelled, offsets)
        return cls(text, [min(max(offset - start, 0), len(text)) for offset in offsets])


def _spell(
    token_ids: list[int], tokenizer: Tokenizer, skips_special: bool
) -> tuple[str, list[int]]:
    """All the tokens of a split character get that character's offset."""
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=skips_special)
    pieces, offsets, length = [], [], 0
    for token_id in token_ids:
        piece = detokenizer.add([token_id])
        pieces.append(piece)
        offsets.append(length)
        length += len(piece)
    return "".join(pieces) + detokenizer.flush(), offsets

"""Finds where in a chat's prompt a later one is likely to part from it.

A cache of states or windows can resume only where it kept them, and takes these places as hints.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from sapwood.text.messages import Turn
from sapwood.text.tokenizer import Tokenizer

MAX_MARKS = 4  # the last of them


def resume_hints(
    tokenizer: Tokenizer,
    token_ids: list[int],
    turns: list[Turn],
    marked: Sequence[str],
    user_opening: str,
) -> tuple[int, ...]:
    """Counts of tokens, in order. A text that the template respells is not found, and has none.

    They are the start of the instructions, which may follow the tools, the end of both, the start
    of the last message, the end of each `marked` text, and the end of the user's last message:
    templates drop the reasoning that follows it once the user speaks again. `user_opening` is what
    the template puts before a user's text.
    """
    spellings = tokenizer.spellings(token_ids)
    prompt, opening = b"".join(spellings), user_opening.encode()

    def span(text: str, *, is_last: bool) -> tuple[int, int]:
        find, said = prompt.rfind if is_last else prompt.find, text.strip().encode(errors="replace")
        place = find(opening + said)  # a short text alone may be found inside any other
        start = place + len(opening) if place >= 0 else find(said)
        return (start, start + len(said)) if said and start >= 0 else (0, 0)

    places = [span(text, is_last=False)[1] for text in marked[-MAX_MARKS:]]
    places.append(span(_texts(turns[0])[0], is_last=False)[0])
    places.append(span(_texts(turns[-1])[0], is_last=True)[0])
    if asked := [turn for turn in turns if turn["role"] == "user"]:
        places.append(span(_texts(asked[0])[0], is_last=False)[0])
        places.append(span(_texts(asked[-1])[-1], is_last=True)[1])
    ends = list(accumulate(map(len, spellings)))
    return tuple(sorted({bisect_right(ends, place) for place in places} - {0, len(token_ids)}))


def _texts(turn: Turn) -> list[str]:
    return [part for part in turn["content"] if isinstance(part, str)] or [""]

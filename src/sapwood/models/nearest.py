"""What to suggest in place of a model that cannot run."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

_ROLE = re.compile(r"For[A-Z]\w*$|(LMHead)?Model$")


def nearest(name: str, known: Iterable[str]) -> str:
    """One of the same line, such as Qwen3 for Qwen4. Failing that, the first."""
    stem = _ROLE.sub("", name[:80]).lower()

    def likeness(candidate: str) -> tuple[bool, float]:
        own = _ROLE.sub("", candidate).lower()
        is_kin = stem[:4] == own[:4]
        ratio = SequenceMatcher(None, stem, own).ratio()
        return is_kin, ratio if is_kin or ratio >= 0.75 else 0.0

    return max(known, key=likeness)

"""Rewrites the flags of vLLM and llama.cpp on a command line as ours."""

import logging
import re
from collections.abc import Collection, Sequence

from sapwood.protocol.settings.habits import HABITS

logger = logging.getLogger(__name__)

_VALUE = re.compile(r"-?\d[\d.]*|[a-z_:]+")  # unlike a model, after a flag whose value is optional
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kKmM])")
_UNITS = {"k": 1000, "K": 1 << 10, "m": 1000**2, "M": 1 << 20}  # vLLM's
_SIZES = ("--context-length", "--chunked-prefill-size", "--max-running-requests")
_AUTOMATIC = ("0", "-1", "auto")


def respelled(argv: Sequence[str], own_flags: Collection[str]) -> list[str]:
    """Raises ValueError, with what to do instead. A command's own flags keep their meaning."""
    words, rest = [], list(argv)
    while rest and rest[0] != "--":
        flag, is_joined, value = (word := rest.pop(0)).partition("=")
        habit = HABITS.get(flag.replace("_", "-"))
        if not habit or _is_own(flag, own_flags):
            words.append(word)
        elif habit.ours in _SIZES and (is_joined or rest):
            value = value if is_joined else rest.pop(0)
            words += [] if value in _AUTOMATIC else [habit.ours, _in_full(value)]
        elif habit.ours:
            words.append(habit.ours + is_joined + value)
        elif habit.needless:
            logger.warning("%s has no effect: %s", flag, habit.advice)
            if habit.takes_value and not is_joined and rest and _VALUE.fullmatch(rest[0]):
                del rest[0]
        else:
            raise ValueError(f"{flag} is another engine's flag: {habit.advice}")
    return words + rest


def _is_own(flag: str, own_flags: Collection[str]) -> bool:
    """Or the start of just one, as --temp is of `sapwood chat`'s --temperature."""
    num_begun = sum(each.startswith(flag) for each in own_flags)
    return flag in own_flags or (flag.startswith("--") and num_begun == 1)


def _in_full(size: str) -> str:
    match = _SIZE.fullmatch(size)
    return str(int(float(match[1]) * _UNITS[match[2]])) if match else size

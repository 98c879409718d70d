"""Shares wide tiles evenly among programs that each have a processor to themselves.

Lengths are in pages, and times in what a wide tile takes for one. A *strip* is a tile before its
keys are cut. Strips of one length are cut at the same places, so they find their keys in L2.
"""

import math

import numpy as np

MAX_CUT_ROUNDS = 4  # that the pieces of strips may take
_TILE_TIME = 3  # to begin and end one
_NARROW_TILE_TIME = 2
_MERGE_TIME = 2
# A processor streams a narrow tile's page in about the same time. But memory feeds only so many.
_STREAMING_SHARE = 0.55


def num_programs(num_processors: int, wide_lengths: np.ndarray, narrow_lengths: np.ndarray) -> int:
    """Narrow tiles run on the processors that are left, and on these afterwards."""
    wide_pages, narrow_pages = int(wide_lengths.sum()), int(narrow_lengths.sum())
    narrow_time = narrow_pages + _NARROW_TILE_TIME * int(np.count_nonzero(narrow_lengths))
    both = max(wide_pages + narrow_time, narrow_pages / _STREAMING_SHARE, 1)
    quarters = math.ceil(4 * 1.3 * wide_pages / both)  # with a margin, so that they end first
    return max(1, num_processors * min(4, quarters) // 4)


def num_pieces(
    lengths: np.ndarray, ties: np.ndarray, num_programs: int, num_kv: int, least: int
) -> np.ndarray:
    """For each strip, which runs once for each KV head. It cuts none that has `least` pages.

    The longest stay whole, for as many rounds as they fill. The rest are cut to fill a few more.
    Strips with the same number in `ties` are neighbours of one length, and are cut alike.
    """
    best, per_round = np.ones_like(lengths), num_programs / num_kv
    if lengths.max() <= least:
        return best
    num_whole = int(lengths.sum() / lengths.max() // per_round * per_round)
    order = np.argsort(-lengths, kind="stable")
    if not lengths[order[num_whole:]].any():
        return best
    rest = order[np.argmax(ties[order] == ties[order[num_whole]]) :]
    longest, total = int(lengths[rest[0]]), int(lengths[rest].sum())
    cuts = {int(rounds * per_round * longest / total) for rounds in range(1, MAX_CUT_ROUNDS + 1)}
    best_time = _time(lengths, num_programs, num_kv) - _MERGE_TIME
    for limit in sorted({max(least, -(-longest // n)) for n in cuts if n > 1}, reverse=True):
        pieces = np.ones_like(lengths)
        pieces[rest] = np.maximum(1, -(-lengths[rest] // limit))
        if (
            time := _time((-(-lengths // pieces)).repeat(pieces), num_programs, num_kv)
        ) < best_time:
            best, best_time = pieces, time
    return best


def _time(lengths: np.ndarray, num_programs: int, num_kv: int) -> int:
    """Of the busiest program, when tiles are dealt to and fro, longest first."""
    times = np.zeros(-(-len(lengths) * num_kv // (2 * num_programs)) * 2 * num_programs, np.int64)
    times[: len(lengths) * num_kv] = np.sort(lengths)[::-1].repeat(num_kv) + _TILE_TIME
    to, fro = times.reshape(-1, 2, num_programs).sum(0)
    return int((to + fro[::-1]).max())

"""Finds the runs of pages that a step's sequences share, so that attention reads each once."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import defaultdict

from sapwood.protocol.plan import MAX_GROUPS_PER_CHUNK, PrefixGroup

# Each group costs its members a partial result to write and merge, so it must save more than that.
MIN_RUN_TOKENS = 128
MIN_SAVED_TOKENS = 1024
# A longer chunk fills attention's tiles by itself, and gains nothing from company.
MAX_CHUNK_TOKENS = 16


def find_prefix_groups(tables: dict[int, array[int]], page_size: int) -> list[PrefixGroup]:
    """`tables` gives, by chunk, the pages that lie wholly before the chunk's first token.

    Tables come from a tree: two that agree at some index agree at all before it.
    """
    groups = []
    # Chunks that agree up to `depth`, and whose `num_groups` groups so far end at `covered`.
    forks = [(list(tables), 0, 0, 0)]
    while forks:
        chunks, depth, covered, num_groups = forks.pop()
        branches = defaultdict(list)
        for chunk in chunks:
            if depth < len(table := tables[chunk]):
                branches[table[depth]].append(chunk)
        for members in branches.values():
            if len(members) < 2:
                continue
            branch = [tables[chunk] for chunk in members]
            end = _common_length(min(branch, key=bytes), max(branch, key=bytes))  # any order does
            run_tokens = (end - covered) * page_size
            if run_tokens < MIN_RUN_TOKENS or run_tokens * (len(members) - 1) < MIN_SAVED_TOKENS:
                forks.append((members, end, covered, num_groups))  # left to the groups below
                continue
            groups.append(PrefixGroup(members, covered, end))
            if num_groups + 1 < MAX_GROUPS_PER_CHUNK:
                forks.append((members, end, end, num_groups + 1))
    return groups


def _common_length(a: array[int], b: array[int]) -> int:
    return bisect_left(range(min(len(a), len(b))), True, key=lambda index: a[index] != b[index])


def within_windows(
    groups: list[PrefixGroup], first_entries: list[int], page_size: int
) -> list[PrefixGroup]:
    """What window layers share of those groups, given the first entry that each chunk sees."""
    found, covered = [], [0] * len(first_entries)
    for group in groups:
        end = group.end_page
        members = [chunk for chunk in group.members if first_entries[chunk] < end]
        if len(members) < 2:
            continue
        members.sort(key=first_entries.__getitem__)
        firsts = [max(covered[members[0]], first_entries[chunk]) for chunk in members]
        num_saved = sum(end - first for first in firsts[1:])
        if (
            end - firsts[0]
        ) * page_size < MIN_RUN_TOKENS or num_saved * page_size < MIN_SAVED_TOKENS:
            continue
        found.append(PrefixGroup(members, firsts[0], end))
        for chunk in members:
            covered[chunk] = end
    return found

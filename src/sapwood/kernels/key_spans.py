"""Splits a step's attention into key spans, which each backend then cuts to suit its device.

A *key span* is some tokens and a range of keys that they all read: a prefix group's shared run,
or a chunk's own remainder.
"""

import numpy as np

from sapwood.protocol.plan import Ints, Plan, ranges


def find_key_spans(plan: Plan, firsts: Ints) -> tuple[Ints, Ints, Ints]:
    """The groups' spans and then the chunks', the lists of their tokens, and each span's parent.

    A span is a column: its first token in the lists, tokens, page table, first key and end key.
    Its parent is the group that reads the keys just before it, or -1. `firsts` are those of
    `Plan.keys_seen`: a span leaves out the pages that none of its tokens sees, and may be empty.
    """
    key_starts = firsts[plan.token_offsets] // plan.page_size * plan.page_size
    parents = np.full_like(key_starts, -1)
    lists = [np.arange(len(plan.token_ids), dtype=np.int32)]
    group_spans, group_parents, num_listed = [], [], len(lists[0])
    for group, (member_list, first_page, end_page) in enumerate(plan.prefix_groups):
        members, end_key = np.array(member_list), end_page * plan.page_size
        lists.append(ranges(plan.token_offsets[members], plan.counts[members]))
        own_starts = key_starts[members]
        first_key = min(max(first_page * plan.page_size, own_starts.min()), end_key)
        table = plan.table_offsets[members[0]]
        group_spans.append((num_listed, len(lists[-1]), table, first_key, end_key))
        group_parents.append(parents[members[0]])
        key_starts[members], parents[members] = np.maximum(own_starts, end_key), group
        num_listed += len(lists[-1])
    key_ends = plan.starts + plan.counts
    spans = np.array([plan.token_offsets, plan.counts, plan.table_offsets, key_starts, key_ends])
    if not plan.prefix_groups:
        return spans, lists[0], parents
    spans = np.hstack([np.array(group_spans).T, spans])
    return spans, np.concatenate(lists), np.concatenate([group_parents, parents])

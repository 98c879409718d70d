"""Caches and tables as a worker has them, in which whatever must not be read is NaN."""

import math
from dataclasses import replace

import numpy as np
import torch

from sapwood.kernels.interface import LayerCache
from sapwood.protocol.plan import WindowTables
from sapwood.scheduler.prefix_groups import within_windows

WIDTH, COLUMN = 3, 1


def empty_cache(num_pages, heads, page_size, dtype, device="cpu"):
    """One layer of a page-major pool. It has one more page, for `as_window_layers_see`."""
    unit = math.lcm(*heads.stored_sizes)
    sizes = [heads.num_kv * page_size * size for size in heads.stored_sizes]
    width = (sum(sizes) // (16 * unit) + 3) * 16 * unit
    pool = torch.full((num_pages + 1, width), torch.nan, device=device).to(dtype)
    halves = pool[:, 16 * unit :][:, : sum(sizes)].split(sizes, dim=1)
    return LayerCache(*(half.unflatten(1, (heads.num_kv, page_size, -1)) for half in halves))


def as_window_layers_see(plan, window):
    """The same pages in one column of wider tables, and none behind a chunk's window."""
    firsts = (np.maximum(plan.starts - window + 1, 0) // plan.page_size).tolist()
    entries = np.full((len(plan.pages), WIDTH), plan.pages.max() + 1, np.int32)
    ends = -(-(plan.starts + plan.counts) // plan.page_size)
    for table, first, end in zip(plan.table_offsets, firsts, ends, strict=True):
        entries[table + first : table + end, COLUMN] = plan.pages[table + first : table + end]
    groups = within_windows(plan.prefix_groups, firsts, plan.page_size)
    held = entries.ravel()[firsts[0] * WIDTH :]  # so the first table's offset is negative
    tables = WindowTables(held, (plan.table_offsets - firsts[0]) * WIDTH, WIDTH, groups)
    return replace(plan, windows=tables).windowed


def with_spans(plan, length):
    """Each chunk's tokens, but for its first two, are in spans that attend both ways."""
    starts, ends = plan.starts.repeat(plan.counts), (plan.starts + plan.counts).repeat(plan.counts)
    span_ends = starts + 2 + ((plan.positions - starts - 2) // length + 1) * length
    last_seen = np.where(plan.positions < starts + 2, plan.positions, span_ends - 1)
    return replace(plan, last_seen=np.minimum(last_seen, ends - 1))

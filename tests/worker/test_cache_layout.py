"""No two layers may keep anything in the same bytes of a page that they could both be given."""

from types import SimpleNamespace

import pytest
import torch

from sapwood.kernels.interface import Heads
from sapwood.models.layer_spec import AttentionSpec, DeltaSpec, ShortConvSpec, SsdSpec
from sapwood.worker.execution.cache_layout import CacheLayout
from sapwood.worker.execution.pool import CachePool


def attention(*heads, **options):
    return AttentionSpec(Heads(*heads), 1.0, **options)


MODELS = {
    "qwen3.5": ([DeltaSpec(16, 32, 128, 128, 4)] * 3 + [attention(16, 4, 256)]) * 8,
    "gemma 4": ([attention(16, 8, 256, window=1024)] * 5 + [attention(16, 2, 512)]) * 5,
    "gpt-oss": [attention(64, 8, 64, window=128), attention(64, 8, 64)] * 12,
    "mamba": [SsdSpec(64, 64, 8, 128, 4)] * 5 + [attention(32, 2, 128)],
    "latent": [attention(16, 1, 576, 512)] * 3,
    "only windows": [attention(4, 2, 16, window=9)] * 3,
    "odd": [
        *(attention(3, 3, 22, window=5), attention(2, 1, 10), attention(6, 2, 14, window=40)),
        *(ShortConvSpec(7, 3), DeltaSpec(1, 3, 6, 10, 2), SsdSpec(3, 5, 1, 7, 4)),
        *(attention(3, 3, 22, window=5), attention(2, 1, 10, source=1), attention(1, 1, 6)),
    ],
}


def layout_of(mixers, kv_dtype):
    paged = {i: each for i, each in enumerate(mixers) if isinstance(each, AttentionSpec)}
    config = SimpleNamespace(
        attention_layers=paged,
        state_shapes={i: each.state_shape(1) for i, each in enumerate(mixers) if i not in paged},
        num_ranks=1,
        context_length=4096,
        reads_whole_prompts=False,
        is_encoder=False,
    )
    return CacheLayout.of(config, 64, kv_dtype, torch.bfloat16)


@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float32])
@pytest.mark.parametrize("name", MODELS)
def test_layers_lie_apart(name, kv_dtype):
    mixers, layout = MODELS[name], layout_of(MODELS[name], kv_dtype)
    pool, shape = CachePool(layout, 2, torch.device("cpu")), layout.shape
    views = []  # with the table and the column of the page that each lies in
    for index, (group, column, _) in layout.kv_places.items():
        cache = pool.caches[index]
        assert [x.shape[1:] for x in cache] == [
            (group.heads.num_kv, 64, size) for size in mixers[index].heads.stored_sizes
        ]
        assert all(x.stride(0) % x.shape[3] == 0 for x in cache)
        assert column < (shape.window_pages if group.is_windowed else 1)
        assert not group.is_windowed or group.window <= shape.window
        if (source := mixers[index].source) is None:
            views += [((group.is_windowed, column), x[1]) for x in cache]
        else:
            assert [x.data_ptr() for x in cache] == [x.data_ptr() for x in pool.caches[source]]
    for index, state in pool.states.items():
        counts = 1, *[mixers[index].state_shape(1).num_matrices] * 2
        for pieces, count in zip(state, counts, strict=True):
            for piece in range(count):
                pages, first = pieces
                column, place = divmod(first + piece, pages.shape[1])
                assert column < shape.state_pages
                views.append((("state", column), pages[1, place]))

    ends, page = {}, pool.pages[1].data_ptr()
    for column, view in sorted(views, key=lambda each: each[1].data_ptr()):
        assert view.is_contiguous() and view.data_ptr() >= ends.get(column, page)
        ends[column] = view.data_ptr() + view.nbytes
    assert max(ends.values()) <= page + layout.page_bytes


@pytest.mark.parametrize(("name", "window", "pages"), [("gemma 4", 1024, 13), ("gpt-oss", 128, 1)])
def test_window_layers_have_pages_of_their_own(name, window, pages):
    assert layout_of(MODELS[name], torch.bfloat16).shape == (64, window, pages, 0)

"""Derives the sizes that the settings leave open: a step, the KV pool and the graphs."""

from functools import partial
from typing import NamedTuple

import torch

from sapwood.kernels.backend import keeps_blocks
from sapwood.models.adapters.layout import AdapterLayout
from sapwood.models.config import ModelConfig
from sapwood.models.draft_head_spec import DraftHeadSpec
from sapwood.models.heads.loading import StoredHead, head_bytes
from sapwood.models.layer_spec import LayerSpec
from sapwood.models.shard import Shard
from sapwood.models.sizes import weight_bytes as held_bytes
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from sapwood.scheduler.needs import longest_request, pages_to_run_alone
from sapwood.worker.device import MemoryInfo
from sapwood.worker.execution.cache_layout import CacheLayout
from sapwood.worker.execution.encoder_cache import CACHE_BYTES
from sapwood.worker.sampling.head import SCORED_ROWS

GIB = 1 << 30
# Keeps every slot and row of the pool within 32 bits, and its bookkeeping small.
MAX_POOL_TOKENS = 1 << 23
# Of the host's spare memory. The cache fills whatever it gets, and the machine has other uses.
CPU_POOL_SHARE = 0.25
# What a worker takes before any tensor: PyTorch itself, or a CUDA context with its kernels.
PROCESS_BYTES = {"cpu": GIB // 4, "cuda": 3 * GIB // 4}
_LEAST_GPU_BUDGET = 2048
_LEAST_RUNNING = 32
_MAX_SMALL_STEP_TOKENS = 4096  # of any graph, and of all the chunks that share a prefix


class Sizes(NamedTuple):
    token_budget: int
    max_running: int
    num_pages: int
    pool_tokens: int  # of the longest request
    max_whole_prompt: int = 0  # if prompts are not chunked. It may be over the budget,
    max_whole_span: int = 0  # and so may an image that is not
    fixed_bytes: int = 0  # the weights and the working memory

    @property
    def max_step_tokens(self) -> int:
        return max(self.token_budget, self.max_whole_prompt, self.max_whole_span)

    @property
    def max_rows(self) -> int:
        """Of any product. The last token of a step can be both scored and a chunk's end."""
        return self.max_step_tokens + 1


def choose_sizes(
    settings: ModelSettings,
    config: ModelConfig,
    device: torch.device,
    dtype: torch.dtype,
    cache_layout: CacheLayout,
    memory: MemoryInfo,
    head: StoredHead | None = None,
) -> Sizes:
    """`memory` is as it was before loading, so that a model too large is refused at once."""
    on_gpu, free_bytes = device.type == "cuda", memory.free_bytes
    if share := settings.share:
        free_bytes = min(free_bytes, share.own_bytes - PROCESS_BYTES[device.type])
        memory = memory._replace(free_bytes=share.whole_bytes - PROCESS_BYTES[device.type])
    max_running = settings.max_running_requests or (256 if on_gpu else 64)
    if config.is_encoder:  # a request holds nothing, and a step may take hundreds of short ones
        max_running = settings.max_running_requests or 512
    budget = settings.chunked_prefill_size
    if budget is None:
        budget = _gpu_budget(config, memory) if on_gpu else 1024 if config.is_encoder else 512
    budget = min(budget, settings.max_prefill_tokens) if budget > 0 else settings.max_prefill_tokens

    blocks_on, slots_advice = device if keeps_blocks(settings, device) else None, ""
    weight_bytes = held_bytes(config, settings, dtype, blocks_on)
    weight_bytes += head_bytes(head, dtype) if head else 0
    if settings.has_adapters:
        layout = AdapterLayout.of(settings, config)
        slot_bytes = layout.num_values(Shard(0, config.num_ranks)) * dtype.itemsize
        weight_bytes += slot_bytes
        slots_advice = (
            f". Adapters' slots are {slot_bytes / GIB:.1f} GiB of those weights: see "
            "--max-loras-per-batch, --max-lora-rank and --lora-target-modules"
        )
    needs = partial(_activation_bytes, config, dtype if on_gpu else torch.float32)
    if on_gpu and settings.chunked_prefill_size is None:  # where memory is tight, the pool first
        while budget > _LEAST_GPU_BUDGET and needs(budget) > (memory.free_bytes - weight_bytes) / 4:
            budget //= 2
    longest = 0
    if config.reads_whole_prompts:
        longest = min(config.context_length, settings.max_prefill_tokens)
        while longest > budget and needs(longest) > (memory.free_bytes - weight_bytes) / 2:
            longest //= 2
    step_tokens = max(budget, longest, config.max_whole_span)
    working = partial(bound_working_bytes, settings, config, device, dtype, step_tokens)
    if settings.max_running_requests is None:  # rows that the pool cannot fill only take its room
        least = working(_LEAST_RUNNING)
        allowed = least + max(0, memory.free_bytes - weight_bytes - least) / 4
        while working(max_running) > allowed:
            max_running //= 2
    working_bytes = working(max_running)
    if head:
        working_bytes += _drafting_bytes(head.spec, dtype if on_gpu else torch.float32, step_tokens)
    spare_bytes = free_bytes - weight_bytes - working_bytes
    page_bytes, shape = cache_layout.page_bytes, cache_layout.shape
    pages_for = partial(pages_to_run_alone, shape, max_chunk_tokens=step_tokens)
    tokens_in = partial(longest_request, shape, max_chunk_tokens=step_tokens)
    least_bytes = pages_for(1) * page_bytes
    if spare_bytes < least_bytes:
        raise StartupError(
            f"too little memory on {device}: the weights need {weight_bytes / GIB:.1f} GiB and "
            f"running them {working_bytes / GIB:.1f}, but {free_bytes / GIB:.1f} are free; "
            "use a smaller model, --quantization or a larger --tp-size, or lower "
            "--chunked-prefill-size and --max-running-requests"
            f"{slots_advice}"
        )
    if (fraction := settings.mem_fraction_static) is not None:
        spare_bytes = min(spare_bytes, int(fraction * memory.total_bytes) - weight_bytes)
        if spare_bytes < least_bytes:
            raise StartupError(
                f"too little memory on {device}: --mem-fraction-static {fraction} allows "
                f"{fraction * memory.total_bytes / GIB:.2f} GiB, and the weights alone need "
                f"{weight_bytes / GIB:.2f}; raise it{slots_advice}"
            )
    max_pages = min(
        spare_bytes // page_bytes, MAX_POOL_TOKENS // shape.page_size, cache_layout.max_pages
    )
    if (asked := settings.max_total_tokens) is not None:
        if pages_for(asked) > max_pages:
            raise StartupError(
                f"too little memory on {device} for --max-total-tokens {asked}: "
                f"at most {tokens_in(max_pages)} fit"
            )
        # They may be those of many short requests, whose windows let go of nothing.
        unwindowed = -(-asked // shape.page_size) * (1 + shape.window_pages)
        num_pages = min(max_pages, max(pages_for(asked), unwindowed))
    elif config.is_encoder:  # its pages are only counted: enough for two steps
        num_pages = 2 * (pages_for(max(step_tokens, config.context_length)) + max_running)
    elif on_gpu or share or fraction is not None:
        num_pages = max_pages
    else:
        one_context = pages_for(config.context_length)
        num_pages = min(
            max_pages, max(one_context, int(max_pages * CPU_POOL_SHARE / settings.dp_size))
        )
    pool_tokens = tokens_in(num_pages if asked is None else pages_for(asked))
    whole = min(longest, pool_tokens), min(config.max_whole_span, pool_tokens)
    fixed_bytes = weight_bytes + working_bytes
    return Sizes(min(budget, pool_tokens), max_running, num_pages, pool_tokens, *whole, fixed_bytes)


def bound_working_bytes(
    settings: ModelSettings,
    config: ModelConfig,
    device: torch.device,
    dtype: torch.dtype,
    step_tokens: int,
    max_running: int,
) -> int:
    """All but the decoder's weights and the pool.

    The tower takes turns with the rest. The sampler does too, but is counted beside the layers:
    what the allocator keeps of one's blocks does not fit the other's.
    """
    on_gpu = device.type == "cuda"
    dtype = dtype if on_gpu else torch.float32
    turn = step_tokens * _token_values(config) * dtype.itemsize
    kept = _activation_bytes(config, dtype, step_tokens) - turn + (GIB if on_gpu else 0)
    if config.task == "generate":
        kept += 8 * max_running * config.vocab_size  # each row's penalties and biases
        if on_gpu and _is_small(config) and config.num_ranks == 1:  # the graphs of `PlainDraws`
            kept += 6 * max_running * config.vocab_size
        # For a row's logits, scores and logprobs, and far more where the sampler sorts.
        entry_bytes = 20 if on_gpu and settings.sampling_backend in (None, "triton") else 40
        turn += (entry_bytes * max_running + 12 * SCORED_ROWS) * config.vocab_size
    if config.vision:
        weight_values, working_values = config.vision.num_values()
        kept += weight_values * dtype.itemsize + CACHE_BYTES
        features = 4 * step_tokens * config.feature_width  # which it hands on
        turn = max(turn, (working_values + features) * dtype.itemsize)
    return kept + turn


def _gpu_budget(config: ModelConfig, memory: MemoryInfo) -> int:
    """Any step reads every expert, which more tokens repay, if they are cheap enough that
    streams wait no longer than beside a dense model's prompts. A small model's step needs as
    many to last longer than launching it."""
    if memory.total_bytes <= 25 * GIB:
        return _LEAST_GPU_BUDGET
    is_sparse = config.mixture and config.layer_parameters(1) / config.num_ranks < 4e9
    return 16384 if is_sparse or _is_small(config) else 8192


def _is_small(config: ModelConfig) -> bool:
    """Whether a GPU can outrun its host even on a full batch."""
    return config.task == "generate" and config.layer_parameters(1) / config.num_ranks < 1e9


def max_plain_rows(config: ModelConfig, max_running: int) -> int:
    """Of a step that `PlainDraws` may end. With more, the device takes longer than the host."""
    return max_running if _is_small(config) else min(max_running, 16)


def _activation_bytes(config: ModelConfig, dtype: torch.dtype, budget: int) -> int:
    """A generous bound, on one rank. `dtype` is the activations'."""
    # Graphs keep memory of their own, and short chunks have parts of attention.
    few = min(budget, _MAX_SMALL_STEP_TOKENS)
    activations = (budget + few) * _token_values(config) * dtype.itemsize
    activations += few * 5 * _query_width(config) * 4
    return activations + _rotation_bytes(config)


def _drafting_bytes(head: DraftHeadSpec, dtype: torch.dtype, budget: int) -> int:
    """What a step holds beside the model's own: taps, features, the head's inputs and its rope."""
    config, few = head.config, min(budget, _MAX_SMALL_STEP_TOKENS)
    token_width = len(head.taps) * head.tap_width + 4 * config.hidden_size
    return (budget + few) * token_width * dtype.itemsize + _rotation_bytes(config)


def _rotation_bytes(config: ModelConfig) -> int:
    return config.context_length * sum(rope.head_size for rope in config.ropes) * 4


def _token_values(config: ModelConfig) -> int:
    """A bound on the activations that a token has anywhere in a layer."""
    mlp_width = max(_mlp_values(layer, config) for layer in config.layers)
    states = config.state_shapes.values()
    mixer_width = max([_query_width(config), *(each.history[1] for each in states)])
    return 4 * config.hidden_size + mixer_width + max(mlp_width, 3 * mixer_width)


def _query_width(config: ModelConfig) -> int:
    heads = [each.rank_heads(config.num_ranks) for each in config.attention_layers.values()]
    return max((each.num_query * each.size for each in heads), default=0)


def _mlp_values(layer: LayerSpec, config: ModelConfig) -> int:
    """A bound on the activations that a token has inside it. The ranks cut only its widths."""
    width, uncut = layer.mlp_width, 0
    if mixture := layer.mixture:
        num_chosen = mixture.routing.num_chosen
        width += num_chosen * mixture.width + mixture.shared_width
        uncut = 2 * num_chosen * (mixture.latent_width or config.hidden_size)
    return 3 * width // config.num_ranks + uncut


def step_sizes(max_tokens: int) -> list[int]:
    """Token counts up to `max_tokens`, so close that padding to the next costs little."""
    sizes, size = [], 1
    while size < max_tokens:
        sizes.append(size)
        # Up to 128 rows a product is bound by reading its weights, so padding is nearly free.
        stride = size if size < 128 else 32 if size < 192 else 64 if size < 512 else 128
        size += stride if size < 2048 else 512
    return [*sizes, max_tokens]


def max_graph_tokens(settings: ModelSettings, config: ModelConfig, sizes: Sizes) -> int:
    """Beyond this, even a slow host launches a layer well before the device has done the last.

    On an H100 that is a step of about 30 ms, so those that are paced for a stream replay graphs.
    """
    if settings.cuda_graph_max_bs is not None:
        return min(settings.cuda_graph_max_bs, sizes.token_budget)
    if config.is_encoder:  # its layers are small, and the host also has many requests a step
        return sizes.token_budget
    layer_parameters = config.layer_parameters(1) / config.num_layers / config.num_ranks
    break_even = min(2048, int(3e11 / layer_parameters) // 128 * 128)
    return min(max(break_even, sizes.max_running), sizes.token_budget)

"""Builds a worker from the settings."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from msgspec import structs

from sapwood.kernels.backend import Backend, choose_backend, keeps_blocks
from sapwood.kernels.interface import StepLimits
from sapwood.models.adapters.layout import AdapterLayout
from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config import ModelConfig, read_config
from sapwood.models.heads.loading import StoredHead, find_head, load_head
from sapwood.models.loader import load_model
from sapwood.models.quantizer import quantization_name
from sapwood.models.weights import activation_dtype
from sapwood.protocol.blocks import GGUF
from sapwood.protocol.errors import StartupError
from sapwood.protocol.messages import WorkerInfo
from sapwood.protocol.settings import ModelSettings
from sapwood.scheduler.prefix_groups import MAX_CHUNK_TOKENS
from sapwood.scheduler.radix import RadixCache
from sapwood.scheduler.scheduler import Policy, Scheduler
from sapwood.worker.device import choose_device, choose_dtype, choose_kv_dtype, name_of
from sapwood.worker.drafts.standalone import draft_settings
from sapwood.worker.execution.adapters import AdapterManager
from sapwood.worker.execution.cache_layout import CacheLayout
from sapwood.worker.execution.executor import Executor
from sapwood.worker.execution.pool import CachePool
from sapwood.worker.execution.runner import ModelRunner
from sapwood.worker.loop import Worker
from sapwood.worker.ranks.group import RankGroup
from sapwood.worker.ranks.joining import join
from sapwood.worker.sampling.grammars import GrammarManager
from sapwood.worker.sampling.head import Head
from sapwood.worker.sampling.processors.base import CustomLogitProcessor
from sapwood.worker.sampling.processors.registry import load_processors
from sapwood.worker.sampling.sampler import Sampler
from sapwood.worker.startup.draft_head import Allotment, allot_with_head
from sapwood.worker.startup.pacing import pacer_for
from sapwood.worker.startup.sizing import Sizes, choose_sizes, max_plain_rows
from sapwood.worker.startup.speculation import max_head_draft, speculator_for
from sapwood.worker.startup.tiers import TierSetup, attach_tiers
from sapwood.worker.startup.warmup import warm_up


@torch.inference_mode()
def start_worker(
    settings: ModelSettings, backend: Backend | None = None, group: RankGroup | None = None
) -> tuple[Worker, WorkerInfo]:
    """`backend` replaces the one that the settings would choose."""
    config = read_config(settings)
    stamp = Checkpoint.of(settings).stamp()
    processors = load_processors(settings)
    # First, since the model's KV pool takes whatever memory is left.
    draft_model = _start_draft_model(settings, config)
    if draft_model and (share := settings.share):
        left = structs.replace(share, own_bytes=share.own_bytes - draft_model[1].memory_bytes)
        settings = settings.replace(share=left)
    executor, sizes = start_executor(settings, config, backend, group)
    backend, device = executor.backend, executor.runner.device
    dtype = choose_dtype(settings, config.checkpoint_dtype, device)
    with _explaining_memory(device):
        worker = _assemble(settings, executor, sizes, processors)
        worker.speculator = speculator_for(settings, worker, draft_model)
        if device.type == "cuda" or settings.enable_torch_compile:
            warm_up(worker, settings, sizes)
    attach_tiers(worker, group)
    return worker, WorkerInfo(
        architecture=config.architecture,
        model_type=config.model_type,
        vocab_size=config.vocab_size,
        eos_token_ids=config.eos_token_ids,
        generation_config=config.generation_config,
        context_length=config.context_length,
        max_total_tokens=sizes.pool_tokens,
        max_request_tokens=min(sizes.max_whole_prompt or sizes.pool_tokens, config.context_length),
        max_running_requests=sizes.max_running,
        device=str(device),
        device_name=name_of(device),
        dtype="int16" if backend.int16 else str(dtype).removeprefix("torch."),
        attention_backend=backend.attention_name,
        sampling_backend=backend.sampling_name,
        cuda_graphs=bool(worker.runner.graph_sizes),
        overlap=worker.overlap,
        hidden_size=config.hidden_size,
        needs_token_ids=bool(config.spec.layer_inputs),
        task=config.task,
        is_encoder=config.is_encoder,
        labels=config.labels,
        recipe=config.recipe,
        max_host_tokens=worker.tiers.num_host_pages * backend.page_size if worker.tiers else 0,
        weights_stamp=stamp,
        num_parameters=config.num_parameters,
        quantization=quantization_name(config, settings),
        block_types=config.quantization_config["types"] if config.checkpoint_dtype == GGUF else [],
        keeps_blocks=keeps_blocks(settings, device),
        memory_bytes=sizes.fixed_bytes + worker.runner.pool.pages.nbytes,
        draft_head=head.spec.kind if (head := executor.model.draft_head) else None,
        logit_processors=list(worker.head.sampler.processors),
    )


@torch.inference_mode()
def start_executor(
    settings: ModelSettings, config: ModelConfig, backend: Backend | None, group: RankGroup | None
) -> tuple[Executor, Sizes]:
    """What every rank has: its shard of the model, and of the KV pool."""
    device = choose_device(settings)
    dtype = choose_dtype(settings, config.checkpoint_dtype, device)
    with _explaining_memory(device):
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
        head_spec = find_head(settings, config)
        tiers = TierSetup(settings, config, head_spec)
        attentions = [*config.attention_layers.values()]
        attentions += [head_spec.attention] if head_spec else []
        shapes = {each.rank_heads(config.num_ranks) for each in attentions}
        backend = backend or choose_backend(
            settings, shapes, device, dtype, config.is_encoder, config.is_quantized
        )
        page_size = backend.page_size
        shard, memory = join(group, settings, config, device, dtype, page_size)
        dtypes = choose_kv_dtype(settings, dtype), activation_dtype(backend.ops, device, dtype)

        def allot(head: StoredHead | None) -> Allotment:
            layout = CacheLayout.of(config, page_size, *dtypes, head.spec if head else None)
            sizes = choose_sizes(settings, config, device, dtype, layout, memory, head)
            return Allotment(head, layout, sizes)

        head, cache_layout, sizes = allot_with_head(allot, head_spec, settings, device, dtype)
        model = load_model(config, settings, backend.ops, device, dtype, shard)
        model.draft_head = load_head(head, model) if head else None
        max_table_pages = min(sizes.num_pages, -(-config.context_length // page_size))
        limits = StepLimits(sizes.max_rows, sizes.max_running, max_table_pages)
        pool = CachePool(cache_layout, sizes.num_pages, device)
        longest = max_head_draft(settings, cache_layout.shape)
        runner = ModelRunner(model, backend, pool, limits, longest)
        if settings.has_adapters:
            layout = AdapterLayout.of(settings, config)
            runner.adapters = AdapterManager(model, layout, settings, limits.max_tokens)
    runner.mover = tiers.mover(runner, backend, group)
    return Executor(runner, backend, group), sizes


@contextmanager
def _explaining_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise StartupError(
            f"too little memory on {device}: free some, or lower --mem-fraction-static"
        ) from None


def _assemble(
    settings: ModelSettings,
    executor: Executor,
    sizes: Sizes,
    processors: dict[str, CustomLogitProcessor],
) -> Worker:
    runner, backend, config = executor.runner, executor.backend, executor.model.config
    policy = Policy(
        sizes.token_budget,
        sizes.max_running,
        spare_pages_per_running=settings.schedule_conservativeness,
        longest_prefix_first=settings.schedule_policy == "lpm" and not config.reads_whole_prompts,
        adapter_slots=settings.max_loras_per_batch,
        whole_prompts=config.reads_whole_prompts,
        bidirectional_spans=bool(config.max_whole_span),
    )
    shares = not (settings.disable_radix_cache or policy.whole_prompts)
    cache = RadixCache(sizes.num_pages, runner.pool.layout.shape, share=shares)
    grammars = GrammarManager(config.vocab_size, jumps=not settings.disable_regex_jump_forward)
    num_logits = config.vocab_size * (config.task == "generate")
    sampler = Sampler(backend, num_logits, runner.last_token_ids, grammars, processors)
    if runner.head:
        runner.head.sampler = sampler
    if num_logits and backend.sample_uploaded and not runner.model.collectives:
        runner.plain_draws.enable(sampler.draw_into, max_plain_rows(config, sizes.max_running))
    scheduler = Scheduler(cache, policy, pacer_for(config, runner.device, sizes.token_budget))
    if runner.adapters:
        scheduler.adapter_slots.pinned = runner.adapters.pinned
    max_grouped_tokens = backend.max_grouped_tokens or MAX_CHUNK_TOKENS
    return Worker(
        scheduler,
        executor,
        Head(executor, sampler, invariant=settings.enable_deterministic_inference),
        # A CPU computes as it is called, so overlap would only hold each token back a step.
        overlap=runner.device.type == "cuda" and not settings.disable_overlap_schedule,
        max_grouped_tokens=0 if settings.disable_tree_attention else max_grouped_tokens,
    )


def _start_draft_model(
    settings: ModelSettings, config: ModelConfig
) -> tuple[Worker, WorkerInfo] | None:
    if settings.speculative_algorithm != "standalone":
        return None
    try:
        return start_worker(draft_settings(settings, config))
    except StartupError as error:
        raise StartupError(f"--speculative-draft-model-path: {error}") from None

"""Works out from a model's config what it is for, and the memory that it needs."""

import torch

from sapwood.kernels.backend import choose_backend
from sapwood.models.config import ModelConfig, read_config
from sapwood.models.heads.loading import find_head, read_head
from sapwood.models.pinning import pin_commits
from sapwood.models.quantizer import quantization_name
from sapwood.models.weights import activation_dtype
from sapwood.protocol.footprint import Footprint, ModelSurvey, Outline, Room, purpose_of
from sapwood.protocol.settings import ModelSettings
from sapwood.scheduler.needs import pages_to_run_alone
from sapwood.worker.device import (
    MemoryInfo,
    choose_device,
    choose_dtype,
    choose_kv_dtype,
    memory_of,
)
from sapwood.worker.drafts.standalone import draft_settings
from sapwood.worker.execution.cache_layout import CacheLayout
from sapwood.worker.startup.sizing import PROCESS_BYTES, choose_sizes

# A model gives way sooner than another is left with a smaller pool than this.
LEAST_POOL_TOKENS = 16384


def survey(settings: ModelSettings, room: Room) -> ModelSurvey:
    """Raises StartupError for a model that could not start even alone."""
    settings = pin_commits(settings)
    config = read_config(settings.replace(context_length=None))
    if settings.context_length:  # which may be meant for the longest of the models
        settings = settings.replace(
            context_length=min(settings.context_length, config.context_length)
        )
        config = read_config(settings)
    num_ranks = settings.tp_size * settings.dp_size
    devices = [
        choose_device(settings.replace(base_gpu_id=settings.base_gpu_id + step))
        for step in (rank * settings.gpu_id_step for rank in range(num_ranks))
    ]
    own_bytes = PROCESS_BYTES[devices[0].type]  # this process's, which it will give back
    capacity = {str(device): _capacity(device, room, own_bytes) for device in devices}
    free_bytes = min(capacity[str(device)] // devices.count(device) for device in devices)
    memory = MemoryInfo(max(0, free_bytes - own_bytes), memory_of(devices[0]).total_bytes)
    least_bytes, most_bytes, max_tokens = _needs(settings, config, devices[0], memory)
    if settings.speculative_algorithm == "standalone":
        drafter = draft_settings(settings, config)
        draft_bytes, _, _ = _needs(drafter, read_config(drafter), devices[0], memory)
        least_bytes, most_bytes = least_bytes + draft_bytes, most_bytes + draft_bytes
    outline = Outline(
        purpose_of(config.task, config.labels, config.recipe),
        config.model_type,
        config.num_parameters,
        config.hidden_size,
        config.recipe.longest(max_tokens),
        reads_images=config.vision is not None,
        quantization=quantization_name(config, settings),
    )
    return ModelSurvey(
        outline,
        Footprint([*map(str, devices)], least_bytes + own_bytes, most_bytes + own_bytes),
        capacity,
        settings.context_length,
        settings.commits,
    )


def _capacity(device: torch.device, room: Room, own_bytes: int) -> int:
    if known := room.capacity.get(str(device)):
        return known
    free_bytes = memory_of(device).free_bytes + own_bytes
    return min(free_bytes, room.max_bytes or free_bytes)


def _needs(
    settings: ModelSettings, config: ModelConfig, device: torch.device, memory: MemoryInfo
) -> tuple[int, int, int]:
    """A rank's least and most bytes, and the tokens of a request in the most."""
    dtype = choose_dtype(settings, config.checkpoint_dtype, device)
    shapes = {each.rank_heads(config.num_ranks) for each in config.attention_layers.values()}
    backend = choose_backend(settings, shapes, device, dtype, config.is_encoder)
    # A head that nobody asked for runs only if the model's share has room for it.
    spec = find_head(settings, config) if settings.needs_draft_head else None
    head = read_head(spec, settings, device, dtype) if spec else None
    dtypes = choose_kv_dtype(settings, dtype), activation_dtype(backend.ops, device, dtype)
    layout = CacheLayout.of(config, backend.page_size, *dtypes, spec)
    sizes = choose_sizes(settings, config, device, dtype, layout, memory, head)

    least_pages = most_pages = sizes.num_pages
    if not (settings.max_total_tokens or settings.mem_fraction_static or config.is_encoder):
        generates = purpose_of(config.task, config.labels, config.recipe) == "generate"
        tokens = settings.context_length or min(config.context_length, LEAST_POOL_TOKENS)
        tokens = tokens if generates else max(tokens, 2 * sizes.max_step_tokens)
        wanted = pages_to_run_alone(layout.shape, tokens, max_chunk_tokens=sizes.max_step_tokens)
        least_pages = min(wanted, most_pages)
        most_pages = most_pages if generates else least_pages
    least, most = (sizes.fixed_bytes + n * layout.page_bytes for n in (least_pages, most_pages))
    return least, most, min(sizes.max_whole_prompt or sizes.pool_tokens, config.context_length)

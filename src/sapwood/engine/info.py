"""What an engine says about itself. A setting is published only if it is listed here."""

from typing import Any

import msgspec

from sapwood import __version__
from sapwood.protocol.messages import Load, WorkerInfo
from sapwood.protocol.settings import Settings

WEIGHT_VERSION = "default"

_PUBLIC_SETTINGS = """
    model_path tokenizer_path served_model_name tokenizer_mode skip_tokenizer_init load_format
    trust_remote_code revision json_model_override_args base_gpu_id chat_template host port
    mem_fraction_static max_total_tokens chunked_prefill_size max_prefill_tokens enable_mixed_chunk
    schedule_policy schedule_conservativeness stream_interval incremental_streaming_output
    random_seed log_level log_level_http enable_cache_report allow_auto_truncate sampling_defaults
    skip_server_warmup disable_radix_cache disable_tree_attention disable_overlap_schedule
    disable_cuda_graph cuda_graph_max_bs enable_torch_compile quantization torchao_config
"""


def server_info(
    settings: Settings, info: WorkerInfo, load: Load, tokens_per_s: float
) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in _PUBLIC_SETTINGS.split()} | {
        # These give what the worker chose, rather than "auto".
        "context_length": info.context_length,
        "max_running_requests": info.max_running_requests,
        "dtype": info.dtype,
        "device": info.device.partition(":")[0],
        "device_name": info.device_name,
        "attention_backend": info.attention_backend,
        "sampling_backend": info.sampling_backend,
        "cuda_graphs": info.cuda_graphs,
        "overlap": info.overlap,
        "status": "ready",
        "version": __version__,
        "max_total_num_tokens": info.max_total_tokens,
        "max_req_input_len": info.max_request_tokens - 1,
        "last_gen_throughput": tokens_per_s,
        "internal_states": [msgspec.structs.asdict(load) | {"last_gen_throughput": tokens_per_s}],
    }


def model_info(settings: Settings, info: WorkerInfo) -> dict[str, Any]:
    return {
        "model_path": settings.model_path,
        "tokenizer_path": settings.tokenizer_path,
        "served_model_name": settings.served_model_name,
        "is_generation": True,
        "weight_version": WEIGHT_VERSION,
        "model_type": info.model_type,
        "architectures": [info.architecture],
        "vocab_size": info.vocab_size,
        "has_image_understanding": False,
        "has_audio_understanding": False,
        "preferred_sampling_params": None,
        "reasoning_parser": None,
        "tool_call_parser": None,
    }

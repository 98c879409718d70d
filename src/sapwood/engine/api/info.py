"""What an engine says about itself. A setting is published only if it is listed here."""

from typing import Annotated, Any, Literal, TypedDict

import msgspec

from sapwood.engine.core import Core
from sapwood.protocol.messages import Load
from sapwood.protocol.schema import doc, shaped
from sapwood.protocol.settings import ServerSettings, options
from sapwood.version import __version__

_PUBLIC_SETTINGS = """
    model_path tokenizer_path served_model_name tokenizer_mode skip_tokenizer_init load_format
    trust_remote_code revision json_model_override_args base_gpu_id chat_template host port
    mem_fraction_static max_total_tokens chunked_prefill_size max_prefill_tokens enable_mixed_chunk
    schedule_policy schedule_conservativeness stream_interval incremental_streaming_output
    random_seed log_level log_level_http enable_cache_report allow_auto_truncate sampling_defaults
    skip_server_warmup disable_radix_cache disable_tree_attention disable_overlap_schedule
    disable_cuda_graph cuda_graph_max_bs enable_torch_compile quantization torchao_config
    model_impl is_embedding weight_version enable_multimodal enable_mla watchdog_timeout
    shutdown_timeout max_body_mb max_queued_requests enable_priority_scheduling
    preferred_sampling_params default_chat_template_kwargs tool_call_parser reasoning_parser
    grammar_backend constrained_json_whitespace_pattern disable_regex_jump_forward
    enable_custom_logit_processor enable_return_hidden_states log_requests log_requests_level
    decode_log_interval enable_metrics disable_flashinfer disable_flashinfer_sampling
    max_storage_gb max_image_pixels video_frames
    kv_cache_dtype enable_lora max_loras_per_batch max_lora_rank lora_target_modules
    max_loaded_loras tp_size dp_size load_balance_method gpu_id_step nnodes node_rank dist_timeout
    speculative_algorithm speculative_draft_model_path speculative_num_draft_tokens
    speculative_num_steps speculative_draft_model_revision speculative_draft_load_format
    speculative_config
    enable_deterministic_inference enable_weight_updates show_prompts
    share_cache allow_remote_management disable_storage response_lifetime_hours
    host_cache_gb max_cache_gb enable_hierarchical_cache hicache_size hicache_ratio
    hicache_storage_backend idle_timeout max_memory_gb log_format enable_trace
"""


class ModelInfo(TypedDict):
    model_path: str
    tokenizer_path: str
    served_model_name: str
    weight_version: str
    model_type: str
    architectures: list[str]
    vocab_size: int
    is_generation: bool
    has_image_understanding: bool
    has_audio_understanding: bool
    preferred_sampling_params: dict[str, Any] | None
    chat_template: dict[str, Any] | None
    tool_call_parser: str | None
    reasoning_parser: str | None


class ServerInfo(TypedDict):
    """Beside every setting that is no secret. The sizes are those of one replica."""

    status: Literal["ready"]
    version: str
    max_total_num_tokens: int
    max_req_input_len: int
    last_gen_throughput: float
    internal_states: Annotated[Any, shaped(list[Load]), doc("Each also has its `replica`.")]


def server_info(core: Core, server: ServerSettings) -> dict[str, Any]:
    """A `ServerInfo`. Blocks."""
    supervisor, info, replicas = core.supervisor, core.info, core.supervisor.replicas
    settings = vars(server) | vars(core.settings)
    states = [
        msgspec.structs.asdict(load)
        | {"replica": index, "last_gen_throughput": replicas[index].client.throughput.tokens_per_s}
        for index, load in supervisor.loads().items()
    ]
    constant = [option.name for option in options() if option.rule.no_effect or option.rule.unbuilt]
    return {name: settings[name] for name in _PUBLIC_SETTINGS.split() + constant} | {
        # A weight update changes these.
        "model_path": core.checkpoint[0],
        "load_format": core.checkpoint[1],
        "served_model_name": core.adapters.base_name,
        "weight_version": supervisor.weight_version,
        # These give what the worker chose, rather than "auto".
        "context_length": info.context_length,
        "max_running_requests": info.max_running_requests,
        "dtype": info.dtype,
        "device": info.device.partition(":")[0],
        "device_name": info.device_name,
        "attention_backend": info.attention_backend,
        "sampling_backend": info.sampling_backend,
        "draft_head": info.draft_head,
        "cuda_graphs": info.cuda_graphs,
        "overlap": info.overlap,
        "custom_logit_processors": info.logit_processors,  # their names, and not their files
        "status": "ready",
        "version": __version__,
        "max_total_num_tokens": min(each.info.max_total_tokens for each in replicas),
        "max_req_input_len": info.max_request_tokens - 1,
        "last_gen_throughput": supervisor.tokens_per_s,
        "internal_states": states,
    }


def model_info(core: Core) -> ModelInfo:
    settings, info, template = core.settings, core.info, core.chat_template
    return {
        "model_path": core.checkpoint[0],
        "tokenizer_path": settings.tokenizer_path,
        "served_model_name": core.adapters.base_name,
        "weight_version": core.supervisor.weight_version,
        "model_type": info.model_type,
        "architectures": [info.architecture],
        "vocab_size": info.vocab_size,
        "is_generation": info.task == "generate",
        "has_image_understanding": core.media is not None,
        "has_audio_understanding": False,
        "preferred_sampling_params": settings.preferred_sampling_params,
        "chat_template": template.published() if template else None,
        "tool_call_parser": template.tool_call_parser if template else None,
        "reasoning_parser": template.reasoning_parser if template else None,
    }

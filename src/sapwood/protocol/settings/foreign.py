"""SGLang's settings that do nothing here. They parse, so that its command lines carry over."""

from dataclasses import dataclass
from typing import Any

from sapwood.protocol.settings.option import setting

_SHARDS = "splits a model by tensors only"  # completes "this version of Sapwood ..."

_COLLECTIVES = "Ranks talk through NCCL or gloo, and split every layer by tensors."
_CHAINS = "A draft is a chain, whose length adapts up to `--speculative-num-draft-tokens`."
_AS_THE_MODEL = "Drafts run on the model's own kernels."
_DRAFT_WEIGHTS = "A head is quantised with the model, and a draft model as its checkpoint is."
_NGRAMS = "N-grams are the longest matches in the request and in the prefix cache."
_EXACT = "A draft is accepted only if it equals the model's own sample."
_OWN_TILES = "The kernels choose their own tiles and precision."
_DENSE = "Attention reads every token."
_NO_DUMPS = "No tensors are written."
_TIERS = "The host takes what is evicted, the stores all, and a load is made if it saves time."


def _unbuilt(default: Any, lack: str, *aliases: str) -> Any:
    return setting(default, lack, aliases=aliases, unbuilt=True)


def _knob(default: Any, reason: str, *aliases: str) -> Any:
    return setting(default, reason, aliases=aliases, no_effect=True)


@dataclass(init=False, repr=False)
class UnbuiltFlags:
    """Features that Sapwood lacks

    These take only their defaults. Any other value stops the start, and is named.
    """

    ep_size: int = _unbuilt(1, _SHARDS, "expert_parallel_size")
    pp_size: int = _unbuilt(1, _SHARDS, "pipeline_parallel_size")
    cpu_offload_gb: float = _unbuilt(0.0, "keeps all weights on the device")
    quantization_param_path: str | None = _unbuilt(None, "reads no file of KV scales")


@dataclass(init=False, repr=False)
class IdleFlags:
    """Tuning knobs without effect

    These are accepted. One that is not at its default gets a warning.
    """

    page_size: int | None = _knob(None, "The kernels choose the page size.")
    max_num_reqs: int | None = _knob(None, "`--max-running-requests` is the one cap on requests.")
    cuda_graph_bs: tuple[int, ...] = _knob(
        (), "Graph sizes follow from `--cuda-graph-max-bs`.", "cuda_graph_bs_decode"
    )
    disable_cuda_graph_padding: bool = _knob(
        False, "A step replays the smallest graph that holds it."
    )
    torch_compile_max_bs: int | None = _knob(None, "Compiling does not depend on the batch size.")
    num_continuous_decode_steps: int = _knob(1, "Planning overlaps with the step before.")
    radix_eviction_policy: str = _knob("lru", "The least recently used pages go first.")
    hicache_write_policy: str = _knob("write_through", _TIERS)
    hicache_storage_prefetch_policy: str = _knob("best_effort", _TIERS)
    hicache_io_backend: str = _knob("kernel", "The card's copy engines move whole pages.")
    hicache_mem_layout: str = _knob("layer_first", "Every tier holds the pool's own pages.")
    hicache_storage_backend_extra_config: str | None = _knob(None, "`--cache-url` says all.")
    enable_memory_saver: bool = _knob(
        False, "`Engine` can always release memory, and a server with `--enable-weight-updates`."
    )

    disable_custom_all_reduce: bool = _knob(False, _COLLECTIVES)
    enable_p2p_check: bool = _knob(False, _COLLECTIVES)
    enable_nccl_nvls: bool = _knob(False, _COLLECTIVES)
    enable_dp_attention: bool = _knob(False, _COLLECTIVES)
    enable_ep_moe: bool = _knob(False, _COLLECTIVES)
    additional_ports: tuple[int, ...] = _knob((), "The server opens one port.")
    lora_backend: str = _knob("triton", "The device's backend has its own adapter kernels.")
    speculative_eagle_topk: int = _knob(1, _CHAINS)
    speculative_token_map: str | None = _knob(
        None, "A head's or a draft model's vocabulary is its own."
    )
    speculative_attention_mode: str = _knob("prefill", _AS_THE_MODEL)
    speculative_draft_attention_backend: str | None = _knob(None, _AS_THE_MODEL)
    speculative_moe_runner_backend: str | None = _knob(None, _AS_THE_MODEL)
    speculative_draft_model_quantization: str | None = _knob(None, _DRAFT_WEIGHTS)
    speculative_adaptive: bool = _knob(False, _CHAINS)
    speculative_ngram_min_bfs_breadth: int = _knob(1, _CHAINS)
    speculative_ngram_max_bfs_breadth: int = _knob(1, _CHAINS)
    speculative_ngram_branch_length: int = _knob(18, _CHAINS, "speculative_ngram_max_trie_depth")
    speculative_ngram_min_match_window_size: int = _knob(1, _NGRAMS)
    speculative_ngram_max_match_window_size: int = _knob(12, _NGRAMS)
    speculative_ngram_match_type: str = _knob("BFS", _NGRAMS)
    speculative_ngram_capacity: int = _knob(10_000_000, _NGRAMS)
    speculative_accept_threshold_single: float = _knob(1.0, _EXACT)
    speculative_accept_threshold_acc: float = _knob(1.0, _EXACT)

    triton_attention_reduce_in_fp32: bool = _knob(False, _OWN_TILES, "attention_reduce_in_fp32")
    triton_attention_num_kv_splits: int = _knob(8, _OWN_TILES)
    disable_mla: bool = _knob(False, "Latent attention always keeps a latent KV cache.")
    enable_flashinfer_mla: bool = _knob(False, "`--attention-backend` chooses the kernels.")
    flashinfer_mla_disable_ragged: bool = _knob(False, "`--attention-backend` chooses the kernels.")
    enable_double_sparsity: bool = _knob(False, _DENSE)
    ds_channel_config_path: str | None = _knob(None, _DENSE)
    ds_heavy_channel_num: int = _knob(32, _DENSE)
    ds_heavy_token_num: int = _knob(256, _DENSE)
    ds_heavy_channel_type: str = _knob("qk", _DENSE)
    ds_sparse_decode_threshold: int = _knob(4096, _DENSE)

    efficient_weight_load: bool = _knob(False, "Weights are always quantised as they load.")
    delete_ckpt_after_loading: bool = _knob(False, "No checkpoint is ever deleted.")
    disable_disk_cache: bool = _knob(
        False, "No grammar is cached on disk.", "disable_outlines_disk_cache"
    )
    warmups: str | None = _knob(None, "The server warms up with one request of its own.")
    show_time_cost: bool = _knob(False, "`/start_profile` shows where the time goes.")
    enable_nan_detection: bool = _knob(False, "Logits are always checked.")
    debug_tensor_dump_output_folder: str | None = _knob(None, _NO_DUMPS)
    debug_tensor_dump_input_file: str | None = _knob(None, _NO_DUMPS)
    debug_tensor_dump_inject: str | None = _knob(None, _NO_DUMPS)

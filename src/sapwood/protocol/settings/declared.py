"""The settings that take effect, in the groups that the manual shows."""

from dataclasses import dataclass
from typing import Any

from sapwood.protocol.settings.option import setting

_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
_OTHER_ATTENTION_BACKENDS = (
    *("fa3", "fa4", "flashmla", "cutlass_mla", "trtllm_mla", "trtllm_mha", "flex_attention"),
    *("dual_chunk_flash_attn", "nsa", "aiter", "wave", "intel_amx", "intel_xpu", "ascend"),
)


@dataclass(init=False, repr=False)
class ModelFlags:
    """The model"""

    model_path: str = setting(
        "", "A folder, a GGUF file or a Hugging Face hub id.", unset="required", aliases=("model",)
    )
    tokenizer_path: str = setting("", "Where the tokenizer is.", unset="the model path")
    served_model_name: str = setting("", "The name that the API reports.", unset="the model path")
    tokenizer_mode: str = setting(
        "auto",
        "`slow` loads the tokenizer through transformers.",
        choices=("auto", "slow"),
        absent=("mistral",),
    )
    skip_tokenizer_init: bool = setting(False, "Load no tokenizer: token ids in, token ids out.")
    load_format: str = setting(
        "auto",
        "Which weight files to read. `dummy` draws random weights.",
        choices=("auto", "safetensors", "pt", "gguf", "dummy"),
        absent=("npcache", "layered"),
    )
    mmproj: str = setting(
        "auto",
        "A GGUF model's vision tower: a file, or `none`. `auto` looks in its repository or, if the "
        "model is named by its folder, there.",
    )
    trust_remote_code: bool = setting(False, "Never needed: code in a model folder does not run.")
    revision: str | None = setting(None, "A branch, tag or commit on the hub.", unset="main")
    download_dir: str | None = setting(None, "Where downloads go.", unset="the hub's cache")
    dtype: str = setting(
        "auto",
        "The type of weights and the KV cache, and on a GPU of activations.",
        choices=("auto", "float16", "bfloat16", "float32"),
        synonyms={"half": "float16", "float": "float32"},
    )
    context_length: int | None = setting(
        None, "The most tokens in a prompt and its output.", unset="the model's", at_least=2
    )
    json_model_override_args: str = setting("{}", "A JSON object merged into the model's config.")
    device: str = setting("auto", "Where the model runs.", choices=("auto", "cuda", "cpu"))
    base_gpu_id: int = setting(0, "The first GPU to use.", at_least=0)
    chat_template: str | None = setting(
        None, "A template's name, or a `.jinja` or `.json` file.", unset="the tokenizer's"
    )
    model_impl: str = setting(
        "auto",
        "Whose code computes the model. `auto` takes transformers' if Sapwood has none.",
        choices=("auto", "sapwood", "transformers"),
        synonyms={"sglang": "sapwood"},
    )
    is_embedding: bool = setting(False, "Serve a model that generates as one that embeds.")
    weight_version: str = setting("default", "A label for the weights, which replies carry.")
    enable_multimodal: bool = setting(False, "Never needed: a model that can see takes images.")
    video_frames: int | None = setting(
        None,
        "How many frames are taken from a video.",
        unset="the model's",
        at_least=1,
        at_most=768,
    )
    enable_mla: bool = setting(False, "Never needed: latent attention keeps a latent KV cache.")


@dataclass(init=False, repr=False)
class ServerFlags:
    """The server"""

    host: str = setting("127.0.0.1", "The address to listen on.")
    port: int = setting(30000, "0 takes any free port.", at_least=0, at_most=65535)
    ssl_certfile: str | None = setting(None, "A PEM certificate chain: serve HTTPS.", guards=True)
    ssl_keyfile: str | None = setting(None, "Its private key.", unset="in the certificate's file")
    skip_server_warmup: bool = setting(False, "Start serving without a trial request.")
    file_storage_path: str = setting(
        "sapwood_storage",
        "The folder of uploaded files, batches and stored responses. Made when first needed.",
        aliases=("file_storage_pth",),
    )
    max_storage_gb: float = setting(
        16.0,
        "The most that folder may hold: a quarter for stored responses, the rest for files.",
        above=0,
    )
    disable_storage: bool = setting(
        False, "Keep nothing on disk: no files, no batches and no stored responses."
    )
    response_lifetime_hours: float = setting(
        720.0, "Delete each stored response this long after it was made. 0: never.", at_least=0
    )
    shutdown_timeout: float = setting(
        25.0, "Seconds that requests get to finish after SIGTERM.", at_least=0
    )
    max_memory_gb: float | None = setting(
        None,
        "The most that the server's models take together on each device, in GiB.",
        unset="what is free at the start",
        above=0,
    )

    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.ssl_certfile else 'http'}://{host}:{self.port}"


@dataclass(init=False, repr=False)
class AccessFlags:
    """Access and limits"""

    api_key: tuple[str, ...] = setting(
        (),
        "The keys that clients must send. Each is a tenant, and tenants share nothing.",
        unset="`SAPWOOD_API_KEY`, or none",
        secret=True,
        guards=True,
    )
    admin_api_key: str | None = setting(
        None,
        "The key for management routes, which also sees what every tenant has stored.",
        unset="`SAPWOOD_ADMIN_API_KEY`; or a lone `--api-key` manages",
        secret=True,
        guards=True,
    )
    allow_remote_management: bool = setting(
        False, "Without any key, let other machines call the management routes."
    )
    load_dirs: tuple[str, ...] = setting(
        (),
        "The folders within which a request may have adapters or weights loaded.",
        unset="any, with `--admin-api-key` or on loopback; otherwise none",
        guards=True,
    )
    show_prompts: bool = setting(
        False, "Let an administrator read cached and recent prompts on the server's page."
    )
    allowed_origins: tuple[str, ...] = setting(
        (), "Web origins whose pages may call the server (CORS). `*` is any.", unset="none"
    )
    enable_weight_updates: bool = setting(
        False, "Let an administrator change and read the weights over HTTP."
    )
    max_body_mb: int = setting(64, "The largest request body, in MiB.", at_least=1, at_most=4096)
    max_queued_requests: int = setting(
        16384, "The most requests that wait for their turn. More get a 429.", at_least=0
    )


@dataclass(init=False, repr=False)
class MediaFlags:
    """Images and videos"""

    allowed_media_domains: tuple[str, ...] = setting(
        (), "Hosts that images and videos may be fetched from. `*` is any public one.", unset="none"
    )
    allowed_local_media_path: str | None = setting(
        None, "A folder whose images and videos requests may name.", unset="none"
    )
    max_image_pixels: int = setting(
        50_000_000, "The most pixels in an image or a video's frame, before resizing.", at_least=1
    )


@dataclass(init=False, repr=False)
class SchedulingFlags:
    """Memory and scheduling"""

    mem_fraction_static: float | None = setting(
        None,
        "The share of memory for weights and the KV cache.",
        unset="automatic",
        above=0,
        at_most=1,
    )
    max_running_requests: int | None = setting(
        None,
        "The most requests that run at once. Others wait.",
        unset="256 on a GPU, 64 on a CPU, fewer in little memory",
        at_least=1,
        at_most=4096,
    )
    max_total_tokens: int | None = setting(
        None, "The size of the KV cache, in tokens.", unset="automatic", at_least=1
    )
    chunked_prefill_size: int | None = setting(
        None,
        "A step's token budget, shared by prompts and outputs. 0 or less: `--max-prefill-tokens`.",
        unset="automatic",
    )
    max_prefill_tokens: int = setting(
        16384, "A cap on a step's token budget, and on a prompt that cannot be chunked.", at_least=1
    )
    enable_mixed_chunk: bool = setting(False, "Never needed: prompts and outputs share steps.")
    schedule_policy: str = setting(
        "lpm",
        "Which of a tenant's requests runs next: one that the cache helps, or the oldest.",
        aliases=("schedule_heuristic",),
        choices=("lpm", "fcfs"),
        absent=("random", "dfs-weight"),
    )
    schedule_conservativeness: float = setting(
        1.0, "Spare pages kept for each running request before another is admitted.", at_least=0
    )
    enable_priority_scheduling: bool = setting(False, "Honour a request's `priority`.")
    share_cache: bool = setting(
        False, "Let tenants share cached prefixes, and so find out about each other's prompts."
    )
    idle_timeout: float | None = setting(
        None,
        "Seconds without a request after which a server unloads the model. 0: never.",
        unset="1,800 for each of several models, and never for one",
        at_least=0,
    )
    watchdog_timeout: float = setting(
        300.0, "Seconds without a sign of life after which the worker is replaced.", above=0
    )


@dataclass(init=False, repr=False)
class RequestFlags:
    """Requests and replies"""

    stream_interval: int = setting(1, "The fewest tokens in a streamed event.", at_least=1)
    incremental_streaming_output: bool = setting(
        False,
        "Native streams carry only what is new, rather than all so far.",
        aliases=("stream_output",),
    )
    random_seed: int | None = setting(
        None,
        "Seeds the requests that bring no seed.",
        unset="random",
        at_least=-(2**63),
        at_most=2**63 - 1,
    )
    enable_cache_report: bool = setting(False, "Report cached tokens in OpenAI-style `usage`.")
    allow_auto_truncate: bool = setting(
        False, "Cut a request that is too long, rather than refuse it."
    )
    sampling_defaults: str = setting(
        "model",
        "Whose sampling defaults apply: those of the model's generation config, or OpenAI's.",
        choices=("model", "openai"),
    )
    preferred_sampling_params: dict[str, Any] | None = setting(  # noqa: RUF009
        None, "Sampling parameters for requests that leave them out."
    )
    default_chat_template_kwargs: dict[str, Any] | None = setting(  # noqa: RUF009
        None, "Variables for the chat template. A request's own replace them one by one."
    )
    tool_call_parser: str | None = setting(
        None,
        "The format of the model's tool calls, `auto` or `none`.",
        unset="from the chat template",
    )
    reasoning_parser: str | None = setting(
        None,
        "The format of the model's reasoning, `auto` or `none`.",
        unset="from the chat template",
    )
    grammar_backend: str = setting(
        "llguidance",
        "What enforces regexes, schemas and grammars.",
        choices=("llguidance",),
        absent=("xgrammar", "outlines"),
    )
    constrained_json_whitespace_pattern: str | None = setting(
        None, "A regex for the gaps between the tokens of constrained JSON."
    )
    disable_regex_jump_forward: bool = setting(
        False, "Generate the text that a constraint forces one token at a time."
    )
    enable_custom_logit_processor: bool = setting(False, "Offer the built-in logit processors.")
    custom_logit_processors: tuple[str, ...] = setting(
        (),
        "Others to offer: `module:Class` or `file.py:Class`, after `name=` if wanted.",
        unset="none",
    )
    enable_return_hidden_states: bool = setting(False, "Let requests ask for hidden states.")


@dataclass(init=False, repr=False)
class LogFlags:
    """Logs"""

    log_level: str = setting(
        "info",
        "The least severe messages shown.",
        choices=_LOG_LEVELS,
        synonyms={"warn": "warning"},
    )
    log_format: str = setting(
        "text", "With `json`, each line of the log is one object.", choices=("text", "json")
    )
    decode_log_interval: int = setting(
        40, "The fewest steps between throughput lines, which are also 5 s apart.", at_least=1
    )


@dataclass(init=False, repr=False)
class WatchingFlags:
    """Request logs, metrics and traces"""

    log_level_http: str | None = setting(
        None,
        "The same for the HTTP server. At `info` it logs a line for each request.",
        unset="`--log-level`",
        choices=_LOG_LEVELS,
        synonyms={"warn": "warning"},
    )
    log_requests: bool = setting(False, "Log each request as it arrives and as it ends.")
    log_requests_level: int = setting(
        0,
        "What such a line holds. 0: sizes and parameters. 1: also the text, clipped. 2 and 3: all.",
        at_least=0,
        at_most=3,
    )
    enable_metrics: bool = setting(False, "Serve Prometheus metrics at `/metrics`.")
    enable_trace: bool = setting(False, "Send OpenTelemetry traces. It needs `sapwood[tracing]`.")
    otlp_traces_endpoint: str | None = setting(
        None,
        "Their collector, as `host:port` or a URL. It implies `--enable-trace`.",
        unset="OpenTelemetry's variables, or `localhost:4317`",
    )
    profile_dir: str | None = setting(
        None, "The folder in which `/stop_profile` writes traces.", unset="none are written"
    )

    @property
    def has_traces(self) -> bool:
        return self.enable_trace or bool(self.otlp_traces_endpoint)


@dataclass(init=False, repr=False)
class KernelFlags:
    """Kernels and fast paths"""

    attention_backend: str | None = setting(
        None,
        "Which attention kernels run.",
        unset="the best for the device",
        choices=("triton", "torch_native", "flashinfer"),
        absent=_OTHER_ATTENTION_BACKENDS,
    )
    sampling_backend: str | None = setting(
        None,
        "Which sampling kernels run.",
        unset="the best for the device",
        choices=("triton", "pytorch", "flashinfer"),
    )
    disable_flashinfer: bool = setting(False, "Old spelling of `--attention-backend triton`.")
    disable_flashinfer_sampling: bool = setting(
        False, "Old spelling of `--sampling-backend pytorch`."
    )
    disable_radix_cache: bool = setting(False, "Never reuse a prefix.")
    disable_tree_attention: bool = setting(
        False, "Read shared pages once for each sequence, rather than once for each step."
    )
    disable_overlap_schedule: bool = setting(
        False, "Plan a step only after the one before it has finished."
    )
    disable_cuda_graph: bool = setting(False, "Launch kernels one by one.")
    cuda_graph_max_bs: int | None = setting(
        None,
        "The most tokens in a step that replays a CUDA graph.",
        unset="automatic",
        aliases=("cuda_graph_max_bs_decode",),
        at_least=1,
    )
    enable_torch_compile: bool = setting(False, "Use `torch.compile`.")

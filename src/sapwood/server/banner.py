"""What a server prints once it has started: what it runs on, and a request to paste."""

import json
import logging
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sapwood.engine.core import Core
from sapwood.protocol.blocks import KEPT_TYPES
from sapwood.protocol.footprint import purpose_of
from sapwood.protocol.logs import FIELDS
from sapwood.protocol.messages import WorkerInfo
from sapwood.protocol.settings import ServerSettings
from sapwood.server.catalog.catalog import Catalog
from sapwood.server.catalog.shares import fit

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)  # the banner shows whatever --log-level says

_GIB = 1 << 30


def show_banner(server: ServerSettings, catalog: Catalog, elapsed_s: float) -> None:
    core = catalog.cores[0] if catalog.is_lone else None
    request = _request(core) if core else ("/v1/models", None)
    lines = [
        *(_loaded(core) if core else _offered(catalog)),
        f"Storage   {_storage(server)}",
        f"Page      {server.url()}/",
        f"Try       {_curl_command(server, *request)}",
    ]
    ready = f"Ready at {server.url()} after {elapsed_s:.1f} s"
    if server.log_format == "json":
        logger.info("%s", ready, extra={FIELDS: {"url": server.url(), "banner": lines}})
    else:
        print("\n".join([*lines, ready]), flush=True)


def _offered(catalog: Catalog) -> Iterator[str]:
    for model in catalog.models:
        about = f"failed: {model.failure}"
        if model.outline and model.footprint and model.share:
            size = f"{model.share.own_bytes * len(model.footprint.devices) / _GIB:.1f} GiB"
            parts = model.outline.purpose, model.outline.quantization, f"in {size}"
            about = ", ".join(filter(None, parts))
        yield f"Model     {model.name} ({about})"
    capacity = catalog.residency.capacity
    claims = [
        (x.footprint.devices, x.share.own_bytes) for x in catalog.models if x.footprint and x.share
    ]
    sizes = ", ".join(f"{size / _GIB:.1f} GiB of {device}" for device, size in capacity.items())
    company = "all fit at once" if fit(claims, capacity) else "some take turns"
    yield f"Memory    {sizes}: each model loads on first use, and {company}"


def _loaded(core: Core) -> list[str]:
    info, settings = core.info, core.settings
    backend = f"{info.attention_backend} attention, {info.sampling_backend} sampling"
    backend += ", CUDA graphs" * info.cuda_graphs + ", overlap" * info.overlap
    ranks = f", {settings.tp_size} ranks" * (settings.tp_size > 1)
    replicas = f"Replicas  {settings.dp_size} like this, {settings.load_balance_method}"
    cache = f"{info.max_total_tokens:,} tokens, {info.max_request_tokens:,} a request"
    cache += f", in {settings.kv_cache_dtype}" * settings.kv_cache_dtype.startswith("fp8")
    task, tiers = f"Task      {_task(info)}", _tiers(core)
    return [
        f"Model     {settings.served_model_name} ({info.architecture}, {info.dtype})",
        *[f"Weights   {_weights(info)}"] * bool(info.quantization),
        f"Device    {info.device} ({info.device_name}){ranks}",
        f"Backend   {backend}",
        *[task] * (info.task != "generate" or bool(info.recipe.answer_ids)),
        f"KV cache  {'none' if info.is_encoder else cache}",
        *[f"Tiers     {', '.join(tiers)}"] * bool(tiers),
        *[f"Drafts    {_drafts(core)}"] * (info.task == "generate"),
        *[replicas] * (settings.dp_size > 1),
    ]


def _weights(info: WorkerInfo) -> str:
    if not info.block_types:
        return info.quantization
    types = f"GGUF {', '.join(info.block_types)}"
    if not info.keeps_blocks:
        return f"{types}, widened to {info.dtype}: PyTorch has no kernels for them"
    widened = [name for name in info.block_types if name not in KEPT_TYPES]
    return f"{types}; {', '.join(widened)} widened to 8 bits" if widened else types


def _tiers(core: Core) -> list[str]:
    """Without the server's URL, which may hold a password."""
    settings, num_tokens = core.settings, core.info.max_host_tokens
    folder = Path(settings.cache_dir or "").expanduser().absolute()
    return [
        *[f"up to {num_tokens:,} tokens in host memory"] * bool(num_tokens),
        *[f"{settings.max_cache_gb:g} GiB in {folder}"] * bool(settings.cache_dir),
        *["a Valkey or Redis server"] * bool(settings.cache_url),
    ]


def _drafts(core: Core) -> str:
    path, kind = core.settings.speculative_draft_model_path, core.info.draft_head
    if core.settings.speculative_algorithm == "none":
        return "none"
    if kind:
        return f"n-grams, and the {kind} head of {path or 'the model'}"
    return f"n-grams, and the model {path}" if path else "n-grams"


def _task(info: WorkerInfo) -> str:
    pooling = info.recipe.pooling
    longest = info.recipe.longest(info.max_request_tokens)
    task = "rerank" if _reranks(info) else f"classify into {len(info.labels)} labels"
    if info.task == "embed":
        width = pooling.width(info.hidden_size)
        task = f"embed in {width} dimensions, {' and '.join(pooling.modes)} pooling"
    return f"{task}, up to {longest:,} tokens an input"


def _reranks(info: WorkerInfo) -> bool:
    return purpose_of(info.task, info.labels, info.recipe) == "rerank"


def _storage(settings: ServerSettings) -> str:
    if settings.disable_storage:
        return "none: no prompt is kept on disk"
    hours = settings.response_lifetime_hours
    until = f" for {hours:g} h" if hours else ""
    folder = Path(settings.file_storage_path).expanduser().absolute()
    return f"prompts are kept in {folder}: those of Responses{until}, and files and batches"


def _curl_command(server: ServerSettings, path: str, body: dict[str, Any] | None) -> str:
    """On one line. Where a key is needed it has the word KEY, since this goes to a log."""
    words = ["curl", server.url() + path, *["-H", "Content-Type: application/json"] * bool(body)]
    if server.api_key:
        words += ["-H", "Authorization: Bearer KEY"]
    return shlex.join([*words, "-d", json.dumps(body)] if body else words)


def _request(core: Core) -> tuple[str, dict[str, Any]]:
    prompt = {"text": "Oaks grow"} if core.tokenizer else {"input_ids": [1, 2, 3]}
    if core.tokenizer and _reranks(core.info):
        return "/rerank", {"query": "Which has acorns?", "documents": ["An oak.", "An owl."]}
    if core.tokenizer and core.info.task != "generate":
        return "/v1/embeddings" if core.info.task == "embed" else "/v1/classify", {"input": "Oaks"}
    if core.info.task != "generate":
        return "/encode", prompt
    if core.tokenizer and core.chat_template:
        messages = [{"role": "user", "content": "Name a tree."}]
        return "/v1/chat/completions", {"messages": messages, "max_tokens": 32}
    return "/generate", prompt | {"sampling_params": {"max_new_tokens": 32}}

"""Chooses the kernels for a device, as the settings ask and as far as the machine allows."""

import logging
import os
import shutil
import sysconfig
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from sapwood.kernels.cpu import extension
from sapwood.kernels.cpu.threads import count_threads
from sapwood.kernels.interface import (
    AttentionBackend,
    Heads,
    Ops,
    Sample,
    SampleUploaded,
    StepLimits,
)
from sapwood.kernels.packed import PackedBackend
from sapwood.kernels.recurrence import RecurrentBackend
from sapwood.kernels.reference import invariant as by_token
from sapwood.kernels.reference import sampling
from sapwood.kernels.reference.attention import ReferenceAttention
from sapwood.kernels.reference.ops import CompiledOps, ReferenceOps
from sapwood.kernels.reference.packed import ReferencePacked
from sapwood.kernels.reference.recurrence import ReferenceRecurrence
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

if TYPE_CHECKING:
    from sapwood.kernels.cpu._native import Kernels
    from sapwood.kernels.cuda.launch import Launcher

logger = logging.getLogger(__name__)

_OWN = "using Sapwood's own kernels"
# The CPU's levels that multiply these types faster than float32.
_BFLOAT16_LEVELS = "avx512", "amx"
_INT16_LEVELS = "avx2", "avx512bw", *_BFLOAT16_LEVELS


@dataclass(frozen=True)
class Backend:
    page_size: int
    ops: Ops
    attention: Callable[[Heads, StepLimits, int | None], AttentionBackend]  # the last is a window
    attention_name: str
    sample: Sample
    sampling_name: str
    # Inside this context the kernels compile, all at once, and do not run.
    preparing: Callable[[], AbstractContextManager[None]] | None = None
    # `sample` for draws that are on the device already, as int32 [draws, fields]: it never waits.
    sample_uploaded: SampleUploaded | None = None
    # Its second argument is `CacheShape.state_pages`.
    recurrence: Callable[[StepLimits, int], RecurrentBackend] = lambda *_: ReferenceRecurrence()
    packed: Callable[[StepLimits], PackedBackend] = lambda _: ReferencePacked()
    int16: bool = False  # whether plain matrices and their inputs are rounded to 16-bit integers
    max_grouped_tokens: int | None = None  # if longer chunks than usual gain from prefix groups


def choose_backend(
    settings: ModelSettings,
    shapes: Collection[Heads],
    device: torch.device,
    dtype: torch.dtype,
    is_encoder: bool = False,
    is_quantized: bool = False,
) -> Backend:
    """`shapes` are those of the model's attention."""
    _check_combinations(settings, device)
    invariant = settings.enable_deterministic_inference
    reference = backend = reference_backend(device, invariant)
    if device.type == "cuda":
        _check_triton(device)
        from sapwood.kernels.cuda.launch import Card, Launcher

        launch, fp8_cache = Launcher(Card.of(device)), settings.kv_cache_dtype.startswith("fp8")
        backend = triton_backend(launch, device, dtype, invariant, fp8_cache)
    elif uses_cpu_kernels(settings):
        from sapwood.kernels.cpu._native import MAX_HEAD_SIZE, Kernels, levels

        if (size := max((heads.size for heads in shapes), default=0)) > MAX_HEAD_SIZE:
            raise StartupError(
                f"head_dim is {size}, and the CPU kernels take at most {MAX_HEAD_SIZE}: "
                "use --attention-backend torch_native"
            )
        # PyTorch is left with small jobs, after each of which its threads would spin on our cores.
        torch.set_num_threads(1)
        # An encoder does nothing but large products. As on a GPU, they have 16 bits by default.
        level = levels()[-1]
        is_open = is_encoder and settings.dtype == "auto" and settings.scheme is None
        has_own_products = dtype == torch.bfloat16 and level in _BFLOAT16_LEVELS
        backend = cpu_backend(
            Kernels(level, count_threads()),
            int16=is_open and level in _INT16_LEVELS and not has_own_products,
            rounds_weights=is_quantized,
            deterministic=settings.enable_deterministic_inference,
        )
    else:
        torch.set_num_threads(min(torch.get_num_threads(), count_threads()))
        if not _asks_for_pytorch(settings):
            logger.warning(
                "The CPU kernels are not built, so the slower PyTorch backend is in use: %s",
                extension.HOW_TO_BUILD,
            )

    attention = _usable("--attention-backend", settings.attention_backend, device)
    if attention == "torch_native":
        backend = replace(
            backend,
            attention=reference.attention,
            packed=reference.packed,
            attention_name=attention,
        )
    elif attention == "flashinfer" and is_encoder:
        logger.warning(
            "--attention-backend flashinfer reads a cache, which an encoder lacks: %s", _OWN
        )
    elif device.type == "cuda" and any(
        heads.latent and (heads.latent > 512 or heads.stored_sizes[0] > 64) for heads in shapes
    ):
        raise StartupError(
            "the GPU kernels take a kv_lora_rank of at most 512 and a qk_rope_head_dim of at most "
            "64: use --attention-backend torch_native"
        )
    elif attention == "flashinfer":
        if dtype == torch.float32 or any(x.size not in (64, 128, 256) or x.latent for x in shapes):
            raise StartupError(
                "--attention-backend flashinfer needs a 16-bit --dtype and heads of size 64, 128 "
                "or 256, without latent attention: leave the flag out"
            )
        from sapwood.kernels.flashinfer import FlashInferAttention

        backend = replace(
            backend,
            attention=lambda heads, _, window: FlashInferAttention(heads, device, window),
            attention_name=attention,
        )

    sampler = _usable("--sampling-backend", settings.sampling_backend, device)
    if sampler == "pytorch":
        backend = replace(backend, sample=reference.sample, sampling_name=sampler)
    elif sampler == "flashinfer":
        from sapwood.kernels.flashinfer import sample

        backend = replace(backend, sample=sample, sampling_name=sampler)

    if settings.enable_torch_compile:
        backend = replace(backend, ops=CompiledOps(backend.ops))
    return backend


def uses_cpu_kernels(settings: ModelSettings) -> bool:
    """Whether a model on the CPU would run on the C++ extension."""
    return extension.is_built() and not _asks_for_pytorch(settings)


def keeps_blocks(settings: ModelSettings, device: torch.device) -> bool:
    """Whether kernels would read a GGUF file's blocks, rather than plain matrices."""
    return (
        not settings.enable_torch_compile if device.type == "cuda" else uses_cpu_kernels(settings)
    )


def reference_backend(device: torch.device, invariant: bool = False) -> Backend:
    """An `invariant` backend gives a token the same bits whatever else its step holds."""

    def attention(_: Heads, __: StepLimits, window: int | None) -> ReferenceAttention:
        return ReferenceAttention(device, window, invariant)

    ops = by_token.InvariantOps() if invariant else ReferenceOps()
    sample = by_token.sample if invariant else sampling.sample
    return Backend(16, ops, attention, "torch_native", sample, "pytorch")


def cpu_backend(
    kernels: "Kernels",
    *,
    rounds_weights: bool = False,
    deterministic: bool = False,
    int16: bool = False,
) -> Backend:
    from sapwood.kernels.cpu._native import PAGE_SIZE
    from sapwood.kernels.cpu.attention import CpuAttention
    from sapwood.kernels.cpu.ops import CpuOps
    from sapwood.kernels.cpu.packed import CpuPacked
    from sapwood.kernels.cpu.recurrence import CpuRecurrence
    from sapwood.kernels.cpu.sampling import CpuSample
    from sapwood.kernels.cpu.tiles import MAX_READERS

    def attention(heads: Heads, _: StepLimits, window: int | None) -> CpuAttention:
        return CpuAttention(
            kernels, heads, window, rounds_weights=rounds_weights, deterministic=deterministic
        )

    name = f"cpu_{kernels.level}"
    return Backend(
        page_size=PAGE_SIZE,
        ops=CpuOps(kernels, int16=int16),
        attention=attention,
        attention_name=name,
        sample=CpuSample(kernels),
        sampling_name=name,
        recurrence=lambda *_: CpuRecurrence(kernels),
        packed=lambda _: CpuPacked(kernels),
        int16=int16,
        # Keys and values are rounded once for all the tokens that read them together.
        max_grouped_tokens=MAX_READERS // 2 if rounds_weights else None,
    )


def triton_backend(
    launch: "Launcher",
    device: torch.device,
    dtype: torch.dtype,
    invariant: bool = False,
    fp8_cache: bool = False,
) -> Backend:
    from sapwood.kernels.cuda.attention import TritonAttention
    from sapwood.kernels.cuda.latent import TritonLatentAttention
    from sapwood.kernels.cuda.ops import TritonOps
    from sapwood.kernels.cuda.packed import TritonPacked
    from sapwood.kernels.cuda.recurrent.backend import TritonRecurrence
    from sapwood.kernels.cuda.sampling import TritonSample

    def attention(heads: Heads, limits: StepLimits, window: int | None) -> TritonAttention:
        kind = TritonLatentAttention if heads.latent else TritonAttention
        return kind(launch, heads, dtype, device, limits, window, invariant, fp8_cache)

    return Backend(
        page_size=64,
        ops=TritonOps(launch, invariant),
        attention=attention,
        attention_name="triton",
        sample=TritonSample(launch),
        sample_uploaded=TritonSample(launch).uploaded,
        sampling_name="triton",
        preparing=launch.preparing,
        packed=lambda limits: TritonPacked(launch, device, limits),
        recurrence=lambda limits, state_pages: TritonRecurrence(
            launch, dtype, device, limits, state_pages, invariant
        ),
    )


def _asks_for_pytorch(settings: ModelSettings) -> str | None:
    """The flag, if any. On a CPU it moves the whole layer, whose kernels share their layouts."""
    if settings.attention_backend == "torch_native":
        return "--attention-backend torch_native"
    return "--enable-torch-compile" if settings.enable_torch_compile else None


def _check_combinations(settings: ModelSettings, device: torch.device) -> None:
    on_gpu, cache = device.type == "cuda", f"--kv-cache-dtype {settings.kv_cache_dtype}"
    if settings.enable_deterministic_inference:
        varying = {
            "--enable-torch-compile": settings.enable_torch_compile,
            "--attention-backend flashinfer": on_gpu and settings.attention_backend == "flashinfer",
            "--sampling-backend flashinfer": on_gpu and settings.sampling_backend == "flashinfer",
        }
        if flag := next((flag for flag, is_given in varying.items() if is_given), None):
            raise StartupError(
                f"{flag} rounds by the batch, which --enable-deterministic-inference forbids: "
                "drop one"
            )
    if on_gpu and settings.kv_cache_dtype != "auto" and settings.attention_backend == "flashinfer":
        raise StartupError(f"{cache} does not go with --attention-backend flashinfer: drop one")
    is_e4m3 = settings.kv_cache_dtype == "fp8_e4m3"
    if on_gpu and is_e4m3 and torch.cuda.get_device_capability(device) < (8, 9):
        name = torch.cuda.get_device_name(device)
        raise StartupError(f"{cache} needs sm_89 or later, which {name} is not: use fp8_e5m2")


def _usable(flag: str, name: str | None, device: torch.device) -> str | None:
    """The backend asked for, or None, with a warning, if it cannot run here."""
    if name in ("triton", "flashinfer") and device.type != "cuda":
        problem = "needs a GPU"
    elif name == "flashinfer" and find_spec("flashinfer") is None:
        problem = "is not installed (pip install flashinfer-python)"
    else:
        return name
    logger.warning("%s %s %s: %s", flag, name, problem, _OWN)
    return None


def _check_triton(device: torch.device) -> None:
    if torch.cuda.get_device_capability(device) < (8, 0):
        name = torch.cuda.get_device_name(device)
        raise StartupError(f"{name} is older than sm_80, which Sapwood needs: use --device cpu")
    if find_spec("triton") is None:
        raise StartupError("the GPU kernels need Triton: pip install triton")
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise StartupError("Triton needs a C compiler to launch GPU kernels: install gcc")
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        raise StartupError("Triton needs Python.h to launch GPU kernels: install python3-dev")

"""Finds the head that the settings ask for, checks its tensors, and builds it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sapwood.kernels.interface import Norm, Quantized
from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config import ModelConfig
from sapwood.models.decoder import Decoder
from sapwood.models.draft_head import (
    OWN_EMBEDDING,
    OWN_PROJECTION,
    Borrowed,
    DraftHead,
    Eagle3Head,
    MtpHead,
)
from sapwood.models.draft_head_spec import DraftHeadSpec
from sapwood.models.heads.eagle3 import arrange_eagle3, eagle3_spec, is_eagle3, read_token_ids
from sapwood.models.heads.mtp import arrange_mtp, holds_mtp, mtp_pattern, mtp_spec
from sapwood.models.heads.rounding import WEIGHT_ONLY, fastest_scheme, is_rounded, rounded_copy
from sapwood.models.linear import Linear
from sapwood.models.loader import check_stored, random_source, stored_source
from sapwood.models.quantized.cache import by_layer, take_cache_scales
from sapwood.models.quantized.config import HEAD_MODULE
from sapwood.models.quantized.encoded import Encoded, Stored, drop_blank_biases
from sapwood.models.quantized.scheme import Scheme, round_matrix
from sapwood.models.quantizer import ALWAYS_PLAIN, Quantizer
from sapwood.models.shard import Shard
from sapwood.models.weights import Weights
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

_KINDS = {"MTP": MtpHead, "EAGLE-3": Eagle3Head}
_META = torch.device("meta")
_COMPARED_ROWS = 1024
_NO_HEAD = (
    "is no EAGLE-3 head, nor this model's MTP head, and other kinds of heads are not supported. "
    "If it is a small model, give --speculative-algorithm STANDALONE"
)


class StoredHead(NamedTuple):
    spec: DraftHeadSpec  # with what the tensors add to it
    tensors: Stored | None  # exactly those that it holds, unread. None for random ones.
    token_ids: Tensor | None
    quantizer: Quantizer


def find_head(settings: ModelSettings, target: ModelConfig) -> DraftHeadSpec | None:
    """By the configs alone. The model's checkpoint may yet turn out to lack it."""
    path, family = settings.speculative_draft_model_path, target.family
    if not (settings.needs_draft_head or settings.speculative_algorithm == "auto"):
        return None
    if settings.needs_draft_head and (target.task != "generate" or family.is_foreign):
        raise StartupError(
            "--speculative-algorithm: a draft head needs a model that generates, of one of "
            "Sapwood's own families: leave the --speculative flags out"
        )
    if path in (None, settings.model_path):
        if target.task == "generate" and family.num_mtp_layers():
            return mtp_spec(target, Checkpoint.of(settings))
        _refuse_if_needed(settings)
        return None
    checkpoint = Checkpoint.of(settings, path)
    with _naming_the_flag(settings):
        raw, _ = checkpoint.configs()
        if is_eagle3(raw):
            return eagle3_spec(target, checkpoint, raw)
        if holds_mtp(target, checkpoint, raw):
            quantization = raw.get("quantization_config") or {}
            return mtp_spec(replace(target, quantization_config=quantization), checkpoint)
        raise StartupError(f"{path} {_NO_HEAD}")


def read_head(
    spec: DraftHeadSpec, settings: ModelSettings, device: torch.device, dtype: torch.dtype
) -> StoredHead | None:
    """None if the model's checkpoint was published without it."""
    with _naming_the_flag(settings):
        quantizer = Quantizer(spec.config, Scheme.named(settings.scheme or ""), device, dtype)
        if spec.checkpoint.load_format == "dummy":
            is_whole = spec.num_logits == spec.config.vocab_size
            token_ids = None if is_whole else torch.arange(spec.num_logits, dtype=torch.int32)
            return StoredHead(spec, None, token_ids, quantizer)
        head = (read_mtp if spec.kind == "MTP" else _read_eagle3)(spec, settings, quantizer)
        if head.tensors:
            holders = outline_head(head.spec).weights.holders
            shapes = {name: torch.Size(held[0][1].shape) for name, held in holders.items()}
            drop_blank_biases(head.tensors, shapes)
            check_stored(head.tensors, shapes)
            return head
    _refuse_if_needed(settings)
    return None


def load_head(head: StoredHead, model: Decoder) -> DraftHead:
    spec, theirs, config = head.spec, model.weights, model.config
    scheme = fastest_scheme(theirs.device)
    if head.tensors is None:
        fill, quantize = random_source(theirs.device, head.quantizer)
    else:
        fill, quantize = stored_source(head.tensors, head.quantizer)

    def hold(linear: Linear, read: Callable[[], Tensor]) -> Tensor | Quantized:
        weight: Tensor | Quantized = quantize(linear, read) if quantize else read()
        if isinstance(weight, Tensor) and is_rounded(spec, linear, scheme):
            return round_matrix(weight, scheme)
        return weight

    weights = Weights(theirs.ops, theirs.device, theirs.dtype, fill, hold, theirs.shard)
    projection = model.head
    if projection and spec.is_rounded and not spec.has_projection:
        projection = rounded_copy(projection, scheme, weights)
    (rope,) = spec.config.ropes
    if rope in config.ropes:
        rotate = model.rotates[config.ropes.index(rope)]
    else:
        rotate = rope.prepare(config.context_length, theirs.device)
    assert model.norm is not None  # only an encoder lacks it
    borrowed = Borrowed(model.embedding, projection, model.norm, config.spec.residual_scale)
    built = _KINDS[spec.kind](spec, weights, rotate, borrowed)
    weights.finish()
    if head.token_ids is not None:
        built.token_ids = head.token_ids.to(theirs.device)
    return built


def outline_head(spec: DraftHeadSpec, shard: Shard | None = None) -> DraftHead:
    """On the meta device, where it allocates nothing."""
    weights = Weights(ReferenceOps(), _META, torch.float32, lambda *_: None, shard=shard)
    borrowed = Borrowed(None, None, Norm(torch.empty(0), 0.0), 1.0)
    return _KINDS[spec.kind](spec, weights, None, borrowed)


def head_bytes(head: StoredHead, dtype: torch.dtype) -> int:
    """A bound on its weights on any rank and device."""
    spec, shard, total = head.spec, Shard(0, head.spec.config.num_ranks), 0
    is_plain = head.quantizer.scheme_named(HEAD_MODULE, "head") is None
    if spec.is_rounded and not spec.has_projection and is_plain:
        total = len(shard.cut_vocabulary(spec.num_logits)) * WEIGHT_ONLY.row_bytes(spec.tap_width)
    for linear in outline_head(spec, shard).weights.linears:
        is_narrow = is_rounded(spec, linear, WEIGHT_ONLY)
        scheme = _scheme_of(head, linear) or (WEIGHT_ONLY if is_narrow else None)
        for rows, inputs in (part.held_shape for part in linear.parts):
            total += rows * (scheme.row_bytes(inputs) if scheme else inputs * dtype.itemsize)
    return total


def _scheme_of(head: StoredHead, linear: Linear) -> Scheme | None:
    """Quantisers often leave a head plain, and do not say so."""
    if head.tensors is None or head.quantizer.description.method is None:
        return head.quantizer.scheme_of(linear)
    sources = [head.tensors[part.name] for part in linear.parts]
    schemes = {each.layout.scheme if isinstance(each, Encoded) else None for each in sources}
    return schemes.pop() if len(schemes) == 1 and linear.kind not in ALWAYS_PLAIN else None


def read_mtp(spec: DraftHeadSpec, settings: ModelSettings, quantizer: Quantizer) -> StoredHead:
    """Whatever tensors of it there are, unchecked."""
    checkpoint, pattern = spec.checkpoint, mtp_pattern(spec.index)
    tensors = checkpoint.tensors(pattern.match)
    if not tensors and checkpoint.name != settings.model_path:  # exported alone, it is layer 0
        pattern = mtp_pattern(0)
        tensors = checkpoint.tensors(pattern.match)
        if not any(".eh_proj." in name for name in tensors):
            raise StartupError(f"{checkpoint.name} {_NO_HEAD}")
    scales = take_cache_scales(tensors)
    if settings.kv_cache_dtype.startswith("fp8"):
        scaled = replace(spec.config, cache_scales=by_layer(scales, spec.config.attention_layers))
        spec = replace(spec, config=scaled)
    stored = arrange_mtp(quantizer.gather(tensors), pattern, spec.index)
    return StoredHead(spec, stored, None, quantizer)


def _read_eagle3(spec: DraftHeadSpec, settings: ModelSettings, quantizer: Quantizer) -> StoredHead:
    tensors = spec.checkpoint.tensors()
    take_cache_scales(tensors)
    stored = arrange_eagle3(quantizer.gather(tensors), spec)
    token_ids = read_token_ids(stored.pop("d2t", None), spec)
    if not spec.has_embedding and _is_the_models(stored.get(OWN_EMBEDDING), settings):
        del stored[OWN_EMBEDDING]
    has_norms = f"model.layers.{spec.index}.self_attn.q_norm.weight" in stored
    spec = replace(
        spec,
        config=replace(spec.config, spec=spec.config.spec._replace(head_norms=has_norms)),
        has_embedding=spec.has_embedding or OWN_EMBEDDING in stored,
        has_projection=spec.has_projection or OWN_PROJECTION in stored,
    )
    return StoredHead(spec, stored, token_ids, quantizer)


def _is_the_models(table: Tensor | Encoded | None, settings: ModelSettings) -> bool:
    """Most heads carry a copy, perhaps in another dtype. Training would have moved most rows."""
    if not isinstance(table, Tensor) or table.ndim != 2 or settings.load_format == "dummy":
        return False
    rows = slice(None, None, max(1, len(table) // _COMPARED_ROWS))
    return any(
        x.shape == table.shape
        and torch.allclose(x[rows].float(), table[rows].float(), rtol=2**-7, atol=1e-6)
        for x in Checkpoint.of(settings).tensors(lambda x: x.endswith(OWN_EMBEDDING)).values()
    )


def _refuse_if_needed(settings: ModelSettings) -> None:
    if settings.needs_draft_head:
        path = settings.speculative_draft_model_path or settings.model_path
        raise StartupError(
            f"--speculative-algorithm: {path} has no MTP head that Sapwood runs: give an EAGLE-3 "
            "head with --speculative-draft-model-path, or leave the --speculative flags out"
        )


@contextmanager
def _naming_the_flag(settings: ModelSettings) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        is_apart = settings.speculative_draft_model_path
        where = "--speculative-draft-model-path" if is_apart else "the model's MTP head"
        problem = str(error)
        if is_apart:
            problem = problem.replace("--load-format", "--speculative-draft-load-format")
        raise StartupError(f"{where}: {problem}") from None

"""Decides in what form each of a model's matrices reaches the backend."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from sapwood.kernels.blocks import Blocks
from sapwood.kernels.interface import Quantized, by_rows
from sapwood.models.config import ModelConfig
from sapwood.models.gguf.matrix import as_4_bit_floats, fuse_blocks, plan_fusion
from sapwood.models.linear import EXACT, Kind, Linear
from sapwood.models.quantized.config import HEAD_MODULE, QuantizationConfig, describe
from sapwood.models.quantized.encoded import Encoded, Source, Stored, fuse, gather
from sapwood.models.quantized.scheme import INT4, INT8, Scheme, round_matrix
from sapwood.models.weights import Quantize
from sapwood.protocol.blocks import GGUF
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

logger = logging.getLogger(__name__)

# Latent attention's matrices for each head are small, and one is used across its rows of scales.
ALWAYS_PLAIN: tuple[Kind, ...] = (*EXACT, "heads")
_LIST_ADVICE = "To give a plain checkpoint a skip list, leave out all else, quant_method too"


def quantization_name(config: ModelConfig, settings: ModelSettings) -> str:
    """A checkpoint's own format, or else what a flag asks for. Empty for plain weights."""
    description = describe(config.quantization_config)
    if description.method == GGUF:
        return f"GGUF {', '.join(config.quantization_config['types'])}"
    if description.method is None:
        return settings.scheme or ""
    widths = sorted({f"{scheme.bits}-bit" for _, scheme in description.rules})
    return f"{' and '.join(widths)} {description.method}".strip()


class Quantizer:
    def __init__(
        self, config: ModelConfig, asked: Scheme | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        """`asked` is for a plain checkpoint. Of a quantised one, a flag only names the format."""
        self.description = describe(config.quantization_config)
        if self.description.method:  # it names modules as its checkpoint does
            self.description = self.description.respelt(partial(_decoder_names, config))
        self._asked = None if self.description.method else asked
        self._is_tied = config.tied_embeddings
        self._device = device
        self._dtype = dtype
        self._has_warned = False

    def gather(self, tensors: dict[str, Tensor]) -> Stored:
        return gather(tensors, self.description, self._device)

    def check(self, stored: Stored) -> None:
        """At the start, where memory was planned from the config alone."""
        description = self.description
        if description.rules and not any(isinstance(x, Encoded) for x in stored.values()):
            raise StartupError(
                f"the model's quantization_config says {description.method}, but no matrix is "
                f"stored that way. {_LIST_ADVICE}"
            )
        if description.method is None:  # published lists often name what a model here lacks
            modules = [name.removesuffix(".weight") for name in stored]
            for entry in description.unmatched([*modules, HEAD_MODULE]):
                logger.warning("The skip list's %r names no module, so it skips nothing", entry)

    def quantize(
        self, linear: Linear, stored: Sequence[Source] | None, read: Callable[[], Tensor]
    ) -> Tensor | Quantized | Blocks:
        """What `Ops.pack` gets or, if `linear` has its matrix already, `Ops.overwrite`.

        `stored` has each part's whole tensor, unless weights are random. `read` gives this rank's
        plain matrix, on the device and in the shape that is packed.
        """
        if linear.kind in ALWAYS_PLAIN:
            return read()
        old = None if linear.matrix is None else linear.ops.unpack(linear.matrix)
        if isinstance(old, Blocks):
            return self._replacing(old, linear, stored)
        if self.description.method == GGUF and not isinstance(old, Tensor):
            new = self._blocks(linear, stored)
            if old is None or isinstance(new, Quantized):
                return new or read()
        is_encoded = any(isinstance(source, Encoded) for source in stored or ())
        own = self._take(linear, stored) if stored and is_encoded else None
        if old is not None:
            return _fit(own, read, old)
        if is_encoded:
            return read() if own is None else own
        scheme = self.scheme_of(linear) if stored is None or self._asked else None
        return read() if scheme is None else round_matrix(read(), scheme)

    def scheme_of(self, linear: Linear) -> Scheme | None:
        """As the flags or the config would have it. A fused matrix is plain if any part is."""
        parts = linear.parts
        if self.description.method:  # it treats a layer's experts alike, and may be long
            parts = parts[: len(parts) // (linear.num_stacked or 1) or 1]
        modules = (part.name.removesuffix(".weight") for part in parts)
        schemes = {self.scheme_named(module, linear.kind) for module in modules}
        return schemes.pop() if len(schemes) == 1 else None

    def scheme_named(self, module: str, kind: Kind) -> Scheme | None:
        is_head = kind == "head" or (kind == "embedding" and self._is_tied)
        names = [module, HEAD_MODULE] if is_head and self._asked else [module]
        if kind in ALWAYS_PLAIN or any(map(self.description.skips, names)):
            return None
        if self._asked is None:
            return self.description.scheme_of(module)
        if kind == "embedding" and not is_head:
            return None  # a step reads only a few of its rows
        if is_head and self._asked.values is INT4:
            return Scheme(INT8)  # nothing follows the head to average its errors out
        return self._asked

    def _blocks(self, linear: Linear, stored: Sequence[Source] | None) -> Blocks | Quantized | None:
        if not stored or not (fusion := plan_fusion(linear, stored, self._device)):
            return None
        blocks = fuse_blocks(linear, stored, fusion, self._device, self._dtype)
        return blocks if self._device.type == "cpu" else as_4_bit_floats(blocks) or blocks

    def _replacing(self, old: Blocks, linear: Linear, stored: Sequence[Source] | None) -> Blocks:
        new = self._blocks(linear, stored)
        if not isinstance(new, Blocks) or new.types != old.types:
            raise StartupError(
                f"{linear.parts[0].name} is held in GGUF's blocks, so only a GGUF file of the same "
                "quantisation can replace it"
            )
        return new

    def _take(self, linear: Linear, stored: Sequence[Source]) -> Quantized | None:
        """The checkpoint's own numbers, unless the kernels cannot use them as they are."""
        pieces = [
            source.take(part, self._dtype) if isinstance(source, Encoded) else None
            for part, source in zip(linear.parts, stored, strict=True)
        ]
        taken = [piece for piece in pieces if piece is not None]
        weight = fuse(taken) if len(taken) == len(pieces) else None
        if weight is not None and (weight.order is None or linear.num_stacked is None):
            return by_rows(lambda x: linear.shaped(x.contiguous()), weight)
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s and any like it are widened to %s, which gives the same results in more "
                "memory: it is fused with a matrix of another kind, or --tp-size cuts its groups",
                linear.parts[0].name,
                self._dtype,
            )
        return None


def choose_quantizer(
    config: ModelConfig, settings: ModelSettings, device: torch.device, dtype: torch.dtype
) -> Quantizer | None:
    """None for a plain model that stays plain."""
    if not config.is_quantized:
        return None
    asked = Scheme.named(settings.scheme or "")
    quantizer = Quantizer(config, asked, device, dtype)
    _check_flags(settings, asked, quantizer.description)
    if config.quantization_config and config.family.is_foreign:
        raise StartupError(
            f"{config.architecture} runs on transformers' code, where a quantised checkpoint "
            "is not supported, nor a skip list: use a plain one, which --quantization can round "
            "as it loads"
        )
    return quantizer


def rounding(quantizer: Quantizer | None) -> Quantize | None:
    """For matrices that no checkpoint holds quantised."""
    if quantizer is None:
        return None
    return lambda linear, read: quantizer.quantize(linear, None, read)


def _decoder_names(config: ModelConfig, module: str) -> list[str]:
    """An empty tensor goes through the renaming and cutting that the module's own would."""
    tensors = {f"{module}.weight": torch.empty(0)}
    if config.vision:
        from sapwood.models.vision.family import renamed

        tensors = renamed(tensors, config.vision.renames)
    return [name.removesuffix(".weight") for name in config.family.arrange(tensors)]


def _check_flags(
    settings: ModelSettings, asked: Scheme | None, description: QuantizationConfig
) -> None:
    name = settings.scheme
    flag = f"{'--quantization' if settings.quantization else '--torchao-config'} {name}"
    if description.method is None:
        if asked is None:
            problem = (
                f"{flag} is a checkpoint's format, and by its config.json, which has no "
                "quantization_config with a quant_method, this one is not quantised"
                if name
                else "the model's quantization_config is only a skip list, and no flag quantises it"
            )
            raise StartupError(
                f"{problem}: to round it as it loads, use --quantization fp8 or w8a8_int8, or "
                "--torchao-config"
            )
    elif name not in (None, description.method):
        kinds = {(scheme.values, scheme.rounds_inputs) for _, scheme in description.rules}
        if settings.torchao_config or not asked or kinds != {(asked.values, True)}:
            raise StartupError(
                f"{flag} does not describe this checkpoint, which by its quantization_config is "
                f"quantised already ({description.method}): leave the flag out. {_LIST_ADVICE}"
            )


def _fit(
    new: Quantized | None, read: Callable[[], Tensor], old: Tensor | Quantized
) -> Tensor | Quantized:
    """A replacement must be of the kind that it overwrites. One that is not is rounded into it."""
    if isinstance(old, Tensor):
        return read()
    scheme = Scheme.of(old)
    if new is None or Scheme.of(new) != scheme or (new.order is None) != (old.order is None):
        plain = read() if old.order is None else read().index_select(1, old.order)
        new = round_matrix(plain, scheme)._replace(order=old.order)
    return new._replace(scales=new.scales.to(old.scales.dtype))

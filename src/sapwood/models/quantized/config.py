"""Reads a checkpoint's `quantization_config`, and refuses by name what the kernels cannot run."""

import re
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, NamedTuple, NoReturn, TypeVar

import msgspec
from msgspec import Meta, Struct

from sapwood.models.quantized.scheme import FP8, INT4, INT8, MXFP4, NVFP4, Scheme
from sapwood.protocol.blocks import GGUF
from sapwood.protocol.errors import StartupError

GROUP_MULTIPLE = 32  # of the groups that the kernels take

_Fields = TypeVar("_Fields", bound=Struct)
_Block = tuple[Annotated[int, Meta(ge=1)], Annotated[int, Meta(ge=1)]]
_ANY = "re:"
HEAD_MODULE = "lm_head"
_FUSED_NAMES = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}
# The keys by which a config without a `quant_method` shows it.
_TELLTALES = {"load_in_8bit": "bitsandbytes", "quant_algo": "modelopt"}
_FP4_FORMATS = {"nvfp4-pack-quantized": NVFP4, "mxfp4-pack-quantized": MXFP4}
_MODELOPT_ALGORITHMS = {
    "FP8": Scheme(FP8, rounds_inputs=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(FP8, rounds_inputs=True),
    "FP8_PB_WO": Scheme(FP8, 128, block_rows=128),
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}
# The method whose tensors each has, and its `zero_offset`.
_AUTO_ROUND_PACKINGS = {
    "auto_round:auto_gptq": ("gptq", 1),
    "auto_round:auto_awq": ("awq", 0),
    "auto_round:gptqmodel": ("gptq", 0),
    "auto_round": ("gptq", 0),
}
_CLASSES = {"Linear": r"re:(?!.*embed_tokens(_per_layer)?$)", "Embedding": r"re:.*embed"}


class QuantizationConfig(NamedTuple):
    """A pattern is `re:` and an expression for a module's name, or some of its dotted parts.

    In those, `*` stands for any text.
    """

    method: str | None  # None: a bare skip list, for a plain checkpoint that a flag rounds
    rules: list[tuple[str, Scheme]]  # by pattern. The first that matches holds.
    skipped: list[str]
    zero_offset: int = 0  # by how much GPTQ's zero points are stored too low

    def scheme_of(self, module: str) -> Scheme | None:
        return next((scheme for pattern, scheme in self.rules if _matches(pattern, module)), None)

    def skips(self, module: str) -> bool:
        return any(_matches(pattern, module) for pattern in self.skipped)

    def unmatched(self, modules: Collection[str]) -> list[str]:
        """The entries of the skip list that name none of those."""
        return [each for each in self.skipped if not any(_matches(each, x) for x in modules)]

    def respelt(self, spellings: Callable[[str], Iterable[str]]) -> "QuantizationConfig":
        """Each pattern is followed by its other spellings. `spellings` takes a module's name."""

        def every(pattern: str) -> Iterable[str]:
            if pattern.startswith(_ANY):  # a bare dot still matches a dot
                prefix, end = _ANY, "$" * pattern.endswith("$")
                name = re.sub(r"\\\.|\[\.\]", ".", pattern.removeprefix(_ANY).removesuffix(end))
                names = [name]
            else:  # it may start at the root or further in
                prefix, name, end = "", pattern.removesuffix("*").strip("."), ""
                names = [name, f".{name}"]
            others = (each for own in names for each in spellings(own) if each != own)
            return dict.fromkeys([pattern, *(prefix + each + end for each in others)])

        return self._replace(
            rules=[(each, scheme) for pattern, scheme in self.rules for each in every(pattern)],
            skipped=[each for pattern in self.skipped for each in every(pattern)],
        )


class _SkipLists(Struct):
    """Each format has its own name for the list, and users borrow one another's."""

    ignore: list[str] | None = None
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None


def is_skip_list(config: dict[str, Any]) -> bool:
    return config.keys() <= set(_SkipLists.__struct_fields__)


def describe(config: dict[str, Any]) -> QuantizationConfig:
    description = (
        QuantizationConfig(None, [], []) if is_skip_list(config) else _reader(config)(config)
    )
    for names in msgspec.structs.astuple(_parse(config, _SkipLists)):
        description.skipped.extend(names or ())
    for pattern in *description.skipped, *(pattern for pattern, _ in description.rules):
        try:
            _matches(pattern, "")
        except re.error as error:
            raise StartupError(
                f"the model's quantization_config holds {pattern!r}: {error}"
            ) from error
    for _, scheme in description.rules:
        if scheme.group_size % GROUP_MULTIPLE and not scheme.is_fp4:
            _refuse(f"a group of {scheme.group_size}", f"groups of a multiple of {GROUP_MULTIPLE}")
    return description


def _reader(config: dict[str, Any]) -> Callable[[dict[str, Any]], QuantizationConfig]:
    if config.get("quant_method") == GGUF:  # each of its tensors says how it is stored
        return lambda _: QuantizationConfig(GGUF, [], [])
    implied = (method for key, method in _TELLTALES.items() if key in config)
    method = config.get("quant_method", next(implied, None))
    if not isinstance(method, str) or method.lower() not in _READERS:
        _refuse(f"quant_method {method!r}", f"one in {', '.join(_READERS)}")
    return _READERS[method.lower()]


def _matches(pattern: str, module: str) -> bool:
    """A fused projection's name stands for each of its parts."""
    parent, _, last = module.rpartition(".")
    fused = (f"{parent}.{name}" for name, parts in _FUSED_NAMES.items() if last in parts)
    if pattern.startswith(_ANY):
        return any(re.match(pattern.removeprefix(_ANY), name) for name in (module, *fused))
    if "*" in pattern:
        return any(fnmatchcase(f".{x}.", f"*.{pattern.strip('.')}.*") for x in (module, *fused))
    return any(f".{pattern.strip('.')}." in f".{name}." for name in (module, *fused))


class _Fp8(Struct):
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    weight_block_size: _Block | None = None


def _read_fp8(config: dict[str, Any]) -> QuantizationConfig:
    fields = _parse(config, _Fp8)
    rows, columns = fields.weight_block_size or (1, 0)
    scheme = Scheme(FP8, columns, rounds_inputs=True, block_rows=rows)
    return QuantizationConfig("fp8", [(_CLASSES["Linear"], scheme)], [HEAD_MODULE])


class _AwqConfig(Struct):
    bits: int = 4
    group_size: int = 128
    zero_point: bool = True
    version: str | None = None
    format: str | None = None  # transformers' newer name for it


def _read_awq(config: dict[str, Any]) -> QuantizationConfig:
    fields = _parse(config, _AwqConfig)
    if (version := (fields.version or fields.format or "gemm").lower()) != "gemm":
        _refuse(f"AWQ's version {version!r}", "AWQ's gemm")
    if fields.bits != 4 or not fields.zero_point:
        _refuse(f"AWQ with bits {fields.bits} and zero_point {fields.zero_point}", "4 and true")
    scheme = _packed_integers(4, fields.group_size)
    return QuantizationConfig("awq", [(_CLASSES["Linear"], scheme)], [HEAD_MODULE])


class _GptqOverride(Struct):
    bits: int | None = None
    group_size: int | None = None


class _GptqConfig(Struct):
    bits: int
    group_size: int = 128
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False
    pack_dtype: Literal["int32"] = "int32"
    lm_head: bool = False
    dynamic: dict[str, _GptqOverride] | None = None  # by expression, after "-:" to skip or "+:"


def _read_gptq(config: dict[str, Any]) -> QuantizationConfig:
    fields = _parse(config, _GptqConfig)
    form = "marlin" if fields.is_marlin_format else fields.checkpoint_format or fields.format
    if form not in (None, "gptq", "gptq_v2"):
        _refuse(f"GPTQ's checkpoint_format {form!r}", "gptq or gptq_v2")
    # A `dynamic` rule changes how a matrix is quantised, and never adds the embeddings to them.
    rules, skipped = [], [_CLASSES["Embedding"], *[HEAD_MODULE] * (not fields.lm_head)]
    for key, own in (fields.dynamic or {}).items():
        if key.startswith("-:"):
            skipped.append(_ANY + key.removeprefix("-:"))
        else:
            scheme = _packed_integers(own.bits or fields.bits, own.group_size or fields.group_size)
            rules.append((_ANY + key.removeprefix("+:"), scheme))
    rules.append((_CLASSES["Linear"], _packed_integers(fields.bits, fields.group_size)))
    return QuantizationConfig("gptq", rules, skipped, zero_offset=int(form != "gptq_v2"))


class _AutoRoundLayer(Struct):
    bits: int | None = None
    group_size: int | None = None
    data_type: str | None = None
    act_bits: int | None = None


class _AutoRound(_AutoRoundLayer):
    packing_format: str = "auto_round:auto_gptq"
    extra_config: dict[str, _AutoRoundLayer] | None = None  # by name or by expression


def _read_auto_round(config: dict[str, Any]) -> QuantizationConfig:
    """It chooses the numbers its own way, and stores them as GPTQ or AWQ does."""
    fields = _parse(config, _AutoRound)
    if (packing := _AUTO_ROUND_PACKINGS.get(fields.packing_format)) is None:
        known = ", ".join(_AUTO_ROUND_PACKINGS)
        _refuse(f"packing_format {fields.packing_format!r}", f"one in {known}")
    for key in "rotation_config", "spinquant_config":
        if config.get(key):
            _refuse(key, "a checkpoint without rotations")
    extras = {
        name if re.fullmatch(r"[\w.]+", name) else f"{_ANY}.*(?:{name})": own
        for name, own in (fields.extra_config or {}).items()
    }
    rules, skipped = [], [] if HEAD_MODULE in extras else [HEAD_MODULE]
    for pattern, own in (extras | {_CLASSES["Linear"]: fields}).items():
        if (bits := own.bits or fields.bits or 4) >= 16:
            skipped.append(pattern)
            continue
        kind, act_bits = own.data_type or fields.data_type, own.act_bits or fields.act_bits or 16
        if kind not in (None, "int") or act_bits < 16:
            _refuse(f"data_type {kind!r} with act_bits {act_bits}", "int with 16")
        rules.append((pattern, _packed_integers(bits, own.group_size or fields.group_size or 128)))
    method, zero_offset = packing
    return QuantizationConfig(method, rules, skipped, zero_offset)


def _packed_integers(bits: int, group_size: int) -> Scheme:
    if bits not in (4, 8):
        _refuse(f"a width of {bits} bits", "4 or 8 bits")
    return Scheme(INT4 if bits == 4 else INT8, max(0, group_size), has_zeros=True)


class _Numbers(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: _Block | None = None


class _ConfigGroup(Struct):
    targets: list[str]
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None
    format: str | None = None


class _CompressedTensors(Struct):
    format: str = "dense"
    config_groups: dict[str, _ConfigGroup] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def _read_compressed_tensors(config: dict[str, Any]) -> QuantizationConfig:
    fields = _parse(config, _CompressedTensors)
    if (sparsity := (fields.sparsity_config or {}).get("format", "dense")) != "dense":
        _refuse(f"the sparsity format {sparsity!r}", "dense weights")
    if fields.transform_config:
        _refuse("transform_config", "a checkpoint without transforms")
    rules = []
    for group in (fields.config_groups or {}).values():
        if group.weights is None:
            continue
        scheme = _compressed_scheme(group.format or fields.format, group.weights)
        if (inputs := group.input_activations) and not scheme.is_fp4:
            if (inputs.type, inputs.num_bits, scheme.bits) != (group.weights.type, 8, 8):
                name = f"W{scheme.bits}A{inputs.num_bits} with {inputs.type} activations"
                _refuse(name, "W4A16, W8A16 or W8A8")
            scheme = scheme._replace(rounds_inputs=not scheme.has_zeros)
        rules += [(target, scheme) for target in group.targets]
    # A name goes before an expression, and that before a class.
    rules.sort(key=lambda rule: (rule[0] in _CLASSES, rule[0].startswith(_ANY)))
    rules = [(_CLASSES.get(target, target), scheme) for target, scheme in rules]
    return QuantizationConfig("compressed-tensors", rules, [])


def _compressed_scheme(form: str, weights: _Numbers) -> Scheme:
    forms = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"
    if fp4 := _FP4_FORMATS.get(form):
        return _fp4(fp4, weights.group_size)
    if form not in forms:
        _refuse(f"the format {form!r}", f"one in {', '.join([*forms, *_FP4_FORMATS])}")
    kinds = {("int", 4): INT4, ("int", 8): INT8, ("float", 8): FP8}
    if (values := kinds.get((weights.type, weights.num_bits))) is None:
        _refuse(f"the type {weights.type}{weights.num_bits}", "int4, int8 or float8")
    if weights.strategy not in (None, "tensor", "channel", "group", "block"):
        _refuse(f"the strategy {weights.strategy!r}", "tensor, channel, group or block")
    if values is FP8 and not weights.symmetric:
        _refuse("float8 with zero points", "symmetric float8")
    rows, columns = weights.block_structure or (1, max(0, weights.group_size or 0))
    return Scheme(values, columns, values is INT4 or not weights.symmetric, block_rows=rows)


def _fp4(scheme: Scheme, group_size: int | None) -> Scheme:
    """Inputs stay as they are, whatever a config says of them."""
    if group_size not in (None, scheme.group_size):
        _refuse(f"4-bit floats in groups of {group_size}", f"these in {scheme.group_size}s")
    return scheme


def _read_mxfp4(config: dict[str, Any]) -> QuantizationConfig:
    return QuantizationConfig("mxfp4", [("experts", MXFP4)], [])


class _ModelOptLayer(Struct):
    quant_algo: str
    group_size: int | None = None


class _ModelOpt(_ModelOptLayer):
    exclude_modules: list[str] | None = None
    quantized_layers: dict[str, _ModelOptLayer] = {}


def _read_modelopt(config: dict[str, Any]) -> QuantizationConfig:
    fields = _parse(config.get("quantization", config), _ModelOpt)
    is_mixed = fields.quant_algo.upper() == "MIXED_PRECISION"
    rules = {}
    for name, own in (
        fields.quantized_layers if is_mixed else {_CLASSES["Linear"]: fields}
    ).items():
        if (scheme := _MODELOPT_ALGORITHMS.get(own.quant_algo.upper())) is None:
            _refuse(f"quant_algo {own.quant_algo!r}", f"one in {', '.join(_MODELOPT_ALGORITHMS)}")
        pattern = re.sub(r"\.experts\.\d+\.", ".experts.*.", name)  # it may list each one
        rules[pattern] = _fp4(scheme, own.group_size) if scheme.is_fp4 else scheme
    return QuantizationConfig("modelopt", list(rules.items()), fields.exclude_modules or [])


_READERS: dict[str, Callable[[dict[str, Any]], QuantizationConfig]] = {
    "fp8": _read_fp8,
    "awq": _read_awq,
    "gptq": _read_gptq,
    "auto-round": _read_auto_round,
    "compressed-tensors": _read_compressed_tensors,
    "mxfp4": _read_mxfp4,
    "modelopt": _read_modelopt,
    "modelopt_fp4": _read_modelopt,
    "modelopt_mixed": _read_modelopt,
}


def _parse(config: dict[str, Any], fields: type[_Fields]) -> _Fields:
    try:
        return msgspec.convert(config, fields)
    except msgspec.ValidationError as error:
        raise StartupError(f"the model's quantization_config is not supported: {error}") from error


def _refuse(what: str, instead: str) -> NoReturn:
    raise StartupError(
        f"{what}, in the model's quantization_config, is not supported: Sapwood reads {instead}"
    )

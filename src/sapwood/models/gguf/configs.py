"""The JSON files that a checkpoint would have, from a GGUF file's metadata. Loads no torch."""

import json
import math
import re
from collections import Counter
from typing import Any

from msgspec import to_builtins

from sapwood.models.config_files import first_line
from sapwood.models.gguf.architectures import ARCHITECTURES, ENCODERS, Fields
from sapwood.models.gguf.header import GgufHeader, TensorInfo
from sapwood.models.gguf.metadata import GgufMetadata
from sapwood.models.gguf.names import DENSE_STAGES
from sapwood.models.gguf.projectors import TOWER_STARTS, with_tower
from sapwood.models.nearest import nearest
from sapwood.protocol.blocks import GGUF
from sapwood.protocol.errors import StartupError
from sapwood.protocol.recipe import Dense, Mode, Normalize, Pooling

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_POOLING_MODES: dict[int, Mode] = {1: "mean", 2: "cls", 3: "lasttoken"}
_UNBUILT = ("attention.max_alibi_bias", "attention.clamp_kqv", "attention.temperature_scale")
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
# A file lists no stop tokens but its EOS. llama.cpp knows the others by name.
_STOPS = {
    *("<|eot_id|>", "<|eot|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>"),
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]", "[e~["),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"),
    *("<|user|>", "<|observation|>", "<\uff5cend▁of▁sentence\uff5c>"),
}
_NOT_BESIDE = {"<|end|>": "<|return|>", "</s>": "<|tool_response>"}  # no stop where that one is
_ANSWERS = ["yes", "no"]  # the labels of a generating model that was converted to rerank
_NORMAL = 1  # as a token's type
_VOCABULARY = "tokenizer.ggml."


def model_config(header: GgufHeader, *, text_only: bool = False) -> Fields:
    """config.json, with any tower that the header has."""
    metadata = header.metadata
    name, kind = metadata.get("general.architecture"), metadata.get("general.type", "model")
    if kind == "adapter":
        raise StartupError("the GGUF file is an adapter: give it as --lora-paths, with its model")
    if kind != "model" or name == "clip":
        raise StartupError(f"the GGUF file is of the type {kind!s:.40}: give the model's own file")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        other = nearest(str(name), ["llama", *ARCHITECTURES])
        raise StartupError(
            f"the GGUF file's architecture, {name!s:.40}, is not supported: give the model's "
            f"original repository. The nearest that is read is {other}"
        )
    try:
        file = GgufMetadata(header)
        for key in _UNBUILT:
            if file.get(key, 0):
                raise StartupError(f"the GGUF file's {name}.{key} is not supported")
        fields = _sizes(file) | _precision(header) | ARCHITECTURES[name](file)
        family = fields.pop("family")
        fields |= _role(file, family) | {"eos_token_id": _stop_ids(metadata)}
        has_tower = any(name.startswith(TOWER_STARTS) for name in header.tensors)
        return with_tower(fields, file) if has_tower and not text_only else fields
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise StartupError(
            f"the GGUF file's metadata describe no {name} model ({type(error).__name__}: "
            f"{first_line(error):.80}): convert it again"
        ) from error


def generation_config(header: GgufHeader) -> Fields:
    stated = {ours: header.metadata.get(f"general.sampling.{x}") for ours, x in _SAMPLING.items()}
    stated["suppress_tokens"] = header.metadata.get(f"{_VOCABULARY}suppress_tokens")
    return {key: _decimal(value) for key, value in stated.items() if value is not None}


def adapter_config(header: GgufHeader) -> Fields:
    """adapter_config.json, with the largest of its ranks."""
    metadata = header.metadata
    if metadata.get("general.type") != "adapter":
        raise StartupError("the GGUF file is no adapter: convert_lora_to_gguf.py makes those")
    if metadata.get("split.count") not in (None, 0, 1):
        raise StartupError("the adapter is in several files: merge them with llama-gguf-split")
    rank = max((x.shape[-1] for name, x in header.tensors.items() if ".lora_b" in name), default=1)
    return {
        "peft_type": str(metadata.get("adapter.type")).upper(),
        "r": rank,
        "lora_alpha": metadata.get("adapter.lora.alpha", 0),
        "alora_invocation_tokens": metadata.get("adapter.alora.invocation_tokens"),
    }


def answers_yes_or_no(file: GgufMetadata) -> bool:
    """Whether its classifier is two rows of the original's head. Their difference is the score."""
    return file.architecture not in ENCODERS and _labels(file) == _ANSWERS


def tokenizer_config(header: GgufHeader) -> Fields:
    """tokenizer_config.json, with the file's own keys of the vocabulary under `gguf`."""
    metadata, key = header.metadata, "tokenizer.chat_template"
    sources = {"default": metadata.get(key), "tool_use": metadata.get(f"{key}.tool_use")}
    if isinstance(pair := metadata.get(f"{key}.rerank"), str):
        sources = {"default": _pair_template(pair)}
    own = {k.removeprefix(_VOCABULARY): x for k, x in metadata.items() if k.startswith(_VOCABULARY)}
    return {
        "chat_template": [{"name": name, "template": x} for name, x in sources.items()],
        GGUF: own | {"name": metadata.get("general.name")},
    }


def _pair_template(text: str) -> str:
    """From llama.cpp's, which is plain text with a {query} and a {document}."""
    pieces = (
        f"messages | selectattr('role', 'eq', '{piece}') | map(attribute='content') | join"
        if index % 2
        else json.dumps(piece, ensure_ascii=False)
        for index, piece in enumerate(re.split(r"\{(query|document)\}", text))
    )
    return "".join(f"{{{{ {piece} }}}}" for piece in pieces)


def _sizes(file: GgufMetadata) -> Fields:
    hidden, heads = file.get("embedding_length"), file.get("attention.head_count")
    if not (vocab_size := file.rows("token_embd")):
        raise StartupError("the GGUF file holds no token_embd.weight, and so no model")
    size = file.get("attention.key_length", hidden // heads)
    rotary = file.get("rope.dimension_count", size)
    eps = file.get("attention.layer_norm_rms_epsilon", None)
    fields = {
        "vocab_size": vocab_size,
        "hidden_size": hidden,
        "intermediate_size": file.get("feed_forward_length", 0) or hidden,  # unused, if unstated
        "num_hidden_layers": file.num_layers,
        "num_attention_heads": heads,
        "num_key_value_heads": file.get("attention.head_count_kv", 0) or heads,
        "head_dim": size,
        "rms_norm_eps": _decimal(eps or file.get("attention.layer_norm_epsilon")),
        "max_position_embeddings": file.get("context_length"),
        "tie_word_embeddings": "output.weight" not in file.header.tensors,
        "rope_scaling": _rope_scaling(file),
        # Half a number more, since the product is rounded down.
        "partial_rotary_factor": 1.0 if rotary == size else (rotary + 0.5) / size,
    }
    causal = {} if file.get("attention.causal", True) else {"is_causal": False}
    return fields | file.fields(rope_theta="rope.freq_base") | causal


def _rope_scaling(file: GgufMetadata) -> Fields:
    header, prefix = file.header, "rope.scaling."
    trained = file.fields(original_max_position_embeddings=f"{prefix}original_context_length")
    if "rope_factors_long.weight" in header.tensors:
        factors = {
            f"{of}_factor": header.read_floats(f"rope_factors_{of}.weight")
            for of in ("long", "short")
        }
        amplitude = file.fields(attention_factor=f"{prefix}attn_factor")
        return {"rope_type": "longrope"} | trained | factors | amplitude
    if "rope_freqs.weight" in header.tensors:  # Llama 3's scaling, or Gemma 4's
        return {"rope_type": "by_pair", "factors": header.read_floats("rope_freqs.weight")}
    kind = file.get(f"{prefix}type", "linear")
    factor = file.get(f"{prefix}factor", file.get("rope.scale_linear", 0))
    if kind == "none" or not factor or (kind == "linear" and factor == 1):
        return {}
    scaling = {"rope_type": kind, "factor": factor}
    if kind != "yarn":
        return scaling
    scaling |= trained | file.fields(
        attention_factor=f"{prefix}yarn_attn_factor",
        beta_fast=f"{prefix}yarn_beta_fast",
        beta_slow=f"{prefix}yarn_beta_slow",
    )
    mscale = _decimal(10 * file.get(f"{prefix}yarn_log_multiplier", 0.0))
    truncates = file.get(f"{prefix}yarn_truncate", file.architecture != "gpt-oss")
    return scaling | {"mscale": mscale, "mscale_all_dim": mscale, "truncate": truncates}


def _precision(header: GgufHeader) -> Fields:
    """Types are listed by their share of the weights."""
    own = {name: x for name, x in header.tensors.items() if not name.startswith(TOWER_STARTS)}
    counts: Counter[str] = Counter()
    for info in own.values():
        counts[info.type.name] += math.prod(info.shape)
    names = [name for name, _ in counts.most_common()]
    if not (types := [name for name in names if name not in _DTYPES]):
        return {"dtype": _DTYPES[names[0]]}
    described = {"quant_method": GGUF, "types": types, "bytes_per_weight": _bytes_per_weight(own)}
    return {"dtype": GGUF, "quantization_config": described}


def _bytes_per_weight(tensors: dict[str, TensorInfo]) -> dict[str, float]:
    """The mean of the head, of any experts, and of the rest of the layers."""
    head = "output.weight" if "output.weight" in tensors else "token_embd.weight"
    num_bytes, counts = Counter[str](), Counter[str]()
    for name, info in tensors.items():
        if name == head or name.startswith("blk."):
            kind = "head" if name == head else "experts" if "_exps." in name else "layers"
            num_bytes[kind] += info.num_bytes
            counts[kind] += math.prod(info.shape)
    return {kind: num_bytes[kind] / count for kind, count in counts.items()}


def _role(file: GgufMetadata, family: str) -> Fields:
    if count := file.rows("cls.output"):
        if file.architecture in ENCODERS and not file.rows("cls"):
            raise StartupError(
                "the converter left this classifier's pooler out of the GGUF file, so its scores "
                "would be wrong: give the model's original repository"
            )
        named = {"id2label": dict(enumerate(_labels(file))), "num_labels": count}
        if answers_yes_or_no(file):
            named = {"id2label": {0: _ANSWERS[0]}, "gguf_activation": "Sigmoid"}
        return {"architectures": [f"{family}ForSequenceClassification"]} | named
    mode = _POOLING_MODES.get(file.get("pooling_type", 0))
    if not mode and file.architecture not in (*ENCODERS, "gemma-embedding"):
        return {"architectures": [f"{family}ForCausalLM"]}
    stages, width = [], file.get("embedding_length")
    for name in filter(file.rows, DENSE_STAGES):  # the weights are checked against these widths
        has_bias = file.has(f"{name}.bias")
        stages.append(Dense(name, width, width := file.rows(name), has_bias, "Identity"))
    pooling = Pooling((mode or "mean",), (*stages, Normalize()))
    return {"architectures": [f"{family}Model"], "gguf_pooling": to_builtins(pooling)}


def _labels(file: GgufMetadata) -> list[str]:
    return list(file.header.metadata.get(f"{file.architecture}.classifier.output_labels", []))


def _stop_ids(metadata: dict[str, Any]) -> list[int]:
    tokens, types = (metadata.get(_VOCABULARY + key, []) for key in ("tokens", "token_type"))
    special = {tokens[id_]: id_ for id_, type in enumerate(types) if type != _NORMAL}
    named = [
        x for name, x in special.items() if name in _STOPS and _NOT_BESIDE.get(name) not in special
    ]
    stated = (metadata.get(f"{_VOCABULARY}{name}_token_id") for name in ("eos", "eot", "eom"))
    return list(dict.fromkeys([*(id_ for id_ in stated if id_ is not None), *named]))


def _decimal(value: Any) -> Any:
    """The number that was written, before float32 rounded it."""
    return float(f"{value:.7g}") if isinstance(value, float) else value

"""Reads the files that sentence-transformers keeps beside a model. Loads no torch."""

from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, TypeVar

from msgspec import Meta, Struct

from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config_files import Count, convert, read_any_json, read_json, read_optional_json
from sapwood.models.roles import Role, read_labels
from sapwood.protocol.errors import StartupError
from sapwood.protocol.recipe import (
    Dense,
    LayerNorm,
    Mode,
    Normalize,
    Pooling,
    Recipe,
    Similarity,
    Stage,
)
from sapwood.protocol.settings import ModelSettings

T = TypeVar("T")
TokenId = Annotated[int, Meta(ge=0)]
Vector = Literal["sentence_embedding"]
_TransformerTask = Literal[
    "feature-extraction", "sequence-classification", "text-generation", "any-to-any"
]

MODULES = "modules.json"
RECIPE_FILES = [MODULES, "*_*/config.json", "*sentence_*.json", "tokenizer_config.json"]

_LIBRARY = "sentence_transformers."
_OLD_MODES: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_SECOND_MODULES = {"embed": ["Pooling"], "classify": [], "generate": ["LogitScore"]}
_DOCUMENT_PROMPTS = "document", "passage", "corpus"
_NO_LIMIT = 1 << 31  # a tokenizer without one states a huge number


class _Module(Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The library has moved its classes about, and kept their names."""
        return self.type.rpartition(".")[2] if self.type.startswith(_LIBRARY) else self.type


class _SentenceTransformersConfig(Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    similarity_fn_name: Similarity | None = None
    truncate_dim: Count | None = None
    activation_fn: str | None = None


class _OlderConfig(Struct):
    """Where older releases kept a reranker's activation, in config.json."""

    sentence_transformers: _SentenceTransformersConfig | None = None
    sbert_ce_default_activation_function: str | None = None

    @property
    def activation_fn(self) -> str | None:
        newer = self.sentence_transformers and self.sentence_transformers.activation_fn
        return newer or self.sbert_ce_default_activation_function


class _LogitScoreConfig(Struct):
    true_token_id: TokenId
    false_token_id: TokenId | None = None


class _TemplateOptions(Struct, forbid_unknown_fields=True):
    add_generation_prompt: bool = False


class _Processing(Struct, forbid_unknown_fields=True):
    chat_template: _TemplateOptions | None = None


class _Transformer(Struct, forbid_unknown_fields=True):
    transformer_task: _TransformerTask | None = None
    max_seq_length: Count | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}
    module_output_name: Literal["token_embeddings", "scores", "causal_logits"] | None = None
    processing_kwargs: _Processing | None = None
    unpad_inputs: bool | None = None  # only for speed


class _TokenizerConfig(Struct):
    model_max_length: float | None = None
    truncation_side: Literal["left", "right"] = "right"


class _PoolingConfig(Struct):
    pooling_mode: Mode | Annotated[list[Mode], Meta(min_length=1)] | None = None
    include_prompt: bool = True


class _OnVector(Struct, kw_only=True, forbid_unknown_fields=True):
    module_input_name: Vector = "sentence_embedding"
    module_output_name: Vector | None = None


class _DenseConfig(_OnVector):
    in_features: Count
    out_features: Count
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


def lists_pooling(settings: ModelSettings) -> bool:
    """Whether it was saved as an embedder, whatever its architecture's name says."""
    return any(each.kind == "Pooling" for each in _modules(settings))


def read_recipe(
    settings: ModelSettings, role: Role, hidden_size: int, raw: dict[str, Any], is_encoder: bool
) -> Recipe:
    """`raw` is config.json. An encoder without modules.json gets the library's defaults."""
    task, modules = role.task, _modules(settings)
    kinds = [each.kind for each in modules]
    if task == "generate" and kinds != ["Transformer", "LogitScore"]:
        return Recipe()
    folder = Checkpoint.of(settings).fetch(RECIPE_FILES)
    pooling = Pooling((role.mode,))
    if task == "embed" and not modules:
        pooling = Pooling(("mean",)) if is_encoder else Pooling(stages=(Normalize(),))
        if stated := raw.get("gguf_pooling"):
            pooling = convert(stated, Pooling)
        if (folder / "1_Pooling" / "config.json").is_file():
            pooling = Pooling(_modes(folder, "1_Pooling")[0], (Normalize(),))
    if not (modules or is_encoder):
        return Recipe(pooling=pooling, score_activation=raw.get("gguf_activation", "Identity"))
    first = ["Transformer", *_SECOND_MODULES[task]]
    if modules and (kinds[: len(first)] != first or (task != "embed" and kinds != first)):
        _refuse(f"the modules {', '.join(kinds)}, for a model that is to {task},")
    if any(Path(each.path).name != each.path or each.path == ".." for each in modules):
        _refuse("a module outside the model's own subfolders")

    model = _read(folder, "config_sentence_transformers.json", _SentenceTransformersConfig)
    own_files = sorted(file.name for file in folder.glob("sentence_*_config.json"))
    text = _read(folder, own_files[0], _Transformer) if own_files else _Transformer()
    tokenizer = _read(folder, "tokenizer_config.json", _TokenizerConfig)
    prompts = {name: prompt or "" for name, prompt in model.prompts.items()}
    if (default := model.default_prompt_name) not in (None, "query", "document", *prompts):
        raise StartupError(f"the model's default_prompt_name {default!r} is none of its prompts")
    answer_ids: list[int] = []
    if task == "generate":
        answers = _read(folder, f"{modules[1].path}/config.json", _LogitScoreConfig)
        answer_ids = [x for x in (answers.false_token_id, answers.true_token_id) if x is not None]
    pools_prompt = True
    if task == "embed" and modules:
        modes, pools_prompt = _modes(folder, modules[1].path)
        stages = _stages(folder, modules[2:], len(modes) * hidden_size)
        pooling = Pooling(modes, stages, model.truncate_dim)
    options = text.processing_kwargs and text.processing_kwargs.chat_template
    max_tokens = int(min(text.max_seq_length or tokenizer.model_max_length or _NO_LIMIT, _NO_LIMIT))
    document_prompt = next((prompts[name] for name in _DOCUMENT_PROMPTS if prompts.get(name)), "")
    activation = model.activation_fn or convert(raw, _OlderConfig).activation_fn
    is_lone_score = task == "generate" or len(read_labels(raw, role)) == 1
    fields = {
        "uses_template": "message" in text.modality_config,
        "add_generation_prompt": bool(options and options.add_generation_prompt),
        "prompt": prompts.get(default or "", ""),
        "prompts": prompts | {"query": prompts.get("query", ""), "document": document_prompt},
        "pools_prompt": pools_prompt,
        "lowers_case": text.do_lower_case,
        "max_tokens": max_tokens if max_tokens < _NO_LIMIT else None,
        "cuts_start": tokenizer.truncation_side == "left",
        "pooling": pooling,
        "similarity": model.similarity_fn_name or "cosine",
        "score_activation": _activation(activation or ("Sigmoid" if is_lone_score else "Identity")),
        "answer_ids": answer_ids,
    }
    return convert(fields, Recipe, "config_sentence_transformers.json")


def _modules(settings: ModelSettings) -> list[_Module]:
    file = Checkpoint.of(settings).fetch([MODULES]) / MODULES
    listed = convert(read_any_json(file), list[_Module], MODULES) if file.is_file() else []
    return [each for each in listed if each.kind != "Dropout"]


def _modes(folder: Path, path: str) -> tuple[tuple[Mode, ...], bool]:
    """And whether they include the prompt's tokens."""
    raw = read_json(folder / path / "config.json")
    stated = convert(raw, _PoolingConfig, f"{path}/config.json")
    modes = stated.pooling_mode or [mode for key, mode in _OLD_MODES.items() if raw.get(key)]
    return (modes,) if isinstance(modes, str) else tuple(modes) or ("mean",), stated.include_prompt


def _stages(folder: Path, modules: list[_Module], width: int) -> tuple[Stage, ...]:
    stages: list[Stage] = []
    for module in modules:
        file = f"{module.path}/config.json"
        if module.kind == "Normalize":
            if module.path:
                _read(folder, file, _OnVector)
            stages.append(Normalize())
        elif module.kind == "LayerNorm":
            stages.append(LayerNorm(module.path, width))
        elif module.kind == "Dense":
            dense = convert(read_json(folder / file), _DenseConfig, file)
            if dense.use_residual:
                _refuse(f"use_residual in {file}")
            fields = {
                "folder": module.path,
                "in_features": width,  # the weights are checked against it
                "out_features": (width := dense.out_features),
                "bias": dense.bias,
                "activation": _activation(dense.activation_function),
            }
            stages.append(convert(fields, Dense, file))
        else:
            _refuse(f"the module {module.kind}")
    return tuple(stages)


def _activation(path: str) -> str:
    return path.rpartition(".")[2] if path.startswith("torch.nn.") else path


def _read(folder: Path, file: str, schema: type[T]) -> T:
    """A key that is null or empty asks for nothing."""
    raw = read_optional_json(folder / file)
    return convert({key: x for key, x in raw.items() if x not in (None, {})}, schema, file)


def _refuse(what: str) -> NoReturn:
    raise StartupError(
        f"{what} in the model's {MODULES} is not supported: Sapwood runs a Transformer, and to "
        "embed a Pooling, then any of Dense, LayerNorm and Normalize. A reranker with a "
        "LogitScore is served without --is-embedding"
    )

"""Every setting, declared once: its keyword, its flag, its checks and its row in the manual."""

import argparse
import difflib
import json
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from types import NoneType, UnionType
from typing import Any, Self, get_args, get_origin

logger = logging.getLogger(__name__)

_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
_OTHER_ATTENTION_BACKENDS = (
    *("fa3", "fa4", "flashmla", "cutlass_mla", "trtllm_mla", "trtllm_mha", "flex_attention"),
    *("dual_chunk_flash_attn", "nsa", "aiter", "wave", "intel_amx", "intel_xpu", "ascend"),
)


@dataclass(frozen=True)
class Rule:
    """What a setting means, and which values of its type it takes."""

    help: str
    unset: str = ""  # what an empty default stands for
    aliases: tuple[str, ...] = ()  # other keywords, each with its own flag
    choices: tuple[str, ...] = ()
    synonyms: Mapping[str, str] = field(default_factory=dict)  # other spellings of choices
    absent: tuple[str, ...] = ()  # SGLang's choices that become the default, with a warning
    at_least: float = -math.inf
    above: float = -math.inf
    at_most: float = math.inf
    no_effect: bool = False  # a tuning knob of SGLang's: accepted, with a warning


def _setting(default: Any, help: str, **rule: Any) -> Any:
    return field(default=default, metadata={"rule": Rule(help, **rule)})


@dataclass(init=False)
class Settings:
    """How to load and serve a model. SGLang calls this `ServerArgs`.

    A keyword of None means the default. Only `__init__` checks and warns, so a copy that is
    decoded from a message is silent.
    """

    # The model
    model_path: str = _setting(
        "", "A checkpoint folder or a Hugging Face hub id.", unset="required", aliases=("model",)
    )
    tokenizer_path: str = _setting("", "Where the tokenizer is.", unset="the model path")
    served_model_name: str = _setting("", "The name that the API reports.", unset="the model path")
    tokenizer_mode: str = _setting(
        "auto", "`slow` loads the tokenizer through transformers.", choices=("auto", "slow")
    )
    skip_tokenizer_init: bool = _setting(False, "Load no tokenizer: token ids in, token ids out.")
    load_format: str = _setting(
        "auto",
        "Which weight files to read. `dummy` draws random weights.",
        choices=("auto", "safetensors", "pt", "dummy"),
    )
    trust_remote_code: bool = _setting(False, "Never needed: code in a model folder does not run.")
    revision: str | None = _setting(None, "A branch, tag or commit on the hub.", unset="main")
    download_dir: str | None = _setting(None, "Where downloads go.", unset="the hub's cache")
    dtype: str = _setting(
        "auto",
        "The type of weights and the KV cache, and on a GPU of activations.",
        choices=("auto", "float16", "bfloat16", "float32"),
        synonyms={"half": "float16", "float": "float32"},
    )
    quantization: str | None = _setting(
        None,
        "Quantise the weights as they load. CPU only.",
        unset="none",
        choices=("w8a8_int8",),
    )
    torchao_config: str | None = _setting(
        None,
        "The same, by torchao's names: `int8dq` is `w8a8_int8`, and `int8wo` keeps activations "
        "at 16 bits. CPU only.",
        unset="none",
        choices=("int8dq", "int8wo"),
    )
    context_length: int | None = _setting(
        None, "The most tokens in a prompt and its output.", unset="the model's", at_least=2
    )
    json_model_override_args: str = _setting("{}", "A JSON object merged into the model's config.")
    device: str = _setting("auto", "Where the model runs.", choices=("auto", "cuda", "cpu"))
    base_gpu_id: int = _setting(0, "Which GPU to use.", at_least=0)
    chat_template: str | None = _setting(None, "A `.jinja` file.", unset="the tokenizer's")

    # The server
    host: str = _setting("127.0.0.1", "The address to listen on.")
    port: int = _setting(30000, "0 takes any free port.", at_least=0, at_most=65535)

    # Memory and scheduling
    mem_fraction_static: float | None = _setting(
        None,
        "The share of memory for weights and the KV cache.",
        unset="automatic",
        above=0,
        at_most=1,
    )
    max_running_requests: int | None = _setting(
        None,
        "The most requests that run at once. Others wait.",
        unset="256 on a GPU, 64 on a CPU",
        at_least=1,
        at_most=4096,
    )
    max_total_tokens: int | None = _setting(
        None, "The size of the KV cache, in tokens.", unset="automatic", at_least=1
    )
    chunked_prefill_size: int | None = _setting(
        None,
        "A step's token budget, shared by prompts and outputs. 0 or less: `--max-prefill-tokens`.",
        unset="automatic",
    )
    max_prefill_tokens: int = _setting(16384, "A cap on a step's token budget.", at_least=1)
    enable_mixed_chunk: bool = _setting(False, "Never needed: prompts and outputs share steps.")
    schedule_policy: str = _setting(
        "lpm",
        "Which waiting request runs next: that with the longest cached prefix, or the oldest.",
        aliases=("schedule_heuristic",),
        choices=("lpm", "fcfs"),
        absent=("random", "dfs-weight"),
    )
    schedule_conservativeness: float = _setting(
        1.0, "Spare pages kept for each running request before another is admitted.", at_least=0
    )

    # Requests and replies
    stream_interval: int = _setting(1, "The fewest tokens in a streamed event.", at_least=1)
    incremental_streaming_output: bool = _setting(
        False,
        "Native streams carry only what is new, rather than all so far.",
        aliases=("stream_output",),
    )
    random_seed: int | None = _setting(
        None,
        "Seeds the requests that bring no seed.",
        unset="random",
        at_least=-(2**63),
        at_most=2**63 - 1,
    )
    log_level: str = _setting(
        "info",
        "The least severe messages shown.",
        choices=_LOG_LEVELS,
        synonyms={"warn": "warning"},
    )
    log_level_http: str | None = _setting(
        None,
        "The same for the HTTP server. At `info` it logs a line for each request.",
        unset="`--log-level`",
        choices=_LOG_LEVELS,
        synonyms={"warn": "warning"},
    )
    enable_cache_report: bool = _setting(False, "Report cached tokens in OpenAI-style `usage`.")
    allow_auto_truncate: bool = _setting(
        False, "Cut a request that is too long, rather than refuse it."
    )
    sampling_defaults: str = _setting(
        "model",
        "Whose sampling defaults apply: those of the model's generation config, or OpenAI's.",
        choices=("model", "openai"),
    )
    skip_server_warmup: bool = _setting(False, "Start serving without a trial request.")

    # Kernels and fast paths
    attention_backend: str | None = _setting(
        None,
        "Which attention kernels run.",
        unset="the best for the device",
        choices=("triton", "torch_native", "flashinfer"),
        absent=_OTHER_ATTENTION_BACKENDS,
    )
    sampling_backend: str | None = _setting(
        None,
        "Which sampling kernels run.",
        unset="the best for the device",
        choices=("triton", "pytorch", "flashinfer"),
    )
    disable_flashinfer: bool = _setting(False, "Old spelling of `--attention-backend triton`.")
    disable_flashinfer_sampling: bool = _setting(
        False, "Old spelling of `--sampling-backend pytorch`."
    )
    disable_radix_cache: bool = _setting(False, "Never reuse a prefix.")
    disable_tree_attention: bool = _setting(
        False, "Read shared pages once for each sequence, rather than once for each step."
    )
    disable_overlap_schedule: bool = _setting(
        False, "Plan a step only after the one before it has finished."
    )
    disable_cuda_graph: bool = _setting(False, "Launch kernels one by one.")
    cuda_graph_max_bs: int | None = _setting(
        None,
        "The most tokens in a step that replays a CUDA graph.",
        unset="automatic",
        aliases=("cuda_graph_max_bs_decode",),
        at_least=1,
    )
    enable_torch_compile: bool = _setting(False, "Use `torch.compile`.")

    # SGLang's tuning knobs that mean nothing here
    page_size: int | None = _setting(None, "The kernels choose the page size.", no_effect=True)
    cuda_graph_bs: list[int] | None = _setting(  # noqa: RUF009
        None,
        "Graph sizes follow from `--cuda-graph-max-bs`.",
        aliases=("cuda_graph_bs_decode",),
        no_effect=True,
    )
    disable_cuda_graph_padding: bool = _setting(
        False, "A step replays the smallest graph that holds it.", no_effect=True
    )
    torch_compile_max_bs: int | None = _setting(
        None, "Compiling does not depend on the batch size.", no_effect=True
    )
    max_num_reqs: int | None = _setting(
        None, "`--max-running-requests` is the one cap on requests.", no_effect=True
    )

    def __init__(self, model_path: Any = None, **keywords: Any) -> None:
        given = _by_first_name({"model_path": model_path, **keywords})
        if "json_model_override_args" in given:
            given["json_model_override_args"] = _overrides_text(given["json_model_override_args"])
        if given.get("torchao_config") == "":  # SGLang's default
            del given["torchao_config"]
        for option in options():
            value = option.check(given[option.name]) if option.name in given else option.default
            setattr(self, option.name, value)

        if not self.model_path:
            raise ValueError("model_path: name a checkpoint folder or a Hugging Face hub id")
        if self.quantization and self.torchao_config:
            raise ValueError("torchao_config: quantization is given too; drop one")
        self.tokenizer_path = self.tokenizer_path or self.model_path
        self.served_model_name = self.served_model_name or self.model_path
        self._respell("disable_flashinfer", "attention_backend", "triton")
        self._respell("disable_flashinfer_sampling", "sampling_backend", "pytorch")

    @property
    def int8_scheme(self) -> str | None:
        """How the weights are quantised, whichever setting says so."""
        return self.quantization or self.torchao_config

    def _respell(self, switch: str, name: str, value: str) -> None:
        """Turns an old switch into the setting that replaced it."""
        if not getattr(self, switch):
            return
        if getattr(self, name) not in (None, value):
            raise ValueError(f"{switch}: contradicts {name}={getattr(self, name)!r}; drop one")
        logger.warning("%s is an old spelling of %s %s", flag_of(switch), flag_of(name), value)
        setattr(self, name, value)
        setattr(self, switch, False)

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> None:
        for option in options():
            option.add_flag(parser)

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls(**{option.name: getattr(args, option.name) for option in options()})

    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"http://{host}:{self.port}"


@dataclass(frozen=True)
class Option:
    """One field of `Settings`, as the keyword checks, the parser and the manual see it."""

    name: str
    kind: type  # str, int, float, bool, or list (of int)
    default: Any
    rule: Rule

    @property
    def flags(self) -> list[str]:
        return [flag_of(name) for name in (self.name, *self.rule.aliases)]

    @property
    def values(self) -> str:
        """What it takes, in words."""
        rule = self.rule
        if rule.choices:
            return "one of " + ", ".join(rule.choices)
        bounds = [("at least", rule.at_least), ("above", rule.above), ("at most", rule.at_most)]
        limits = " and ".join(f"{word} {bound}" for word, bound in bounds if math.isfinite(bound))
        return f"{_KIND_NAMES[self.kind]}, {limits}" if limits else _KIND_NAMES[self.kind]

    def check(self, given: Any) -> Any:
        """Returns the value to keep, in its one spelling."""
        rule, value = self.rule, given
        if self.kind is str and hasattr(value, "__fspath__"):
            value = str(value)
        elif self.kind is float and type(value) is int and abs(value) < 2**63:
            value = float(value)
        elif rule.choices and isinstance(value, str):
            value = rule.synonyms.get(value.lower(), value.lower())

        if value in rule.absent:
            instead = self.default or rule.unset
            logger.warning("%s %s is not in Sapwood: using %s", self.flags[0], value, instead)
            return self.default
        if not self._takes(value):
            raise ValueError(f"{self.name}: must be {self.values}, not {given!r}")
        if rule.no_effect and value != self.default:
            logger.warning("%s has no effect. %s", self.flags[0], rule.help)
            return self.default
        return value

    def _takes(self, value: Any) -> bool:
        rule = self.rule
        kind: Any = self.kind
        if type(value) is not kind:  # exact, since True is an int
            return False
        if isinstance(value, list):
            return all(type(item) is int for item in value)
        if isinstance(value, str):
            return not rule.choices or value in rule.choices
        # Messages carry 64-bit numbers. The comparison also turns away NaN and infinities.
        fits = -(2**63) <= value < 2**63
        return bool(fits and rule.at_least <= value <= rule.at_most and value > rule.above)

    def add_flag(self, parser: argparse.ArgumentParser) -> None:
        """The parser only converts. `check` judges the value, as it does for a keyword."""
        rule = self.rule
        text = f"No effect. {rule.help}" if rule.no_effect else rule.help
        if default := rule.unset or self.default:
            text += f" [{default}]"
        shape: dict[str, Any]
        if self.kind is bool:
            shape = {"action": "store_true"}
        elif self.kind is list:
            shape = {"type": int, "nargs": "+", "metavar": "N"}
        elif rule.choices:
            shape = {"metavar": "{" + ",".join(rule.choices) + "}"}
        else:
            shape = {"type": self.kind, "metavar": {str: "TEXT", int: "N", float: "X"}[self.kind]}
        parser.add_argument(*self.flags, default=self.default, help=text.replace("`", ""), **shape)


_KIND_NAMES: dict[type, str] = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "True or False",
    list: "a list of integers",
}


@cache
def options() -> tuple[Option, ...]:
    return tuple(
        Option(each.name, _kind_of(each.type), each.default, each.metadata["rule"])
        for each in fields(Settings)
    )


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _kind_of(annotation: Any) -> Any:
    if isinstance(annotation, UnionType):
        (annotation,) = set(get_args(annotation)) - {NoneType}
    return get_origin(annotation) or annotation


def _by_first_name(keywords: dict[str, Any]) -> dict[str, Any]:
    """Resolves aliases, and drops the keywords that ask for the default."""
    first_names = {
        name: option.name for option in options() for name in (option.name, *option.rule.aliases)
    }
    given: dict[str, Any] = {}
    for name, value in keywords.items():
        if name not in first_names:
            closest = difflib.get_close_matches(name, first_names, n=1)
            hint = f"; did you mean {closest[0]}?" if closest else ""
            raise ValueError(f"{name}: no such setting{hint}")
        if value is None:
            continue
        if first_names[name] in given:
            raise ValueError(f"{name}: another name for the same setting is given too; drop one")
        given[first_names[name]] = value
    return given


def _overrides_text(overrides: Any) -> str:
    """A dict or its JSON, as JSON."""
    problem = "json_model_override_args: must be a JSON object"
    try:
        text = overrides if isinstance(overrides, str) else json.dumps(overrides)
        is_object = isinstance(json.loads(text), dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{problem} ({error})") from None
    if not is_object:
        raise ValueError(f"{problem}, not {text}")
    return text

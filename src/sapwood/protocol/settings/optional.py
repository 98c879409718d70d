"""The settings of features that change how a model is held or run."""

from dataclasses import dataclass
from typing import Any

from sapwood.protocol.settings.option import setting

MAX_DRAFT_TOKENS = 32
HEAD_ALGORITHMS = ("nextn", "eagle", "eagle3")

_FOUR_BITS = ("int4", "w4a16", "4bit", "nf4", "bitsandbytes", "q4_0", "q4_k_m")
_EIGHT_BITS = ("int8", "w8a16", "8bit", "q8_0")


@dataclass(init=False, repr=False)
class QuantizationFlags:
    """Quantisation

    A checkpoint that comes quantised needs no flag.
    """

    quantization: str | None = setting(
        None,
        "`fp8` and `w8a8_int8` quantise the weights as they load. The others only confirm a "
        "checkpoint's format.",
        unset="the checkpoint's",
        choices=(
            "fp8",
            "w8a8_int8",
            "awq",
            "gptq",
            "compressed-tensors",
            "mxfp4",
            "modelopt",
            "gguf",
        ),
        synonyms={
            "awq_marlin": "awq",
            "gptq_marlin": "gptq",
            "modelopt_fp8": "modelopt",
            "modelopt_fp4": "modelopt",
        },
        instead=dict.fromkeys(_FOUR_BITS, "--torchao-config int4wo-128")
        | dict.fromkeys(_EIGHT_BITS, "--torchao-config int8wo, or --quantization w8a8_int8"),
    )
    torchao_config: str | None = setting(
        None,
        "Quantise as the weights load, by torchao's names. `int8dq` is `w8a8_int8`.",
        unset="none",
        choices=("int8dq", "int8wo", "fp8wo", *(f"int4wo-{size}" for size in (32, 64, 128, 256))),
    )
    kv_cache_dtype: str = setting(
        "auto",
        "The type of the KV cache. `auto` is the model's.",
        choices=("auto", "fp8_e4m3", "fp8_e5m2"),
        synonyms={"fp8": "fp8_e4m3"},
    )

    @property
    def scheme(self) -> str | None:
        """How the weights are quantised, whichever setting says so."""
        return self.quantization or self.torchao_config


@dataclass(init=False, repr=False)
class AdapterFlags:
    """LoRA adapters"""

    lora_paths: tuple[str, ...] = setting(
        (),
        "PEFT folders, GGUF files or hub ids to load, as `path` or `name=path`.",
        unset="none",
    )
    enable_lora: bool = setting(False, "Make room for adapters that are loaded later.")
    max_loras_per_batch: int = setting(
        8, "The most adapters on the device at once. Others are swapped in.", at_least=1, at_most=64
    )
    max_lora_rank: int | None = setting(
        None,
        "The highest rank that an adapter may have.",
        unset="that of `--lora-paths`, and at least 16, or 64 with `--enable-lora`",
        at_least=1,
        at_most=1024,
    )
    lora_target_modules: tuple[str, ...] = setting(
        (),
        "The matrices that an adapter may change, such as `q_proj` or `experts`, or `all`.",
        unset="all, but routed experts only if one of `--lora-paths` changes them",
    )
    max_loaded_loras: int | None = setting(
        None, "The most adapters held in host memory.", unset="1024", at_least=1
    )

    @property
    def has_adapters(self) -> bool:
        return self.enable_lora or bool(self.lora_paths)


@dataclass(init=False, repr=False)
class DeviceFlags:
    """More than one device"""

    tp_size: int = setting(
        1,
        "How many ranks share one copy of the model.",
        aliases=("tensor_parallel_size",),
        at_least=1,
        at_most=128,
    )
    dp_size: int = setting(
        1,
        "How many replicas of the model serve.",
        aliases=("data_parallel_size",),
        at_least=1,
        at_most=128,
    )
    load_balance_method: str = setting(
        "cache_aware",
        "How a request's replica is chosen.",
        choices=("cache_aware", "round_robin", "shortest_queue"),
    )
    gpu_id_step: int = setting(1, "The distance between the GPUs in use. 0 shares one.", at_least=0)
    nnodes: int = setting(1, "How many machines the ranks are spread over.", at_least=1)
    node_rank: int = setting(0, "Which of them this is. The first one serves.", at_least=0)
    dist_init_addr: str | None = setting(
        None, "`host:port` on the first machine, where ranks meet.", aliases=("nccl_init_addr",)
    )
    dist_timeout: int = setting(300, "Seconds that ranks wait for each other.", at_least=1)


@dataclass(init=False, repr=False)
class DecodingFlags:
    """Speculation and reproducible output"""

    speculative_algorithm: str = setting(
        "auto",
        "Where drafts come from: tokens seen before (`ngram`), a draft model (`standalone`), or a "
        "head beside n-grams (`nextn`, `eagle`, `eagle3`). `auto` takes a head if there is one.",
        choices=("auto", "ngram", "standalone", *HEAD_ALGORITHMS, "none"),
        synonyms={"mtp": "nextn"},
        lacking=("dflash", "dspark"),
    )
    speculative_draft_model_path: str | None = setting(
        None,
        "An EAGLE-3 or MTP head that was trained for the model, or the draft model of "
        "`standalone`, which must have the model's tokenizer.",
        aliases=("speculative_draft_model",),
    )
    speculative_draft_model_revision: str | None = setting(None, "Its branch, tag or commit.")
    speculative_draft_load_format: str | None = setting(
        None,
        "The format of its weights. `pt` reads pytorch_model.bin.",
        unset="`--load-format`",
        choices=("auto", "safetensors", "pt", "dummy"),
    )
    speculative_num_steps: int | None = setting(
        None,
        "The most tokens that a head drafts in a step.",
        unset="as many as pay",
        at_least=1,
        at_most=MAX_DRAFT_TOKENS,
    )
    speculative_num_draft_tokens: int = setting(
        15,
        "The longest draft. Its length adapts to acceptance and load, down to none. More than "
        f"{MAX_DRAFT_TOKENS}, as SGLang's trees have, counts as that.",
        at_least=1,
    )
    speculative_config: dict[str, Any] | None = setting(  # noqa: RUF009
        None, "vLLM's way to give the flags above: `method`, `model`, `num_speculative_tokens`."
    )
    enable_deterministic_inference: bool = setting(
        False, "Make a seeded request's tokens and logprobs independent of all other traffic."
    )

    @property
    def needs_draft_head(self) -> bool:
        """Whether one was asked for, rather than taken where it is found."""
        algorithm, path = self.speculative_algorithm, self.speculative_draft_model_path
        return algorithm in HEAD_ALGORITHMS or (algorithm == "auto" and path is not None)

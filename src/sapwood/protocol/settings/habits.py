"""The flags of vLLM and llama.cpp: which of ours each is, or what to do without it."""

from typing import NamedTuple


class Habit(NamedTuple):
    """With neither `ours` nor `needless`, it is refused."""

    ours: str = ""  # the flag that does the same, with the same value
    advice: str = ""
    needless: bool = False  # it asks for what happens anyway, or only tunes that engine
    takes_value: bool = False  # of a needless one


_SAME = {
    "--context-length": "--max-model-len -c --ctx-size",
    "--max-running-requests": "--max-num-seqs -np --parallel",
    "--chunked-prefill-size": "--max-num-batched-tokens -ub --ubatch-size",
    "--disable-cuda-graph": "--enforce-eager",
    "--disable-radix-cache": "--no-enable-prefix-caching --no-cache-prompt",
    "--model-path": "-m -hf --hf-repo",
    "--tokenizer-path": "--tokenizer",
    "--served-model-name": "-a --alias",
    "--quantization": "-q",
    "--speculative-config": "-sc",
    "--tp-size": "-tp",
    "--dp-size": "-dp",
    "--pp-size": "-pp",
    "--random-seed": "--seed",
    "--json-model-override-args": "--hf-overrides",
    "--lora-paths": "--lora-modules --lora",
    "--max-loras-per-batch": "--max-loras",
    "--max-loaded-loras": "--max-cpu-loras",
    "--is-embedding": "--embedding --embeddings",
    "--chat-template": "--chat-template-file",
    "--default-chat-template-kwargs": "--chat-template-kwargs",
    "--enable-cache-report": "--enable-prompt-tokens-details",
    "--enable-metrics": "--metrics",
    "--log-requests": "--enable-log-requests",
    "--log-level-http": "--uvicorn-log-level",
    "--ssl-certfile": "--ssl-cert-file",
    "--ssl-keyfile": "--ssl-key-file",
}
_NEEDLESS_SWITCHES = {
    "--enable-prefix-caching --cache-prompt": "prefixes are cached by default",
    "--enable-auto-tool-choice --jinja": "the chat template and tool calls are always on",
    "--enable-chunked-prefill -cb --cont-batching": "prompts and outputs always share steps",
    "--async-scheduling": "planning overlaps with the step before",
    "--enable-reasoning": "reasoning is found from the chat template",
    "--disable-log-requests": "requests are logged only under --log-requests",
    "--disable-log-stats": "--log-level warning silences the throughput lines",
    "--no-mmap --mlock": "weights are loaded in one way",
    "--no-context-shift": "the context never shifts",
    "-kvu --kv-unified": "all requests share one KV cache",
    "--rerank --reranking": "a model that embeds or classifies also reranks",
}
_NEEDLESS_VALUES = {
    "-ngl --gpu-layers --n-gpu-layers": "every layer is on the device that --device chooses",
    "-fa --flash-attn": "--attention-backend chooses the kernels",
    "-b --batch-size": "--chunked-prefill-size is a step's one budget",
    "--block-size": "the kernels choose the page size",
    "--swap-space": "--host-cache-gb sizes the cache in host memory",
    "--cache-reuse": "prefixes are cached by default",
    "--guided-decoding-backend": "llguidance enforces every constraint",
    "--distributed-executor-backend": "ranks are processes of the server's own",
    "--chat-template-content-format": "the template is tried, to find what it reads",
}
_REFUSED = {
    "--gpu-memory-utilization": (
        "drop it, and memory is sized for you, or give --mem-fraction-static, "
        "which counts the weights and the KV cache but not activations"
    ),
    "--kv-cache-memory-bytes --num-gpu-blocks-override": "give --max-total-tokens",
    "-ctk -ctv --cache-type-k --cache-type-v": "give --kv-cache-dtype fp8_e4m3, or drop it",
    "--task --runner --convert": "drop it, or give --is-embedding to embed with a generating model",
    "--generation-config": "give --sampling-defaults model, or openai",
    "--override-generation-config --temp --top-k --top-p --min-p --repeat-penalty "
    "--presence-penalty --frequency-penalty -n --predict --n-predict": (
        'give --preferred-sampling-params, such as \'{"temperature": 0.6, "top_k": 20}\''
    ),
    "--rope-scaling --rope-theta --rope-scale --rope-freq-base --yarn-orig-ctx": (
        "give the config's rope_scaling or rope_theta in --json-model-override-args"
    ),
    "-md --model-draft": (
        "n-gram drafts are on by default; for a draft model give "
        "--speculative-algorithm standalone and --speculative-draft-model-path"
    ),
    "--no-mmproj": "give --mmproj none",
    "-hff --hf-file": "give the file's name as the tag, as in owner/repo:FILE.gguf",
    "-t --threads": "set OMP_NUM_THREADS, or drop it",
    "-ts --tensor-split -sm --split-mode": "give --tp-size, which splits evenly",
    "-mg --main-gpu": "give --base-gpu-id",
    "--limit-mm-per-prompt --mm-processor-kwargs": (
        "drop it: the context, --max-image-pixels and --video-frames bound media"
    ),
    "--scheduling-policy": "give --schedule-policy, or --enable-priority-scheduling",
    "--api-key-file": "set SAPWOOD_API_KEY, or give --api-key",
    "--reasoning-format": "drop it, or give --reasoning-parser none",
}

HABITS: dict[str, Habit] = {
    flag: habit
    for flags, habit in [
        *((theirs, Habit(ours, f"give {ours}")) for ours, theirs in _SAME.items()),
        *((x, Habit("", f"drop it, since {why}", True)) for x, why in _NEEDLESS_SWITCHES.items()),
        *(
            (x, Habit("", f"drop it, since {why}", True, True))
            for x, why in _NEEDLESS_VALUES.items()
        ),
        *((theirs, Habit(advice=advice)) for theirs, advice in _REFUSED.items()),
    ]
    for flag in flags.split()
}

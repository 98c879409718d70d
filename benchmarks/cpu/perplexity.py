"""Perplexity in bfloat16 and under each quantisation.

Usage: python benchmarks/cpu/perplexity.py [MODEL] [--tokens 4096] [--only NAME ...]

The text is the Python Software Foundation's language reference, as every Python ships it for
`help()`. Passages are spread evenly over it, and each is scored on its own.
"""

import argparse
import math
import statistics
from pydoc_data.topics import topics

from schemes import SCHEMES
from tokenizers import Tokenizer

import sapwood

PASSAGE_TOKENS = 512


def perplexity(model: str, passages: list[list[int]], settings: dict[str, str]) -> float:
    with sapwood.Engine(model_path=model, device="cpu", dtype="bfloat16", **settings) as engine:
        replies = engine.generate(
            input_ids=passages,
            sampling_params={"max_new_tokens": 0},
            return_logprob=True,
            logprob_start_len=0,
        )
    scored = [reply["meta_info"]["input_token_logprobs"][1:] for reply in replies]
    return math.exp(-statistics.fmean(entry[0] for entries in scored for entry in entries))


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure what quantisation costs in perplexity.")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--only", nargs="+", choices=SCHEMES, default=SCHEMES)
    args = parser.parse_args()
    ids = Tokenizer.from_pretrained(args.model).encode("\n".join(topics.values())).ids
    count = max(1, args.tokens // PASSAGE_TOKENS)
    passages = [ids[i * len(ids) // count :][:PASSAGE_TOKENS] for i in range(count)]
    print(f"{args.model}, {count} passages of {PASSAGE_TOKENS} tokens")
    baseline = None
    for name in dict.fromkeys(["bfloat16", *args.only]):
        value = perplexity(args.model, passages, SCHEMES[name])
        baseline = baseline or value
        print(f"{name:<12} {value:8.4f} {value / baseline - 1:+7.2%}", flush=True)


if __name__ == "__main__":
    main()

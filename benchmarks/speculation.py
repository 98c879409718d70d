"""What speculation saves and costs, on real weights.

    python benchmarks/speculation.py HuggingFaceTB/SmolLM2-360M-Instruct
    python benchmarks/speculation.py HuggingFaceTB/SmolLM2-360M-Instruct \\
        --speculative-algorithm STANDALONE \\
        --speculative-draft-model-path HuggingFaceTB/SmolLM2-135M-Instruct

Two engines take turns, with drafts and without. The cache is flushed before each turn, so that no
draft comes from an earlier round.
"""

import argparse
import dataclasses
import inspect
import statistics
import textwrap
import time

import sapwood
from sapwood.engine.api.chat import chat_prompt
from sapwood.text.messages import checked_turns

PROSE = (
    "A coppice is a wood whose trees are cut to the ground every few years. Hazel, ash and sweet "
    "chestnut all answer by sending up straight poles from the stump, which the woodman harvests "
    "for fences, charcoal and tool handles. Because each patch is cut in a different winter, light "
    "reaches some part of the floor every spring, and violets, primroses and the butterflies that "
    "feed on them move from one clearing to the next. Left uncut, the canopy closes within twenty "
    "years and most of them are lost."
)
CODE = inspect.getsource(textwrap.indent)
COPYING = [
    f"{PROSE}\n\nRepeat the passage above word for word.",
    f"Rewrite this text, changing only the word 'woodman' to 'forester':\n\n{PROSE}",
    f"```python\n{CODE}```\nRename the argument `prefix` to `margin`. Give the whole function.",
]
CHAT = [
    "Why do leaves change colour in autumn?",
    "Write a short story about a lighthouse keeper.",
    "How should I prepare for a job interview?",
    "Explain what a hash table is.",
]


def workloads(batch_size):
    """By name: the calls, each of some questions and their sampling parameters."""
    greedy, random = {"temperature": 0}, {"temperature": 0.7}
    full = [f"{CHAT[i % len(CHAT)]} Reader {i} asks." for i in range(batch_size)]
    return {
        "copying": [([each], greedy | {"max_new_tokens": 160}) for each in COPYING],
        "chat": [([each], random | {"max_new_tokens": 96}) for each in CHAT],
        "batch": [(full, random | {"max_new_tokens": 48})],
    }


def run(engine, calls):
    """Seconds for each output token, tokens for each step, and the replies' ids."""
    asked = [
        (
            [
                chat_prompt(engine._core, checked_turns([{"role": "user", "content": q}])).token_ids
                for q in qs
            ],
            [params | {"sampling_seed": seed} for seed in range(len(qs))],
        )
        for qs, params in calls
    ]
    engine.flush_cache()
    steps_before, start_s = engine._core.load().num_steps, time.perf_counter()
    replies = [engine.generate(None, params, ids, progress_bar=False) for ids, params in asked]
    elapsed_s = time.perf_counter() - start_s
    outputs = [reply["output_ids"] for call in replies for reply in call]
    num_tokens = sum(map(len, outputs))
    num_steps = engine._core.load().num_steps - steps_before
    return elapsed_s / num_tokens, num_tokens / num_steps, outputs


def main(settings, names, num_rounds):
    without = dataclasses.replace(
        settings, speculative_algorithm="none", speculative_draft_model_path=None
    )
    with sapwood.Engine(server_args=settings) as ours, sapwood.Engine(server_args=without) as plain:
        all_calls = workloads(plain._core.info.max_running_requests)
        for engine in ours, plain:
            run(engine, [(CHAT[:1], {"max_new_tokens": 8})])
        for name in names:
            rounds = [[run(e, all_calls[name]) for e in (ours, plain)] for _ in range(num_rounds)]
            ratios = [theirs[0] / drafted[0] for drafted, theirs in rounds]
            drafted, theirs = rounds[-1]
            num_same = sum(a == b for a, b in zip(drafted[2], theirs[2], strict=True))
            print(
                f"{name}: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to "
                f"{max(ratios):.2f}) from {1 / theirs[0]:.0f} tokens a second; "
                f"{drafted[1] / theirs[1]:.2f}x the tokens a step; "
                f"{num_same} of {len(theirs[2])} replies are the same"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model_folder")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=workloads(0), default=list(workloads(0)))
    sapwood.ServerArgs.add_cli_args(parser)
    parser.set_defaults(max_total_tokens=65536)  # two must fit
    args = parser.parse_args()
    args.model_path = args.model_folder
    main(sapwood.ServerArgs.from_cli_args(args), args.only, args.rounds)

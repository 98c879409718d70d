"""What speculation saves on real weights, and what a step with a head's drafts costs on any.

    python benchmarks/speculation.py HuggingFaceTB/SmolLM2-360M-Instruct
    python benchmarks/speculation.py HuggingFaceTB/SmolLM2-360M-Instruct \\
        --speculative-algorithm STANDALONE \\
        --speculative-draft-model-path HuggingFaceTB/SmolLM2-135M-Instruct

Two engines take turns, with drafts and without. The cache is flushed before each turn, so that no
draft comes from an earlier round.

    python benchmarks/speculation.py benchmarks/shapes/qwen3.5-9b --load-format dummy --step-times

times a worker's steps instead, with drafts of a fixed length. Acceptance is simulated there: a bias
has the model and the head choose one token, so that every draft holds.
"""

import argparse
import copy
import dataclasses
import gc
import inspect
import random
import statistics
import textwrap
import time
from array import array
from itertools import count

import torch

import sapwood
from sapwood.engine.api.chat import chat_prompt
from sapwood.protocol.request import Request, Sampling
from sapwood.text.messages import checked_turns
from sapwood.worker.drafts.speculator import Costs, Speculator
from sapwood.worker.startup.build import start_worker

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
    greedy, warm = {"temperature": 0}, {"temperature": 0.7}
    full = [f"{CHAT[i % len(CHAT)]} Reader {i} asks." for i in range(batch_size)]
    return {
        "copying": [([each], greedy | {"max_new_tokens": 160}) for each in COPYING],
        "chat": [([each], warm | {"max_new_tokens": 96}) for each in CHAT],
        "batch": [(full, warm | {"max_new_tokens": 48})],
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


_ids = count()


def decoding(worker, num_requests, prompt_len):
    """Starts requests that go on for ever, and steps until all decode. Returns their ids."""
    head, rng = worker.runner.model.draft_head, random.Random(0)
    token_id = 0 if head is None or head.token_ids is None else int(head.token_ids[0])
    sampling, ids = (
        Sampling(0, logit_bias={token_id: 1e4}),
        [next(_ids) for _ in range(num_requests)],
    )
    prompts = [array("i", rng.choices(range(256), k=prompt_len)).tobytes() for _ in ids]
    worker.submit(
        [Request(id, x, 1024, sampling=sampling) for id, x in zip(ids, prompts, strict=True)]
    )
    started = set()
    while len(started) < num_requests:
        started.update(event.request_id for event in worker.step())
    return ids


def step_time(worker, num_requests, length, num_steps=40, prompt_len=512):
    """Seconds for a step in which the head drafts that many tokens, and the tokens it gives."""
    speculator, worker.speculator = worker.speculator, None
    ids = decoding(worker, num_requests, prompt_len)
    if length:  # at no cost, every draft is as long as it may be
        head = copy.copy(speculator.drafters[-1])
        head.token_cost = 0.0
        worker.speculator = Speculator([head], Costs(1e-9, 0.0), length)
    for _ in range(4):
        worker.step()
    start_s = time.perf_counter()
    num_tokens = sum(len(worker.step()) for _ in range(num_steps))
    elapsed_s = time.perf_counter() - start_s
    worker.abort(ids)
    worker.step()
    worker.flush_cache()
    worker.speculator = speculator
    return elapsed_s / num_steps, num_tokens / num_steps / num_requests


def prompts_time(worker):
    """Seconds to read two prompts of 4,096 tokens, or as many as fit."""
    length, times_s = min(4096, worker.runner.model.config.context_length - 1), []
    for rng in map(random.Random, range(5)):
        prompts = [array("i", rng.choices(range(256), k=length)).tobytes() for _ in range(2)]
        worker.submit([Request(next(_ids), prompt, 1) for prompt in prompts])
        start_s = time.perf_counter()
        while not worker.is_idle:
            worker.step()
        times_s.append(time.perf_counter() - start_s)
    return statistics.median(times_s)


def measure(settings, lengths):
    """By the case and the length of its drafts: seconds, and a request's tokens in a step."""
    worker, _ = start_worker(settings.split()[1])
    if any(lengths) and not worker.runner.head:
        raise SystemExit("--step-times needs a model with a draft head")
    found = {(f"{n} decoding", k): step_time(worker, n, k) for n in (1, 16) for k in lengths}
    full = worker.scheduler.policy.max_running
    found[f"{full} decoding", 0] = step_time(worker, full, 0, prompt_len=64)
    return found | {("prompts", 0): (prompts_time(worker), 1)}


def step_times(settings, length):
    plain = measure(without_drafts(settings), [0])
    gc.collect()  # the next worker takes what memory is free
    torch.cuda.empty_cache()
    for (case, k), (seconds, num_tokens) in measure(settings, [0, length]).items():
        plain_s, _ = plain[case, 0]
        how = f"{k} drafts ({num_tokens:.1f} tokens a step, simulated)" if k else "an idle head"
        print(f"{case}: {seconds / plain_s:.3f} times {plain_s * 1e3:.2f} ms, with {how}")


def without_drafts(settings):
    return dataclasses.replace(
        settings, speculative_algorithm="none", speculative_draft_model_path=None
    )


def main(settings, names, num_rounds):
    without = without_drafts(settings)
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
    parser.add_argument("--step-times", type=int, nargs="?", const=3, metavar="DRAFTS")
    sapwood.ServerArgs.add_cli_args(parser)
    parser.set_defaults(host_cache_gb=0)
    args = parser.parse_args()
    args.model_path = args.model_folder
    given = sapwood.ServerArgs.from_cli_args(args)
    if args.step_times:
        step_times(given, args.step_times)
    else:
        num_tokens = given.max_total_tokens or 65536  # two must fit
        main(dataclasses.replace(given, max_total_tokens=num_tokens), args.only, args.rounds)

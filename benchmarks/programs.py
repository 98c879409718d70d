"""How well programs use the prefix cache, and what a long batch of them costs the client.

    python benchmarks/programs.py HuggingFaceTB/SmolLM2-135M-Instruct

A hit rate is the share of the gens' prompt tokens that were not computed. Tokens that `cache` and
`fork` compute ahead count as computed. The allowed rate is that of a cache with no limit, which
computes each distinct prefix once and the last token of each prompt.
"""

import argparse
import random
import resource
import sys
import threading
import time

import sapwood as sgl
from sapwood.engine.inputs.text_files import load_text
from sapwood.lang.backend.engine import EngineBackend

TARGET = 0.95
NUM_THREADS = 96
WORDS = ["oak", "ash", "elm", "bark", "root", "leaf", "seed", "moss", "ring", "twig", "sap", "bud"]


class Recorder(EngineBackend):
    def __init__(self, engine):
        super().__init__(engine)
        self.exchanges = []

    def _request(self, body):
        reply = super()._request(body)
        self.exchanges.append((body, reply))
        return reply


def prose(draw, num_words):
    return " ".join(draw.choices(WORDS, k=num_words))


@sgl.function
def few_shot(s, shots, question):
    s += shots + "Q: " + question + "\nA:" + sgl.gen("answer", max_tokens=8, ignore_eos=True)


@sgl.function
def judge(s, essay):
    s += "Judge this essay.\n" + essay + "\n"
    forks = s.fork(4)
    forks += lambda i: f"Aspect {i}:" + sgl.gen("remark", max_tokens=12, ignore_eos=True)
    forks += "\nScore:" + sgl.gen("score", max_tokens=2, ignore_eos=True)
    forks.join()
    s += "Scores:" + ",".join(s["score"]) + "\nVerdict:" + sgl.gen("verdict", max_tokens=4)


@sgl.function
def count(s, number):
    s += "After " + str(number) + " comes" + sgl.gen("next", max_tokens=1)


def hit_rates(exchanges, tokenizer):
    """The rate reached, and the rate allowed."""
    tree = {}
    num_asked = num_computed = num_needed = 0
    for body, reply in exchanges:
        meta_info = reply["meta_info"]
        (ids,) = tokenizer.encode([body["text"]])
        assert len(ids) == meta_info["prompt_tokens"]
        num_computed += len(ids) - meta_info["cached_tokens"]
        if not body["sampling_params"]["max_new_tokens"]:
            continue
        branch, num_new = tree, 0
        for place, token_id in enumerate(ids + reply["output_ids"][:-1]):
            num_new += place < len(ids) and token_id not in branch
            branch = branch.setdefault(token_id, {})
        num_asked += len(ids)
        num_needed += max(num_new, 1)
    return 1 - num_computed / num_asked, 1 - num_needed / num_asked


def cache_use(engine, tokenizer, num_programs):
    draw = random.Random(0)
    shots = "".join(f"Q: {prose(draw, 24)}\nA: {prose(draw, 8)}\n" for _ in range(8))
    batches = {
        "few-shot": (few_shot.bind(shots=shots), "question", 24),
        "forks": (judge, "essay", 120),
    }
    is_met = True
    for name, (program, parameter, num_words) in batches.items():
        assert engine.flush_cache()
        recorder = Recorder(engine)
        items = [{parameter: prose(draw, num_words)} for _ in range(num_programs)]
        states = program.run_batch(items, backend=recorder, temperature=0)
        assert not any(state.error() for state in states)
        reached, allowed = hit_rates(recorder.exchanges, tokenizer)
        print(
            f"{name}: hit rate {reached:.1%} of an allowed {allowed:.1%} ({reached / allowed:.1%})"
        )
        is_met &= reached >= TARGET * allowed
    return is_met


def peak_mib():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def long_batch(engine, num_programs):
    threads_before, most_threads = threading.active_count(), 0
    peaks_mib, start_s = [peak_mib()], time.monotonic()
    items = [{"number": number} for number in range(num_programs)]
    states = count.run_batch(items, backend=engine, num_threads=NUM_THREADS, generator_style=True)
    for done, state in enumerate(states, 1):
        assert "next" in state
        most_threads = max(most_threads, threading.active_count() - threads_before)
        if done % max(num_programs // 4, 1) == 0:
            peaks_mib.append(peak_mib())
    num_left = threading.active_count() - threads_before
    print(f"{num_programs:,} programs in {time.monotonic() - start_s:.1f} s")
    print(f"threads: at most {most_threads} for num_threads={NUM_THREADS}, and {num_left} left")
    print("peak MiB, before and after each quarter:", *(f"{each:.0f}" for each in peaks_mib))
    return most_threads <= 2 * NUM_THREADS and not num_left


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--programs", type=int, default=64, help="for each hit rate")
    parser.add_argument("--batch", type=int, default=10_000, help="programs in the long batch")
    args = parser.parse_args()
    with sgl.Engine(args.model) as engine:
        is_bounded = long_batch(engine, args.batch)
        tokenizer, _ = load_text(sgl.ServerArgs(args.model).split()[1])
        return 0 if cache_use(engine, tokenizer, args.programs) and is_bounded else 1


if __name__ == "__main__":
    sys.exit(main())

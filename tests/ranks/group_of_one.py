"""`python -m tests.ranks.group_of_one MODEL DEVICE`: every collective, with no other rank.

It has a process of its own, since NCCL's shutdown waits for graphs that hold its work.
"""

import faulthandler
import os
import sys
import traceback
from array import array
from collections import Counter, defaultdict

import torch

from sapwood.protocol.request import LogprobOptions, Request, Sampling
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.ranks import collectives
from sapwood.worker.ranks.group import RankGroup
from sapwood.worker.startup.build import start_worker

PROMPTS = [list(range(3, 103)), [*range(3, 73), 9, 8, 7], [7]]


def run(worker, first_id=0):
    options = {"sampling": Sampling(temperature=0), "logprobs": LogprobOptions()}
    prompts = enumerate(PROMPTS, first_id)
    worker.submit([Request(id, array("i", ids).tobytes(), 12, **options) for id, ids in prompts])
    token_ids, logprobs = defaultdict(list), defaultdict(list)
    while not worker.is_idle:
        for event in worker.step():
            assert event.error is None, event.error
            token_ids[event.request_id] += event.token_ids
            logprobs[event.request_id] += [entry.logprob for entry in event.logprobs or ()]
    order = sorted(token_ids)
    return [token_ids[id] for id in order], torch.tensor([logprobs[id] for id in order])


def main(model, device):
    on_gpu, counts, wait = device == "cuda", Counter(), collectives._wait

    def count(work):
        counts["captured" if on_gpu and torch.cuda.is_current_stream_capturing() else "eager"] += 1
        wait(work)

    collectives._wait = count
    sizes = {"max_total_tokens": 2048, "chunked_prefill_size": 64, "cuda_graph_max_bs": 16}
    settings = ModelSettings(model, device=device, dtype="float32", max_running_requests=4, **sizes)
    alone, _ = start_worker(settings)  # kept: a graph that is collected can spoil a capture
    expected_ids, expected_logprobs = run(alone)
    assert not counts

    worker, info = start_worker(settings, group=RankGroup(0, 1, [], "127.0.0.1", "127.0.0.1"))
    runner = worker.runner
    backend = type(runner.model.collectives._backend).__name__
    print(backend, dict(counts), "graphs of", runner.graph_sizes, flush=True)
    assert backend == ("ProcessGroupNCCL" if on_gpu else "ProcessGroupGloo")
    assert info.cuda_graphs == on_gpu
    per_step = 1 + 2 * runner.model.config.num_layers
    assert counts["captured"] == per_step * len(runner.graph_sizes)
    for index, name in enumerate(["first", "cached", "recaptured"]):
        if name == "recaptured":  # as resuming memory does
            assert worker.flush_cache()  # a capture spoils page 0
            with torch.inference_mode():
                runner.recapture()
        token_ids, logprobs = run(worker, 10 * index)
        assert token_ids == expected_ids, f"the {name} round: {token_ids} for {expected_ids}"
        error = (logprobs - expected_logprobs).abs().max().item()
        assert error < 1e-3, f"the {name} round: logprobs differ by {error}"
        print(f"The {name} round agrees", flush=True)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(240, exit=True)
    try:
        main(*sys.argv[1:])
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)

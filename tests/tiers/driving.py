"""Workers with lower tiers, in this process, and what they answer."""

import random
from itertools import count

from sapwood.protocol.request import LogprobOptions, Sampling
from tests.scheduler.audit import audit
from tests.worker.test_loop import joined, make_request, make_worker

_ids = count(1)


def exact_worker(folder, **settings):
    """Without a host tier, unless it is given one."""
    defaults = {"enable_deterministic_inference": True, "host_cache_gb": 0.0}
    return make_worker(folder, **defaults | {"disable_cuda_graph": True} | settings)


def tokens(length, seed=0):
    return random.Random(seed).choices(range(3, 256), k=length)


def answers(worker, prompts, max_new_tokens=4, **fields):
    """For each: its tokens with their logprobs, and how many of its prompt's were cached."""
    fields = {"sampling": Sampling(1.0), "logprobs": LogprobOptions(num_top=3)} | fields
    requests = [make_request(next(_ids), each, max_new_tokens, **fields) for each in prompts]
    events = {request.id: [] for request in requests}
    worker.submit(requests)
    while not worker.is_idle:
        for event in worker.step():
            events[event.request_id].append(event)
        audit(worker.scheduler)
    assert worker.load().used_tokens == 0
    return [
        ((joined(own, "token_ids"), joined(own, "logprobs")), own[-1].num_cached)
        for own in events.values()
    ]


def answer(worker, prompt, **fields):
    return answers(worker, [prompt], **fields)[0]


def written(worker):
    worker.runner.mover.stores.finish_writes()
    return worker


def entries_in(folder):
    """The files of pages, oldest last, without those that remember the weights."""
    files = [path for path in folder.glob("*/??/*") if path.stat().st_size > 100]
    return sorted(files, key=lambda path: -path.stat().st_mtime_ns)

"""Runs a checkpoint in a real worker, with chunks and the prefix cache, against transformers."""

from array import array
from collections import defaultdict

import torch

from sapwood.protocol.request import LogprobOptions, Request, Sampling
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.startup.build import start_worker
from tests.models.driving import random_ids, their_model

PROMPT = random_ids(100)
# The first fills the cache. The others then run together, and share a page and more of it.
PROMPTS = [PROMPT, [*PROMPT[:70], *random_ids(9, seed=1)], [*PROMPT[:80], 5]]


def logprob_errors(
    folder, oracle, prompts=PROMPTS, num_new=4, *, backend=None, graphs=False, **settings
):
    """How far from the oracle's is each logprob, of the first prompt and of all replies."""
    defaults = {"dtype": "float32", "max_total_tokens": 1024, "chunked_prefill_size": 32}
    worker, info = start_worker(ModelSettings(folder, **defaults | settings), backend)
    assert info.cuda_graphs == graphs
    first, *others = (
        Request(
            id,
            array("i", prompt).tobytes(),
            num_new,
            sampling=Sampling(temperature=0),
            logprobs=LogprobOptions(prompt_start=len(prompt) - 1 if id else 0),
        )
        for id, prompt in enumerate(prompts)
    )
    events = defaultdict(list)
    for requests in ([first], others):
        worker.submit(requests)
        while not worker.is_idle:
            for event in worker.step():
                events[event.request_id].append(event)

    model, errors = their_model(oracle), []
    for id, prompt in enumerate(prompts):
        own = events[id]
        assert own[-1].error is None, own[-1].error
        assert (max(event.num_cached for event in own) >= 64) == (id > 0)
        token_ids = torch.tensor(prompt + [token for event in own for token in event.token_ids])
        entries = [x for event in own for x in event.prompt_logprobs or ()]
        entries += [x for event in own for x in event.logprobs or ()]
        assert len(entries) == num_new + (0 if id else len(prompt) - 1)
        with torch.no_grad():
            logprobs = model(token_ids[None], use_cache=False).logits[0, :-1].log_softmax(1)
        expected = logprobs.gather(1, token_ids[1:, None])[-len(entries) :, 0]
        errors.append(torch.tensor([entry.logprob for entry in entries]) - expected)
    return torch.cat(errors).abs()

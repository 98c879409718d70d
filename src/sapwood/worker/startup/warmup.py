"""Leaves nothing to compile or capture while a user waits."""

import logging
import time
from array import array

import torch

from sapwood.protocol.request import LogprobOptions, Request, Sampling
from sapwood.protocol.settings import ModelSettings
from sapwood.scheduler.sequence import Sequence
from sapwood.scheduler.step import Step
from sapwood.worker.loop import Worker
from sapwood.worker.sampling.head import SCORED_ROWS
from sapwood.worker.startup.sizing import Sizes, max_graph_tokens, step_sizes

logger = logging.getLogger(__name__)


def warm_up(worker: Worker, settings: ModelSettings, sizes: Sizes) -> None:
    executor, runner, started_s = worker.executor, worker.runner, time.perf_counter()
    graph_sizes = step_sizes(max_graph_tokens(settings, runner.model.config, sizes))
    if executor.backend.preparing is not None:
        logger.info("Preparing GPU kernels")
        with executor.preparing():
            run_every_kernel(worker, sizes)
    logger.debug("Kernels ready after %.1f s", time.perf_counter() - started_s)
    # Now for real, which loads the libraries' kernels. Logprobs need tokens that were truly drawn.
    run_every_kernel(worker, sizes, LogprobOptions(prompt_start=0, num_top=1))
    logger.debug("Dummy runs done after %.1f s", time.perf_counter() - started_s)
    if runner.device.type == "cuda":
        if runner.replayable and not settings.disable_cuda_graph:
            executor.capture(graph_sizes)
        torch.cuda.synchronize()
        torch.set_num_threads(1)  # from now on the host only copies a few small arrays
    logger.debug("Warm after %.1f s", time.perf_counter() - started_s)


def run_every_kernel(worker: Worker, sizes: Sizes, logprobs: LogprobOptions | None = None) -> None:
    """Dummy runs that launch every variant. Sizes between powers of two share theirs."""
    executor, runner = worker.executor, worker.runner
    generates = runner.model.config.task == "generate"
    finish = executor.logits if generates else runner.model.pool
    max_logit_rows = max(SCORED_ROWS, sizes.max_running)
    powers = [1 << bits for bits in range(sizes.max_step_tokens.bit_length())]
    between = [power + 1 for power in powers]
    for size in sorted({*powers, *between, sizes.max_rows}, reverse=True):
        hidden = executor.dummy_run(size)
        if size <= 2 * max_logit_rows:
            finish(rows := hidden[:max_logit_rows])
            if runner.adapters:
                finish(rows, rows.new_full((len(rows),), -1, dtype=torch.int32))
    if not generates:
        return
    # A made-up request, whose id is no real one's.
    sampling = Sampling(top_p=0.5, presence_penalty=1.0, logit_bias={0: 1.0})
    request = Request(-2, array("i", [0, 0]).tobytes(), 1, sampling=sampling, logprobs=logprobs)
    sequence, step = Sequence(request), Step(2)
    sequence.row = 0
    step.add(sequence, 2)
    worker.head.launch(step, hidden.new_zeros(2, hidden.shape[1]))
    if worker.head.sampler.processors:  # after which the logits are float32
        logits = hidden.new_zeros(1, runner.model.config.vocab_size, dtype=torch.float32)
        worker.head.sampler.draw(logits, [sequence], keep_scores=False)

"""The server's own requests, which show that the whole engine works."""

from sapwood.engine.core import Core
from sapwood.engine.inputs.generate_input import GenerateInput
from sapwood.engine.inputs.job import Job, JobOptions
from sapwood.engine.inputs.params import SamplingParams
from sapwood.engine.outputs.delta import Delta
from sapwood.protocol.errors import StartupError, WorkerError

_WARMUP_TOKENS = 8
_CPU_WARMUP_TOKENS = 1  # nothing is compiled there, and each step reads all the weights


def trial_job(core: Core, num_tokens: int, num_prompts: int = 1) -> Job:
    """Works with any vocabulary and no tokenizer. A prompt of one token never hits the cache."""
    most = min(num_tokens, core.info.max_request_tokens - 1)
    # All of these, whatever --preferred-sampling-params says.
    params = SamplingParams(
        max_new_tokens=most, n=1, min_new_tokens=0, temperature=0, ignore_eos=True
    )
    inputs = [GenerateInput(input_ids=[0], sampling_params=params)] * num_prompts
    return core.prepare(inputs, JobOptions(log_metrics=False, pools=core.info.task != "generate"))


def check_trial(result: Delta) -> None:
    if result.status_code:
        raise WorkerError(result.error)


def warm_up(core: Core) -> None:
    """Every policy spreads such short prompts evenly, so each replica gets one."""
    count = _CPU_WARMUP_TOKENS if core.info.device == "cpu" else _WARMUP_TOKENS
    try:
        for result in core.submit(trial_job(core, count, core.settings.dp_size)).results():
            check_trial(result)
    except WorkerError as error:
        raise StartupError(f"the warm-up request failed: {error}") from error
    core.flush_cache()  # the first user finds the cache as it would be without a warm-up

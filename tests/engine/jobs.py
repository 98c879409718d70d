"""Checks requests without starting a worker."""

import msgspec

from sapwood.engine.adapters import Adapters
from sapwood.engine.inputs.checks import Checker
from sapwood.engine.inputs.job import NATIVE
from sapwood.engine.inputs.reading import PromptReader
from sapwood.engine.inputs.sessions import Sessions
from sapwood.protocol.messages import WorkerInfo
from sapwood.protocol.settings import Settings
from tests.text import samples

TOKENIZER = samples.wrapped(samples.byte_level())
VOCAB_SIZE = 400

_INFO = WorkerInfo(
    architecture="LlamaForCausalLM",
    model_type="llama",
    vocab_size=VOCAB_SIZE,
    eos_token_ids=[9],
    generation_config={},
    context_length=200,
    max_total_tokens=1000,
    max_request_tokens=200,
    max_running_requests=8,
    device="cpu",
    device_name="cpu",
    dtype="float32",
    attention_backend="torch_native",
    sampling_backend="pytorch",
    cuda_graphs=False,
    overlap=False,
)


def job_of(body, dialect=NATIVE, *, tokenizer=TOKENIZER, info=None, tenant="", **settings):
    info = msgspec.structs.replace(_INFO, **info or {})
    settings = Settings("model", **settings)
    reader = PromptReader(settings, info, tokenizer, None)
    adapters = Adapters(settings, supervisor=None)
    return Checker(settings, info, tokenizer, reader, {tenant: Sessions()}, adapters).job(
        body, dialect, tenant
    )

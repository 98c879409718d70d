"""Checks requests without starting a worker."""

import msgspec

from sapwood.engine.adapters import AdapterRegistry
from sapwood.engine.api.bodies import GenerateBody, bare_names
from sapwood.engine.inputs.checks import Checker
from sapwood.engine.inputs.generate_input import inputs_of
from sapwood.engine.inputs.reading import PromptReader
from sapwood.engine.inputs.sessions import Sessions
from sapwood.protocol.messages import WorkerInfo
from sapwood.protocol.schema import from_python
from sapwood.protocol.settings import ModelSettings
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


def asked_in(body, **options):
    """The arguments of `Core.prepare` for the fields of /generate."""
    with bare_names():
        typed = from_python(body, GenerateBody)
    inputs = inputs_of(typed, is_trusted=options.get("is_trusted", False))
    return inputs, msgspec.structs.replace(typed.options(), **options)


def job_of(body, options=None, *, tokenizer=TOKENIZER, info=None, tenant="", **settings):
    info = msgspec.structs.replace(_INFO, **info or {})
    settings = ModelSettings("model", **settings)
    reader = PromptReader(settings, info, tokenizer, None)
    adapters = AdapterRegistry(settings, supervisor=None)
    checker = Checker(settings, info, tokenizer, reader, {tenant: Sessions()}, adapters.find)
    return checker.job(*asked_in(body, tenant=tenant, **options or {}))

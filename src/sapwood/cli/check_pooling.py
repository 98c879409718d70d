"""`sapwood check` of a model that embeds or classifies."""

import torch

from sapwood.cli import check_gguf
from sapwood.engine.api.pooling import PoolingBody, vector_of
from sapwood.engine.core import Core
from sapwood.models.config import ModelConfig, read_config
from sapwood.models.fallback.pooled import PooledReference
from sapwood.protocol.errors import RequestError, StartupError
from sapwood.protocol.messages import WorkerInfo
from sapwood.protocol.settings import ModelSettings

# Of a difference's length to the vector's. 0.045 is a cosine of 0.999.
_TOLERANCES = {"float32": 0.0002, "int16": 0.005, "float16": 0.02, "bfloat16": 0.1}
_QUANTIZED_TOLERANCE = 0.3


def check_pooling(
    config: ModelConfig,
    settings: ModelSettings,
    original: ModelSettings | None,
    prompt: list[int],
    tolerance: float | None,
) -> bool:
    """The prompt and some of its starts run together, so that each lies beside others."""
    reference = original and PooledReference(read_config(original), original)
    lengths = sorted({max(2, len(prompt) // share) for share in (1, 2, 5, 20)})
    prompts = [prompt[: length - 1] + prompt[-1:] for length in lengths]
    ours, info = _pooled(settings, prompts)
    if reference:
        theirs, against = reference.pooled(prompts), "transformers'"
    else:
        theirs, against = (
            _pooled(check_gguf.decoded(settings).split()[1], prompts)[0],
            check_gguf.NAME,
        )
    # A lone score may be near 0 by chance.
    sizes = theirs.norm(dim=1).clamp(min=float(config.task == "classify"))
    differences = (ours - theirs).norm(dim=1) / sizes

    if tolerance is None:
        tolerance = _QUANTIZED_TOLERANCE if config.is_quantized else _TOLERANCES[info.dtype]
    print(f"{config.architecture} in {info.dtype} on {info.device_name}")
    print(f"Its {'vectors' if info.task == 'embed' else 'scores'}, against {against} in float32:")
    for length, difference in zip(lengths, differences.tolist(), strict=True):
        print(f"  {length:5} tokens  relative difference {difference:.6f}")
    passed = bool((differences <= tolerance).all())
    print(f"{'Passed' if passed else 'Failed'}: the tolerance for each is {tolerance}")
    return passed


def _pooled(settings: ModelSettings, prompts: list[list[int]]) -> tuple[torch.Tensor, WorkerInfo]:
    core = Core(settings)
    try:
        job = PoolingBody(input_ids=prompts).job(core, is_trusted=True)
        vectors = [torch.tensor(vector_of(each)) for each in core.submit(job).results()]
    except RequestError as error:
        raise StartupError(f"the prompt cannot be read ({error}): see --prompt-tokens") from None
    finally:
        core.shutdown()
    return torch.stack(vectors), core.info

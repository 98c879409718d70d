"""`sapwood check` of a model that embeds or classifies."""

import torch

from sapwood.engine.api.pooling import PoolingBody, vector_of
from sapwood.engine.core import Core
from sapwood.models.config import ModelConfig
from sapwood.models.fallback.pooled import PooledReference
from sapwood.protocol.errors import RequestError, StartupError
from sapwood.protocol.settings import ModelSettings

# Of a difference's length to the vector's. 0.045 is a cosine of 0.999.
_TOLERANCES = {"float32": 0.0002, "int16": 0.005, "float16": 0.02, "bfloat16": 0.1}
_QUANTIZED_TOLERANCE = 0.3


def check_pooling(
    config: ModelConfig, settings: ModelSettings, prompt: list[int], tolerance: float | None
) -> bool:
    """The prompt and some of its starts run together, so that each lies beside others."""
    reference = PooledReference(config, settings)
    lengths = sorted({max(2, len(prompt) // share) for share in (1, 2, 5, 20)})
    prompts = [prompt[: length - 1] + prompt[-1:] for length in lengths]
    core = Core(settings)
    try:
        job = PoolingBody(input_ids=prompts).job(core, is_trusted=True)
        ours = torch.stack([torch.tensor(vector_of(each)) for each in core.submit(job).results()])
    except RequestError as error:
        raise StartupError(f"the prompt cannot be read ({error}): see --prompt-tokens") from None
    finally:
        core.shutdown()
    theirs, info = reference.pooled(prompts), core.info
    # A lone score may be near 0 by chance.
    sizes = theirs.norm(dim=1).clamp(min=float(config.task == "classify"))
    differences = (ours - theirs).norm(dim=1) / sizes

    if tolerance is None:
        tolerance = _QUANTIZED_TOLERANCE if config.is_quantized else _TOLERANCES[info.dtype]
    print(f"{config.architecture} in {info.dtype} on {info.device_name}")
    print(
        f"Its {'vectors' if info.task == 'embed' else 'scores'}, against transformers' in float32:"
    )
    for length, difference in zip(lengths, differences.tolist(), strict=True):
        print(f"  {length:5} tokens  relative difference {difference:.6f}")
    passed = bool((differences <= tolerance).all())
    print(f"{'Passed' if passed else 'Failed'}: the tolerance for each is {tolerance}")
    return passed

"""What a checkpoint has to say about every request."""

import numpy as np
from msgspec.structs import replace

from sapwood.models.config import ModelConfig
from sapwood.protocol.request import Request


def as_checkpoint_says(request: Request, config: ModelConfig) -> Request:
    if config.token_bias:
        bias = dict(request.sampling.logit_bias)
        for token_id, value in config.token_bias.items():
            bias[token_id] = bias.get(token_id, 0) + value
        request = replace(request, sampling=replace(request.sampling, logit_bias=bias))
    # No earlier token sees the padding, so it need not be computed.
    if config.unscored_id is not None and not config.reads_whole_prompts:
        length = num_pooled(request, config)
        request = replace(
            request, prompt=np.frombuffer(request.prompt, np.int32)[:length].tobytes()
        )
    return request


def num_pooled(request: Request, config: ModelConfig) -> int:
    """The length of a prompt without the padding that ends it, which a classifier passes over."""
    ids = np.frombuffer(request.prompt, np.int32)
    if config.unscored_id is None:
        return len(ids)
    last = np.flatnonzero(ids != config.unscored_id).max(initial=0)
    return max([int(last) + 1, *(span.start + span.length for span in request.spans)])

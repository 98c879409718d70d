"""What `sapwood check` compares a GGUF file with. transformers leaves out some of its keys."""

from dataclasses import fields

from sapwood.protocol.settings import ModelSettings, ServerArgs
from sapwood.protocol.settings.declared import MediaFlags, ModelFlags

NAME = "PyTorch's on the decoded weights"


def decoded(settings: ModelSettings, dtype: str = "float32") -> ServerArgs:
    """The `gguf` package then decodes the weights, and no kernel, cache or chunk has a part."""
    names = [each.name for group in (ModelFlags, MediaFlags) for each in fields(group)]
    plain = {
        "device": "cpu",
        "dtype": "bfloat16" if dtype == "bfloat16" else "float32",  # a CPU is slow in float16
        "attention_backend": "torch_native",
        "speculative_algorithm": "none",
        "disable_radix_cache": True,
        "chunked_prefill_size": -1,
    }
    own = {name: getattr(settings, name) for name in names}
    return ServerArgs(**own | plain).replace(commits=settings.commits)

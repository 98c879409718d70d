"""Sapwood: a serving engine and a programming language for language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sapwood.global_config import global_config
from sapwood.version import __version__

if TYPE_CHECKING:
    from sapwood.engine.api.offline import Engine
    from sapwood.lang.api import (
        assistant,
        assistant_begin,
        assistant_end,
        flush_cache,
        function,
        gen,
        gen_int,
        gen_string,
        get_server_args,
        get_server_info,
        image,
        select,
        separate_reasoning,
        set_default_backend,
        system,
        system_begin,
        system_end,
        user,
        user_begin,
        user_end,
        video,
    )
    from sapwood.lang.backend.anthropic import Anthropic
    from sapwood.lang.backend.endpoint import RuntimeEndpoint
    from sapwood.lang.backend.litellm import LiteLLM
    from sapwood.lang.backend.openai import OpenAI
    from sapwood.lang.backend.runtime import Runtime
    from sapwood.lang.backend.vertexai import VertexAI
    from sapwood.lang.choices import (
        greedy_token_selection,
        token_length_normalized,
        unconditional_likelihood_normalized,
    )
    from sapwood.protocol.settings import ServerArgs

__all__ = [
    "Anthropic",
    "Engine",
    "LiteLLM",
    "OpenAI",
    "Runtime",
    "RuntimeEndpoint",
    "ServerArgs",
    "VertexAI",
    "__version__",
    "assistant",
    "assistant_begin",
    "assistant_end",
    "flush_cache",
    "function",
    "gen",
    "gen_int",
    "gen_string",
    "get_server_args",
    "get_server_info",
    "global_config",
    "greedy_token_selection",
    "image",
    "select",
    "separate_reasoning",
    "set_default_backend",
    "system",
    "system_begin",
    "system_end",
    "token_length_normalized",
    "unconditional_likelihood_normalized",
    "user",
    "user_begin",
    "user_end",
    "video",
]

# Imported on first use, so that `import sapwood` costs nothing. The rest are in `lang.api`.
_HOMES = {
    "Engine": "engine.api.offline",
    "ServerArgs": "srt.server_args",
    "Anthropic": "lang.backend.anthropic",
    "LiteLLM": "lang.backend.litellm",
    "OpenAI": "lang.backend.openai",
    "Runtime": "lang.backend.runtime",
    "RuntimeEndpoint": "lang.backend.endpoint",
    "VertexAI": "lang.backend.vertexai",
    "greedy_token_selection": "lang.choices",
    "token_length_normalized": "lang.choices",
    "unconditional_likelihood_normalized": "lang.choices",
}


def __getattr__(name: str) -> Any:
    if name in ("lang", "srt", "utils"):
        return import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'lang.api')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

"""/api/tags, /api/ps, /api/show, /api/pull and /api/version. None of them loads a model."""

import hashlib
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import lru_cache

from msgspec import Struct

from sapwood.engine.adapters import LATEST
from sapwood.engine.inputs.generate_input import ModelName
from sapwood.engine.inputs.text_files import load_text
from sapwood.protocol.errors import StartupError, WorkerError
from sapwood.protocol.footprint import Outline
from sapwood.protocol.json import Json
from sapwood.server.catalog.catalog import MAX_MODELS
from sapwood.server.catalog.model import HostedModel
from sapwood.server.http.call import HttpCall
from sapwood.server.http.routing import Routes
from sapwood.text.chat import JinjaTemplate
from sapwood.version import __version__

# Clients choose what to send by Ollama's version. This one has all the fields that are read here.
API_VERSION = "0.12.11"
_STARTED_AT = datetime.now(UTC).isoformat()
_NEVER_S = 100 * 365 * 86400

routes = Routes(inert=True)


class NamingBody(Struct):
    model: ModelName | None = None
    name: ModelName | None = None  # its older spelling
    verbose: bool = False  # these two change nothing
    stream: bool = True


@routes.add("GET", "/api/version")
async def ollama_version(call: HttpCall) -> dict[str, str]:
    """The version of Ollama whose API this follows, and Sapwood's own."""
    return {"version": API_VERSION, "sapwood": __version__}


@routes.add("GET", "/api/tags")
async def ollama_tags(call: HttpCall) -> dict[str, list[Json]]:
    """Lists the models and their adapters, in Ollama's format."""
    entries = [
        _entry(model, name) | {"modified_at": _STARTED_AT}
        for model in call.server.catalog.models
        for name in (model.name, *model.adapter_names)
    ]
    return {"models": entries}


@routes.add("GET", "/api/ps")
async def ollama_ps(call: HttpCall) -> dict[str, list[Json]]:
    """Lists the models that are loaded, in Ollama's format."""
    entries = []
    for model in call.server.catalog.models:
        if core := model.core:
            idle_for_s = 0 if model.is_busy else time.monotonic() - model.used_s
            expiry_s = time.time() + min(model.idle_s - idle_for_s, _NEVER_S)
            facts = {
                "size_vram": model.memory_bytes * (core.info.device != "cpu"),
                "context_length": core.info.recipe.longest(core.info.max_request_tokens),
                "expires_at": datetime.fromtimestamp(expiry_s, UTC).isoformat(),
            }
            entries.append(_entry(model, model.name) | facts)
    return {"models": entries}


@routes.add("POST", "/api/show", example={}, inert=False)
async def ollama_show(call: HttpCall, body: NamingBody) -> Json:
    """Describes a model, in Ollama's format."""
    model, outline = _outlined(call, body)
    template = model.core.chat_template if model.core else await call.run(_template_of, model)
    family = outline.model_type
    return {
        "modified_at": _STARTED_AT,
        "template": template.source if template else "",
        "details": _details(model),
        "model_info": {
            "general.architecture": family,
            "general.basename": model.name,
            "general.parameter_count": outline.num_parameters,
            f"{family}.context_length": outline.max_request_tokens,
            f"{family}.embedding_length": outline.hidden_size,
        },
        "capabilities": [*_capabilities(model, template)],
    }


@routes.add("POST", "/api/pull", example={}, inert=False)
async def ollama_pull(call: HttpCall, body: NamingBody) -> dict[str, str]:
    """Succeeds for a model that is served, and downloads nothing."""
    _outlined(call, body)
    return {"status": "success"}


def _outlined(call: HttpCall, body: NamingBody) -> tuple[HostedModel, Outline]:
    model = call.served(body.model or body.name)
    if model.outline is None:
        raise WorkerError(f"{model.name} has failed: {model.failure}")
    return model, model.outline


@lru_cache(maxsize=MAX_MODELS)
def _template_of(model: HostedModel) -> JinjaTemplate | None:
    try:
        return load_text(model.settings)[1]
    except StartupError as error:
        raise WorkerError(f"{model.name} cannot be read: {error}") from None


def _capabilities(model: HostedModel, template: JinjaTemplate | None) -> Iterator[str]:
    assert model.outline is not None
    if model.outline.purpose == "generate":
        yield "completion"
        yield from ["tools"] * bool(template)  # a template that lacks them is given them
        yield from ["thinking"] * bool(template and template.reasoning_format)
    yield from ["embedding"] * (model.outline.purpose == "embed")
    yield from ["vision"] * model.outline.reads_images


def _entry(model: HostedModel, name: str) -> Json:
    tagged = name if ":" in name else name + LATEST
    identity = ascii([name, model.settings.model_path, model.settings.commits])
    return {
        "name": tagged,
        "model": tagged,
        "size": model.memory_bytes or (model.share.own_bytes if model.share else 0),
        "digest": hashlib.sha256(identity.encode()).hexdigest(),
        "details": _details(model),
    }


def _details(model: HostedModel) -> Json:
    outline = model.outline
    family, count = (outline.model_type, outline.num_parameters) if outline else ("", 0)
    return {
        "parent_model": "",
        "format": "safetensors",
        "family": family,
        "families": [family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
        "quantization_level": outline.quantization if outline else "",
    }

"""Works out, without loading the model, what in a run's settings and files decides its answers."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from sapwood.models.adapters.config import named_paths
from sapwood.models.checkpoint import Checkpoint
from sapwood.protocol.json import Json
from sapwood.protocol.settings import ModelSettings, flag_of
from sapwood.storage.provenance import Provenance

# Devices, kernels and batching are not here: they change only the rounding, as other traffic does.
DECISIVE_SETTINGS = """
    served_model_name weight_version load_format dtype quantization torchao_config kv_cache_dtype
    context_length json_model_override_args model_impl is_embedding video_frames
    tokenizer_mode skip_tokenizer_init default_chat_template_kwargs allow_auto_truncate
    random_seed sampling_defaults preferred_sampling_params tool_call_parser reasoning_parser
    constrained_json_whitespace_pattern disable_regex_jump_forward custom_logit_processors
"""
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "[0-9]_*/*")
_CONFIGS = ("*config*.json", "modules.json")
_TOKENIZER = (
    *("tokenizer*", "*_tokens*.json", "vocab.*", "merges.txt", "tekken.json", "*.model"),
    *("chat_template.*", "additional_chat_templates/*"),
)
_NUM_SAMPLES, _SAMPLE_BYTES = 1024, 64 << 10  # of a file that is too large to read whole
_MAX_SHOWN_CHARACTERS = 80
_DIGEST_CHARACTERS = 12


def provenance_of(settings: ModelSettings, flags: Json | None = None) -> Provenance:
    """`flags` are a command's own. Blocks. Raises StartupError for a model that is not found."""

    def identity(name: str, patterns: Iterable[str]) -> str:
        """A folder goes by its files' contents, so that a copy of it is the same model."""
        checkpoint = Checkpoint.of(settings, name)
        if checkpoint.is_gguf:
            return _digest(checkpoint.weight_files())
        if (path := checkpoint.path).is_file():
            return _digest([path])
        if path.is_dir():
            return _digest({file for pattern in patterns for file in path.glob(pattern)})
        return f"commit {checkpoint.pinned(['*config.json']).commit}"

    model, tokenizer = settings.model_path, settings.tokenizer_path
    found = {
        flag_of(name): _shown(value)
        for name in DECISIVE_SETTINGS.split()
        if (value := getattr(settings, name)) != getattr(ModelSettings, name)
    }
    found |= {flag: _shown(value) for flag, value in (flags or {}).items()}
    found["weights"] = identity(model, _WEIGHTS)
    is_local = Path(model).expanduser().is_dir()  # a commit stands for all of its files
    if is_local:
        found["config files"] = identity(model, _CONFIGS)
    if (is_local or tokenizer != model) and not settings.skip_tokenizer_init:
        found["tokenizer and template files"] = identity(tokenizer, _TOKENIZER)
    if template := settings.chat_template:
        is_file = Path(template).expanduser().is_file()
        found["--chat-template"] = identity(template, ()) if is_file else template
    for name, path in named_paths(settings):
        found[f"adapter {name}"] = identity(path, _WEIGHTS + _CONFIGS)
    return found


def _shown(value: object) -> str:
    """Short, since every record of an output repeats it."""
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    if len(text) <= _MAX_SHOWN_CHARACTERS:
        return text
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:_DIGEST_CHARACTERS]


def _digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, paths)):
        num_bytes = path.stat().st_size
        digest.update(b"%d " % num_bytes)
        with path.open("rb") as file:
            for offset in range(0, num_bytes, max(_SAMPLE_BYTES, num_bytes // _NUM_SAMPLES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:_DIGEST_CHARACTERS]

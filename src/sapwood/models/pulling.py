"""Downloads all that a start will read."""

from sapwood.models.adapters.config import find_adapter, named_paths
from sapwood.models.checkpoint import TOKENIZER_FILES, Checkpoint
from sapwood.models.pinning import pin_commits
from sapwood.protocol.settings import ModelSettings

# Beside the weights: the configs of processors, and sentence-transformers' modules.
_SMALL_FILES = ["*config*.json", "modules.json", "[0-9]_*/*.json", "[0-9]_*/model.safetensors"]


def pull(settings: ModelSettings) -> None:
    """Blocks. Raises StartupError."""
    settings = pin_commits(settings)
    Checkpoint.of(settings).fetch(_SMALL_FILES)
    if not settings.skip_tokenizer_init:
        Checkpoint.of(settings, settings.tokenizer_path).fetch(TOKENIZER_FILES)
    for name in filter(None, (settings.model_path, settings.speculative_draft_model_path)):
        checkpoint = Checkpoint.of(settings, name)
        checkpoint.configs()
        if checkpoint.load_format != "dummy":
            checkpoint.weight_files()
    for _, path in named_paths(settings):
        find_adapter(path, settings)

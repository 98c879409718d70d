"""Finds and reads a checkpoint's tokenizer and chat template."""

from pathlib import Path
from typing import Any

from sapwood.models.checkpoint import fetch, read_json
from sapwood.protocol.settings import Settings
from sapwood.text.chat import ChatTemplate
from sapwood.text.tokenizer import TOKENIZER_FILES, Tokenizer


def load_text(settings: Settings) -> tuple[Tokenizer | None, ChatTemplate | None]:
    if settings.skip_tokenizer_init:
        return None, None
    folder = fetch(
        settings.tokenizer_path,
        TOKENIZER_FILES,
        # A revision names a commit of the model's repository, and of no other.
        revision=settings.revision if settings.tokenizer_path == settings.model_path else None,
        download_dir=settings.download_dir,
    )
    config = tokenizer_config(folder)
    is_slow = settings.tokenizer_mode == "slow"
    tokenizer = Tokenizer.load(folder, config, through_transformers=is_slow)
    template = ChatTemplate.load(folder, config, tokenizer.named_tokens, settings.chat_template)
    return tokenizer, template


def tokenizer_config(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, with what some checkpoints keep in files beside it."""

    def read(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    config = read("special_tokens_map.json") | read("tokenizer_config.json")
    if config.get("chat_template") is None:
        config["chat_template"] = read("chat_template.json").get("chat_template")
    return config

"""Checks that a checkpoint to update from reads and ends texts as the served model does."""

from pathlib import Path

import tokenizers

from sapwood.engine.core import Core
from sapwood.engine.inputs.text_files import load_text
from sapwood.models.config_files import read_json
from sapwood.protocol.errors import RequestError, StartupError
from sapwood.protocol.settings import ModelSettings
from sapwood.text.tokenizer import Tokenizer


def check_successor(core: Core, at_start: ModelSettings, folder: Path) -> None:
    """An update changes only weights. A file that the folder lacks says nothing against that."""
    try:
        differing = _differing(core, at_start, folder)
    except StartupError as error:
        raise RequestError("model_path", f"{error!s:.500}") from None
    if differing:
        problem = f"its {differing} differs from the model's: only a new start changes that"
        raise RequestError("model_path", problem)


def _differing(core: Core, at_start: ModelSettings, folder: Path) -> str | None:
    eos_ids = {*core.info.eos_token_ids, *(core.tokenizer.eos_ids if core.tokenizer else ())}
    for file in filter(Path.is_file, [folder / "config.json", folder / "generation_config.json"]):
        stated = read_json(file).get("eos_token_id")
        for each in stated if isinstance(stated, list) else [stated]:
            if isinstance(each, int) and 0 <= each < core.info.vocab_size and each not in eos_ids:
                return "eos_token_id"
    is_own = at_start.tokenizer_path == at_start.model_path  # or else the operator chose it
    if core.tokenizer and is_own and (folder / "tokenizer.json").is_file():
        tokenizer, template = load_text(at_start.replace(tokenizer_path=str(folder)))
        assert tokenizer is not None
        if not _vocabulary(tokenizer).items() <= _vocabulary(core.tokenizer).items():
            return "tokenizer"
        if template and core.chat_template and template.source != core.chat_template.source:
            return "chat template"
    return None


def _vocabulary(tokenizer: Tokenizer) -> dict[str, int]:
    vocabulary: dict[str, int] = tokenizers.Tokenizer.from_str(tokenizer.to_json()).get_vocab()
    return vocabulary

"""Settles which commit each hub model is, once, for every worker that starts from then on."""

from sapwood.models.checkpoint import TOKENIZER_FILES, Checkpoint
from sapwood.models.config_files import refuse_draft_head
from sapwood.models.vision import read_vision
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings


def pin_commits(settings: ModelSettings) -> ModelSettings:
    """The same settings, with `commits`. Those that they have already stay."""
    model = Checkpoint.of(settings)
    if model.revision not in (None, "main") and model.path.is_dir():
        raise StartupError("--revision is for a model on the hub, and this is a folder: drop it")
    if model.mmproj not in ("auto", "none") and not model.is_gguf:
        raise StartupError("--mmproj is for a GGUF model, and this one has its own files: drop it")
    settings = _with(settings, model := model.pinned())
    raw, _ = model.configs()
    refuse_draft_head(raw, model.name)  # before its lack of a tokenizer is met
    if (vision := read_vision(raw, settings)) and vision.tower_checkpoint:
        settings = _with(settings, vision.tower_checkpoint)
    if not settings.skip_tokenizer_init:
        tokenizer = Checkpoint.of(settings, settings.tokenizer_path)
        settings = _with(settings, tokenizer.pinned(TOKENIZER_FILES))
    if draft := settings.speculative_draft_model_path:
        try:
            settings = _with(settings, Checkpoint.of(settings, draft).pinned())
        except StartupError as error:
            raise StartupError(f"--speculative-draft-model-path: {error}") from None
    return settings


def _with(settings: ModelSettings, checkpoint: Checkpoint) -> ModelSettings:
    pin = {checkpoint.name: checkpoint.commit} if checkpoint.commit else {}
    listings = {each[0]: each for each in settings.listings}
    if snapshot := checkpoint.snapshot:
        listings[checkpoint.name] = checkpoint.name, str(snapshot.folder), snapshot.files
    settings = settings.replace(listings=tuple(listings.values()))
    return settings.replace(commits=tuple((dict(settings.commits) | pin).items()))

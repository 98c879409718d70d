"""Vision towers from `mmproj` files, against those of the checkpoints that they were made from."""

import gguf
import pytest
import torch

from sapwood.models.config import read_config
from sapwood.models.gguf.header import GgufHeader
from sapwood.models.gguf.towers import tower_tensors
from sapwood.models.pinning import pin_commits
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from tests.checkpoints import tiny_checkpoint
from tests.models.driving import loaded_weights, stored
from tests.models.gguf.writing import TOKENS, converted, write
from tests.vision.oracles import FAMILIES

MARKS = ["<image>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
COMMON = {"embedding_length": 32, "block_count": 3, "attention.head_count": 2}
COMMON |= {"attention.layer_norm_epsilon": 1e-6, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
# The architecture, the projector's type, and its own keys.
PROJECTORS = {
    "idefics3": (
        "llama",
        "idefics3",
        {"image_size": 24, "patch_size": 6, "projector.scale_factor": 2},
    ),
    "qwen3-vl": ("qwen3vl", "qwen3vl_merger", {"patch_size": 4}),
}
QWEN_NAMES = {"merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2", "merger.norm": "v.post_ln"}


def projector_tensors(folder):
    names, tensors = gguf.TensorNameMap(gguf.MODEL_ARCH.MMPROJ, 3), {}
    for name, x in stored(folder).items():
        stem, _, suffix = name.replace("model.visual.", "visual.").rpartition(".")
        new = QWEN_NAMES.get(stem.removeprefix("visual.")) or names.get_name(stem)
        if x.ndim == 5:
            tensors |= {f"{new}.weight": x[:, :, 0], f"{new}.weight.1": x[:, :, 1]}
        elif "deepstack" in stem:
            index, module = stem.split(".")[-2:]
            tensors[f"v.deepstack.{index}.{module.removeprefix('linear_')}.{suffix}"] = x
        elif new and ("vis" in stem or "connector" in stem):
            tensors[f"{new}.{suffix}"] = x
    return {name: x.numpy() for name, x in tensors.items()}


def write_pair(folder, family):
    (kind, options), (architecture, projector, own) = FAMILIES[family], PROJECTORS[family]
    (folder / "pair").mkdir()
    kind(folder / "original", **options)
    text = tiny_checkpoint(folder / "text", architecture.removesuffix("vl"), num_hidden_layers=3)
    metadata, tensors = converted(text, architecture)
    metadata["tokenizer.ggml.tokens"] = [*MARKS, *TOKENS[len(MARKS) :]]
    keys = {f"clip.vision.{key}": x for key, x in (COMMON | own).items()}
    keys |= {"general.architecture": "clip", "clip.projector_type": projector}
    tower = write(folder / "pair" / "mmproj-F32.gguf", keys, projector_tensors(folder / "original"))
    return write(folder / "pair" / "m.gguf", metadata, tensors), tower


@pytest.mark.parametrize("family", PROJECTORS)
def test_a_folders_tower_is_the_originals(tmp_path, family):
    write_pair(tmp_path, family)
    ours, theirs = (
        {name: x for name, x in loaded_weights(str(tmp_path / each)).items() if "tower." in name}
        for each in ("pair", "original")
    )
    assert len(theirs) > 30
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_the_flag_names_a_tower_or_none(tmp_path):
    model, tower = write_pair(tmp_path, "idefics3")
    assert read_config(ModelSettings(model)).vision is None
    assert read_config(ModelSettings(model, mmproj=tower)).vision.placeholders == {"image": 0}
    assert read_config(ModelSettings(str(tmp_path / "pair"), mmproj="none")).vision is None
    with pytest.raises(StartupError, match="holds no projector"):
        read_config(ModelSettings(model, mmproj=model))
    with pytest.raises(StartupError, match="--mmproj is for a GGUF model"):
        pin_commits(ModelSettings(str(tmp_path / "original"), mmproj=tower))


def test_another_models_tower_is_refused(tmp_path):
    _, tower = write_pair(tmp_path, "idefics3")
    model = write(tmp_path / "m.gguf", *converted(tmp_path / "text", "llama"))
    with pytest.raises(StartupError, match="the projector is another model's"):
        read_config(ModelSettings(model, mmproj=tower))


def test_gemma_4s_tower_with_its_clamps_and_without_its_ears(tmp_path):
    kind, options = FAMILIES["gemma4-small"]
    kind(tmp_path, **options)
    names, held = gguf.TensorNameMap(gguf.MODEL_ARCH.MMPROJ, 2), {"mm.a.fc.weight": torch.ones(8)}
    for name, x in stored(tmp_path).items():
        if "vision" in name:
            name = name.replace("model.vision_tower.encoder.", "vision_model.model.")
            name = name.replace(".linear.", ".").replace("_table", "_table.weight")
            stem, _, suffix = name.rpartition(".")
            x = x.view(-1, 2, 2, 3).permute(0, 3, 1, 2) if "input_proj" in name else x
            held[f"{names.get_name(stem)}.{suffix}"] = torch.atleast_1d(x)
    header = GgufHeader({"clip.vision.projector_type": "gemma4v"}, dict.fromkeys(held))
    vision = read_config(ModelSettings(tmp_path)).vision
    theirs = {
        name: x for name, x in vision.rename(stored(tmp_path)).items() if name[:6] == "tower."
    }
    torch.testing.assert_close(vision.rename(tower_tensors(header, held.get)), theirs)

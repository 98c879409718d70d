"""Vision towers from `mmproj` files, against those of the checkpoints that they were made from."""

import re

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
from tests.vision.pictures import as_entry, noise
from tests.vision.test_families import Ours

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
    wider = converted(tiny_checkpoint(tmp_path / "wider", hidden_size=96), "llama")
    with pytest.raises(StartupError, match="the model is 96 wide, so it is another model's"):
        read_config(ModelSettings(write(tmp_path / "wider.gguf", *wider), mmproj=tower))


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


def test_gemma_4s_unified_patches_have_their_colours_last_again(tmp_path):
    kind, options = FAMILIES["gemma4-unified"]
    kind(tmp_path, **options)
    vision = read_config(ModelSettings(tmp_path)).vision
    theirs = {x: y for x, y in vision.rename(stored(tmp_path)).items() if x[:6] == "tower."}
    names = {
        "patch_ln": "v.patch_norm.",
        "pos_norm": "v.patch_norm.3",
        "patch_dense": "v.patch_embd",
    }
    held = {
        "v.position_embd.weight": theirs["tower.pos_embedding"].view(80, 2, 32).transpose(0, 1),
        "mm.input_projection.weight": theirs["tower.embedding_projection.weight"],
    }
    for name, x in theirs.items():
        if match := re.match(f"tower.({'|'.join(names)})(.*)", name):
            by_colour = (
                x.unflatten(-1, (4, 4, 3)).movedim(-1, -3).flatten(-3) if x.shape[-1] == 48 else x
            )
            held[names[match[1]] + match[2]] = by_colour
    header = GgufHeader({"clip.vision.projector_type": "gemma4uv"}, dict.fromkeys(held))
    torch.testing.assert_close(vision.rename(tower_tensors(header, held.get)), theirs)


# As the converter for LLaVA has them, which swaps the MLP's two.
LLAVA_NAMES = {
    r"^model\.vision_tower(\.vision_model)?(\.embeddings)?": "v",
    r"^model\.multi_modal_projector\.linear_1": "mm.0",
    r"^model\.multi_modal_projector\.linear_2": "mm.2",
    r"encoder\.layers": "blk",
    r"self_attn\.(\w+)_proj": r"attn_\1",
    "layer_norm|layrnorm": "ln",
    "mlp.fc1": "ffn_down",
    "mlp.fc2": "ffn_up",
    "embedding": "embd",
}


@pytest.mark.parametrize("family", ["original-pad", "llava-next", "onevision"])
def test_llavas_give_transformers_features(tmp_path, family):
    """The first names no type and has no token for images, as early files do."""
    kind, options = FAMILIES[family]
    oracle, tensors = kind(tmp_path, **options), {}
    config, is_early = oracle.model.config, family == "original-pad"
    depth = config.vision_feature_layer % 4
    for name, x in oracle.model.state_dict().items():
        if not re.search(rf"language_model|lm_head|post_layernorm|layers\.{depth}", name):
            for old, new in LLAVA_NAMES.items():
                name = re.sub(old, new, name)
            tensors[name] = x.numpy()
    own = COMMON | {"block_count": depth, "image_size": 30, "patch_size": 6}
    own |= {key: list(getattr(oracle.processor, key)) for key in ("image_mean", "image_std")}
    own["attention.layer_norm_epsilon"] = config.vision_config.layer_norm_eps
    keys = {"general.architecture": "clip", "clip.has_llava_projector": True}
    if not is_early:
        keys["clip.projector_type"] = "mlp"
        own["image_grid_pinpoints"] = [
            x for size in config.image_grid_pinpoints for x in size[::-1]
        ]
        own["image_aspect_ratio"] = getattr(config, "vision_aspect_ratio", "anyres")
    keys |= {f"clip.vision.{key}": x for key, x in own.items()}
    architecture = "qwen2" if family == "onevision" else "llama"
    metadata, text = converted(tiny_checkpoint(tmp_path / "text", architecture), architecture)
    if not is_early:
        metadata["tokenizer.ggml.tokens"] = ["<image>", *TOKENS[1:]]
    tower = write(tmp_path / "mmproj.gguf", keys, tensors)
    ours = Ours(write(tmp_path / "m.gguf", metadata, text), mmproj=tower)
    for image in noise(97, 41), noise(200, 170):
        spans = ours.expand("a<image>b", as_entry(image)).spans
        features = torch.cat([ours.model.tower.encode(span) for span in spans])
        torch.testing.assert_close(
            features, oracle.features([image], None)[0], atol=1e-4, rtol=1e-4
        )

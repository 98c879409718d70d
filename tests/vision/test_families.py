"""Each family gives its language model what transformers gives: every feature and position."""

import json
import shutil
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from sapwood.engine.inputs.media import MediaExpander
from sapwood.engine.inputs.text_files import load_text
from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.models.config import read_config
from sapwood.models.fallback.reference import Reference
from sapwood.models.loader import load_model
from sapwood.protocol.errors import RequestError, StartupError
from sapwood.protocol.settings import ModelSettings
from tests.server.running import environment
from tests.vision.oracles import FAMILIES
from tests.vision.pictures import as_entry, file_of, frames, noise, video_file

SIZES = [(30, 30), (97, 41), (43, 101), (200, 170), (7, 5), (300, 11), (9, 250), (61, 60)]
WITH_STILLS = [family for family in FAMILIES if family != "original-video"]


class Ours:
    def __init__(self, folder, device="cpu", dtype=torch.float32, **keywords):
        settings = ModelSettings(folder, **keywords)
        self.tokenizer, _ = load_text(settings)
        self.media = MediaExpander.load(settings, self.tokenizer)
        config = read_config(settings)
        self.model = load_model(config, settings, ReferenceOps(), torch.device(device), dtype)

    def expand(self, text, images=None, videos=None, modalities=None, max_tokens=4096):
        ids = np.array(self.tokenizer.encode([text])[0], np.int32)
        return self.media.expand(ids, images, videos, modalities, max_tokens, self.media.reader())

    def embeddings(self, expanded):
        x = self.model.embedding.matrix[torch.from_numpy(expanded.token_ids).long()]
        x *= self.model.config.spec.embedding_scale
        for span in expanded.spans:
            features = self.model.tower.encode(span)
            assert len(features) == span.length
            x[span.start : span.start + span.length] = features[
                :, : x.shape[1]
            ]  # not the deep ones
        return x.float().cpu()


@pytest.fixture(scope="module")
def ours_of(oracle_of):
    return cache(lambda family: Ours(oracle_of(family).folder))


def assert_same(ours, expanded, inputs):
    embeddings, positions = inputs
    torch.testing.assert_close(ours.embeddings(expanded), embeddings, atol=1e-4, rtol=1e-4)
    if positions is None:
        assert expanded.rope_positions is None
    else:
        assert expanded.rope_positions.tolist() == positions[:, 0].tolist()


@pytest.mark.parametrize("family", WITH_STILLS)
def test_images_of_any_shape(family, oracle_of, ours_of):
    oracle, ours, text = oracle_of(family), ours_of(family), "the<image> oak"
    for size in SIZES:
        image = noise(*size)
        assert_same(ours, ours.expand(text, as_entry(image)), oracle.inputs(text, [image]))


@pytest.mark.parametrize(
    ("family", "modality"),
    [
        *((family, None) for family in WITH_STILLS),
        *((family, "multi-images") for family in ("original-qwen", "idefics3")),
    ],
)
def test_several_images(family, modality, oracle_of, ours_of):
    oracle, ours = oracle_of(family), ours_of(family)
    text, images = "<image> and <image>", [noise(80, 45, 1), noise(33, 70, 2)]
    expanded = ours.expand(text, list(map(as_entry, images)), modalities=modality)
    assert_same(ours, expanded, oracle.inputs(text, images, modality))


QWEN_VIDEO = pytest.param(
    "qwen2.5-vl",
    marks=pytest.mark.skipif(
        tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27),
        reason="transformers 5.17 places the text after a video by its sides, and ignores its time",
    ),
)


@pytest.mark.parametrize("family", ["onevision", "original-qwen", "idefics3", QWEN_VIDEO])
def test_video_in_either_field(family, oracle_of, ours_of):
    oracle, ours, video = oracle_of(family), ours_of(family), frames(5)
    inputs = oracle.inputs("a<image>b", [video])
    assert_same(ours, ours.expand("a<image>b", as_entry(video)), inputs)
    text = "a<video>b" if "video" in ours.media.placeholders else "a<image>b"
    assert_same(ours, ours.expand(text, videos=as_entry(video)), inputs)


@pytest.mark.parametrize(
    ("family", "length"), [("llava", 9), ("llava-next", 10), ("llava-class-token", 26)]
)
def test_video_where_transformers_has_none(family, length, ours_of):
    """A frame is halved, unless it is no grid, and LLaVA-NeXT ends it with a newline."""
    ours = ours_of(family)
    expanded = ours.expand("<image>", videos=as_entry(frames(3)))
    assert [span.length for span in expanded.spans] == [length] * 3
    assert ours.embeddings(expanded).isfinite().all()


@pytest.mark.parametrize("family", ["onevision", "qwen2.5-vl"])
def test_a_video_before_an_image(family, oracle_of, ours_of):
    oracle, ours = oracle_of(family), ours_of(family)
    text, video, image = "a<video> <image>b", frames(4), noise(70, 50)
    expanded = ours.expand(text, [as_entry(image)], [as_entry(video)])
    assert_same(ours, expanded, oracle.inputs(text, [video, image]))


def test_frames_sent_as_images_of_the_video_modality(oracle_of, ours_of):
    oracle, ours, video = oracle_of("original-qwen"), ours_of("original-qwen"), frames(3)
    expanded = ours.expand("<image>" * 3, list(map(as_entry, video)), modalities=["video"])
    assert_same(ours, expanded, oracle.inputs("<image>", [video]))


@pytest.mark.parametrize(
    ("count", "used"), [(4, [0, 1, 2, 3]), (2, [0, 1, 1, 1]), (7, [0, 2, 4, 6])]
)
def test_llava_video_takes_its_own_count_of_frames(count, used, oracle_of, ours_of):
    oracle, ours, video = oracle_of("original-video"), ours_of("original-video"), frames(count)
    inputs = oracle.inputs("a<image>b", [[video[index] for index in used]])
    assert_same(ours, ours.expand("a<image>b", as_entry(video)), inputs)


@pytest.mark.parametrize("container", ["matroska", "mp4"])  # the second decodes before time 0
def test_a_video_file_gives_its_times_to_qwen(container, oracle_of, ours_of):
    pytest.importorskip("av")
    oracle, ours, video = oracle_of("qwen2.5-vl"), ours_of("qwen2.5-vl"), frames(6)
    expanded = ours.expand("<video>b", videos=video_file(video, container, rate=4))
    _, positions = oracle.inputs("<video>b", [video], patch_s=0.5)
    assert expanded.rope_positions.tolist() == positions[:, 0].tolist()


def test_positions_never_outrun_tokens(ours_of):
    pytest.importorskip("av")
    slow = video_file(frames(6, 16, 16), "matroska", rate=1)  # 4 tokens for 6 steps of time
    positions = ours_of("qwen2.5-vl").expand("<video>b", videos=slow).rope_positions
    assert (positions <= np.arange(positions.shape[1])).all()


def test_a_digest_covers_pixels_shape_and_positions(ours_of):
    def digests(*arguments, **keywords):
        return [span.digest for span in ours.expand(*arguments, **keywords).spans]

    ours, image = ours_of("qwen2.5-vl"), noise(32, 16)
    changed = image.copy()
    changed.putpixel((3, 3), (1, 2, 3))
    reshaped = Image.frombytes("RGB", (16, 32), image.tobytes())
    assert digests("<image>", image) == digests("the oak <image>", file_of(image))
    assert len({digests("<image>", each)[0] for each in (image, changed, reshaped)}) == 3
    assert len(set(digests("<image>", as_entry([image] * 4)))) == 2


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("oak", {"images": "x"}, "image_data: has 1 entries, but the prompt has 0 of .*<image>"),
        ("<image>", {}, "image_data: has 0 entries, but the prompt has 1"),
        ("<image><image>", {"images": ["x"]}, "image_data: has 1 entries, but the prompt has 2"),
        ("<image>", {"images": "x", "videos": "x"}, "video_data: has 1 entries, but .* has 0"),
        ("<image>", {"images": ["x"] * 1025}, "image_data: has 1025 entries, but the limit"),
        ("<image>", {"images": "x", "modalities": "audio"}, 'modalities: must be "image"'),
        ("<image>", {"images": "x", "modalities": ["image"] * 2}, "modalities: has 2 values"),
        ("<image>", {"images": "x", "modalities": [[1]]}, "modalities: .* item 0 is a list"),
        ("<image>", {"images": [["x"]]}, "image_data: entry 0 must be a string"),
        ("<image><image>", {"images": [noise(9, 9), None]}, "entry 1 must be a string"),
        ("<image>", {"images": noise(90, 90), "max_tokens": 50}, "at least 136 tokens, but .* 50"),
    ],
)
def test_refusals(text, arguments, message, ours_of):
    with pytest.raises(RequestError, match=message):
        ours_of("onevision").expand(text, **arguments)


@pytest.mark.parametrize("unset", [None, "", [], [None]])
def test_unset_fields_leave_a_prompt_as_it_is(unset, ours_of):
    ours = ours_of("qwen2.5-vl")
    token_ids, spans, positions, _ = ours.expand("oak", unset, unset, [])
    assert ([token_ids.tolist()], spans, positions) == (ours.tokenizer.encode(["oak"]), [], None)


def edited(oracle, tmp_path, file="config.json", **changes):
    folder = shutil.copytree(oracle.folder, tmp_path / "model")
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("original", {"mm_projector_type": "linear"}, "mm_projector_type"),
        ("original", {"mm_use_im_start_end": True}, "mm_use_im_start_end"),
        ("original", {"image_aspect_ratio": "highres"}, "image_aspect_ratio 'highres'"),
        ("original", {"image_aspect_ratio": "anyres"}, "image_grid_pinpoints"),
        ("original", {"mm_vision_select_layer": -9}, "layer -9"),
        ("original", {"mm_vision_tower": "./nowhere"}, "set mm_vision_tower"),
        ("original", {"mm_patch_merge_type": "spatial_unpad"}, "lacks tower.newline"),
        ("original-flat", {"image_grid_pinpoints": [[45, 30]]}, "multiples of 30"),
        ("llava", {"vision_config": {"model_type": "pixtral"}}, "tower pixtral"),
        ("llava", {"text_config": {"model_type": "mamba"}}, "type mamba"),
        ("llava", {"image_processor": {"size": 20}}, "does not give the 30x30"),
        ("llava", {"image_processor": {"max_tiles": 2}}, "has no max_tiles"),
        ("llava", {"multimodal_projector_bias": False}, "holds tower.projector.linear_1.bias"),
        ("llava", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llava-next", {"vision_feature_select_strategy": "full"}, "not grids"),
    ],
)
def test_what_cannot_be_matched_is_refused(family, changes, message, oracle_of, tmp_path):
    with pytest.raises(StartupError, match=message):
        Ours(edited(oracle_of(family), tmp_path, **changes))


def test_qwens_flat_config_means_the_same(oracle_of, ours_of, tmp_path):
    """As Qwen publishes it."""
    oracle = oracle_of("qwen2.5-vl")
    text = json.loads((oracle.folder / "config.json").read_text())["text_config"]
    del text["rope_parameters"], text["model_type"]
    text |= {"rope_theta": 100.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    flat = read_config(ModelSettings(edited(oracle, tmp_path, **text, text_config=None)))
    nested = ours_of("qwen2.5-vl").model.config
    assert (flat.rope, flat.num_parameters) == (nested.rope, nested.num_parameters)


def test_overrides_reach_the_language_model_and_the_image_processor(oracle_of):
    overrides = {"max_position_embeddings": 777, "image_processor": {"max_pixels": 24 * 24}}
    ours = Ours(oracle_of("qwen2.5-vl").folder, json_model_override_args=overrides)
    assert ours.model.config.context_length == 777
    assert [span.length for span in ours.expand("<image>", noise(99, 99)).spans] == [9]


def test_a_word_is_never_taken_for_the_original_placeholder(oracle_of):
    ours = Ours(oracle_of("original").folder, json_model_override_args={"image_token_index": 260})
    assert 260 in ours.expand("a").token_ids


@pytest.mark.parametrize("family", ["original-qwen", "idefics3", "qwen2.5-vl"])
def test_random_weights_give_finite_features(family, oracle_of):
    ours = Ours(oracle_of(family).folder, dtype=torch.bfloat16, load_format="dummy")
    assert ours.embeddings(ours.expand("<image>", noise(70, 50))).isfinite().all()


def test_only_the_same_format_judges_a_checkpoint(oracle_of):
    Reference(ModelSettings(oracle_of("llava").folder))
    with pytest.raises(StartupError, match="does not ship"):
        Reference(ModelSettings(oracle_of("original").folder))


def test_the_engines_side_loads_no_torch(oracle_of):
    code = """
import sys
from sapwood.engine.inputs.media import MediaExpander
from sapwood.protocol.settings import ModelSettings
assert not {"PIL", "sapwood.models.vision.family"} & sys.modules.keys()
for folder in sys.argv[1:]:
    MediaExpander.load(ModelSettings(folder), None).reader()
assert not {"torch", "transformers", "av"} & sys.modules.keys()
"""
    folders = [oracle_of(each).folder for each in ("llava", "original", "idefics3", "qwen2.5-vl")]
    subprocess.run([sys.executable, "-c", code, *folders], env=environment(), check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", WITH_STILLS)
def test_towers_on_a_gpu(family, dtype, oracle_of):
    oracle, image = oracle_of(family), noise(200, 170)
    ours = Ours(oracle.folder, "cuda", dtype)
    theirs, _ = oracle.inputs("<image>", [image])
    error = ours.embeddings(ours.expand("<image>", image)) - theirs
    assert error.norm() / theirs.norm() < 10 * torch.finfo(dtype).eps


def test_resume_hints_move_with_the_text(ours_of):
    ours = ours_of("llava")
    ids = np.array(ours.tokenizer.encode(["a<image>b<image>c"])[0], np.int32)
    hints = tuple(np.flatnonzero(ids != ours.media.placeholders["image"]).tolist())
    images = [as_entry(noise(30, 30))] * 2
    expanded = ours.media.expand(ids, images, None, None, 4096, ours.media.reader(), hints)
    assert expanded.token_ids[list(expanded.resume_hints)].tolist() == ids[list(hints)].tolist()
    assert len(expanded.token_ids) > len(ids)

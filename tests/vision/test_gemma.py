"""What is particular to Gemma's sight: white space, times, and images that attend both ways."""

import copy

import numpy as np
import pytest

from sapwood import Engine
from sapwood.engine.inputs.media import MediaExpander
from sapwood.protocol.errors import RequestError, StartupError
from sapwood.protocol.settings import ModelSettings
from tests.vision.pictures import as_entry, frames, noise, video_file
from tests.vision.test_families import Ours, assert_same, edited
from tests.vision.test_worker import Driver


@pytest.mark.parametrize(
    "text", ["user\n<image>\n\n oak", "<image><image>", "a <image>\n<image>\n"]
)
@pytest.mark.parametrize("family", ["gemma3", "gemma3-crops"])
def test_gemma_3s_newlines_join_the_prompts(family, text, oracle_of):
    oracle, images = oracle_of(family), [noise(90, 30), noise(30, 31)][: text.count("<image>")]
    ours = Ours(oracle.folder)
    assert_same(ours, ours.expand(text, images), oracle.inputs(text, images))


def test_gemma_4s_frames_follow_their_times(oracle_of):
    pytest.importorskip("av")
    oracle, video = copy.copy(oracle_of("gemma4")), frames(3)
    oracle.interval_s = 0.5
    expanded = Ours(oracle.folder).expand("a<video>", videos=video_file(video, "matroska", rate=2))
    expected, _ = oracle.marked("a<video>", [video])
    ours = [oracle.image_id if x == oracle.video_id else x for x in expanded.token_ids.tolist()]
    assert ours == expected


def test_gemma_4s_images_and_frames_have_budgets_of_their_own_and_need_no_tokenizer(oracle_of):
    oracle, overrides = oracle_of("gemma4"), {"image_processor": {"max_soft_tokens": 140}}
    overrides["vision_config"] = oracle.model.config.vision_config.to_dict()
    overrides["vision_config"]["position_embedding_size"] = 280
    settings = ModelSettings(oracle.folder, json_model_override_args=overrides)
    for tokenizer, modality, length in (
        (None, None, 121),
        (Ours(oracle.folder).tokenizer, "video", 64),
    ):
        media, ids = MediaExpander.load(settings, tokenizer), np.array([oracle.image_id], np.int32)
        expanded = media.expand(ids, noise(30, 30), None, modality, 999, media.reader())
        assert [span.length for span in expanded.spans] == [length]


@pytest.mark.parametrize("family", ["gemma3-crops", "gemma4"])
def test_several_spans_among_chunks_and_after_a_cached_one(family, oracle_of):
    """Each span is longer than the window, and Gemma 4's than the budget of a step."""
    driver = Driver(oracle_of(family), "cpu", max_total_tokens=1024)
    first = frames(2) if family == "gemma4" else noise(70, 25)
    second = [first[0], noise(50, 30, 9)] if family == "gemma4" else noise(25, 70)
    driver.check("the oak <image> red", [first, second])
    (request,), (events,) = driver.check("the oak <image> or green, the ash", [first])
    assert events[-1].num_cached >= request.spans[-1].start + request.spans[-1].length


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma3", {"mm_tokens_per_image": 16}, "mm_tokens_per_image"),
        ("gemma3", {"image_processor": {"size": {"width": 9, "height": 30}}}, "tower's 30"),
        ("gemma4", {"image_processor": {"max_soft_tokens": 71}}, "max_soft_tokens"),
        ("gemma4", {"image_processor": {"max_soft_tokens": 140}}, "80 learned positions"),
        ("gemma4", {"image_processor": {"patch_size": 4}}, "patch_size"),
        ("gemma4", {"image_processor": {"do_rescale": False}}, "normalise alike"),
        ("gemma4", {"vision_config": {"num_key_value_heads": 6}}, "num_key_value_heads"),
    ],
)
def test_what_cannot_be_matched_is_refused(family, changes, message, oracle_of, tmp_path):
    with pytest.raises(StartupError, match=message):
        Ours(edited(oracle_of(family), tmp_path, **changes))


@pytest.mark.parametrize("family", ["gemma3", "gemma4-small", "gemma4-unified"])
def test_without_its_vision_config_a_model_reads_text(family, oracle_of):
    ours = Ours(oracle_of(family).folder, json_model_override_args={"vision_config": None})
    assert ours.media is None and ours.model.tower is None


@pytest.mark.long
def test_a_model_with_per_layer_embeddings_sees_but_takes_no_embeddings(oracle_of):
    with Engine(oracle_of("gemma4-small").folder, device="cpu", context_length=512) as engine:
        params = {"max_new_tokens": 2}
        reply = engine.generate("<image>", params, image_data=as_entry(noise(30, 30)))
        assert reply["meta_info"]["prompt_tokens"] == 67
        with pytest.raises(RequestError, match=r"input_embeds: .* send text or input_ids"):
            engine.generate(input_embeds=[[0.0] * 64], sampling_params=params)

"""A chat prompt's one BOS, and its images and videos."""

from types import SimpleNamespace

import pytest

from sapwood.engine.api.chat import chat_prompt
from sapwood.text.chat import JinjaTemplate
from sapwood.text.messages import checked_turns
from tests.text import samples
from tests.text.prompting import core_of

SOURCE = "{% for part in messages[0].content %}{{ part.text or part.type }}{% endfor %}"
PARTS = [
    {"type": "video_url", "video_url": {"url": "clip"}},
    {"type": "text", "text": " or "},
    {"type": "image_url", "image_url": {"url": "photo"}},
]


def prompt_of(content, source=SOURCE, placeholders=("image", "video"), **fields):
    """Its tokenizer adds BOS."""
    core = core_of(samples.byte_fallback(), JinjaTemplate(source, samples.CONFIG, **fields))
    core.media = SimpleNamespace(placeholders=placeholders, placeholder_ids=())
    return chat_prompt(core, checked_turns([{"role": "user", "content": content}]))


@pytest.mark.parametrize("content", ["the oak", PARTS])
@pytest.mark.parametrize(
    ("opening", "is_left"), [("{{ bos_token }}", False), ("{{ bos_token }}", True), ("", True)]
)
def test_there_is_one_bos(content, opening, is_left):
    token_ids = prompt_of(content, opening + SOURCE, leaves_bos_to_tokenizer=is_left).token_ids
    assert token_ids[0] == samples.BOS and token_ids.count(samples.BOS) == 1


def test_videos_are_images_to_a_model_with_one_placeholder():
    prompt = prompt_of(PARTS)
    assert prompt.text == "video or image"
    assert prompt.media == {"image_data": ["photo"], "video_data": ["clip"]}
    prompt = prompt_of(PARTS, placeholders=["image"])
    assert prompt.text == "image or image"
    assert prompt.media == {"image_data": ["clip", "photo"], "modalities": ["video", "image"]}

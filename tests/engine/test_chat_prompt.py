"""A chat prompt's one BOS, its images and videos, and its hints for the cache."""

from types import SimpleNamespace

import pytest

from sapwood.engine.api.chat import chat_prompt
from sapwood.engine.api.hints import resume_hints
from sapwood.server.anthropic.request import CountBody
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


def test_hints_are_where_a_later_prompt_may_part_from_this_one():
    source = "{% for m in messages %}<s>{{ m.role }}: {{ m.content | trim }}</s>{% endfor %}<s>"
    core = core_of(samples.byte_level(), JinjaTemplate(source, samples.CONFIG))
    marked = {"type": "text", "text": "森 green\n", "cache_control": {"type": "ephemeral"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "12"}
    asked = CountBody.read(
        {
            "system": "go on, ok",
            "messages": [
                {"role": "user", "content": "go"},
                {"role": "assistant", "content": "red"},
                {"role": "user", "content": [marked, {"type": "text", "text": "ok "}]},
                {"role": "assistant", "content": "森 green\nok"},
                {"role": "user", "content": [result]},
            ],
        }
    ).conversation()
    ids = chat_prompt(core, asked.turns).token_ids
    opening = core.chat_template.probed.user_opening
    hints = resume_hints(core.tokenizer, ids, asked.turns, asked.marked, opening)
    starts = [core.tokenizer.decode(ids[:hint], skip_special_tokens=False) for hint in hints]
    assert starts.pop(0).endswith("system:")
    endings = ["ok</s><s>user:", "user: 森 green", "user: 森 green\nok", "<tool_response>\n"]
    assert len(starts) == len(endings) and all(map(str.endswith, starts, endings))

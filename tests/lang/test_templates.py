"""Roles against templates with each habit that published ones have."""

import json

import pytest

import sapwood as sgl
from sapwood.lang import chat_template as named
from sapwood.lang.own_template import own_template
from sapwood.text.chat import JinjaTemplate
from tests.lang.scripted import Scripted, picture, say

ASKS = "{% if add_generation_prompt %}[assistant]{% endif %}"
TURNS = "{% for m in messages %}[{{ m.role }}]{{ CONTENT }}<end>\n{% endfor %}" + ASKS
PLAIN = TURNS.replace("CONTENT", "m.content")
NO_SYSTEM = "{% if messages[0].role != 'system' %}"
# Markers spell these exactly.
REGULAR = {
    "bos": "{{ bos_token }}" + PLAIN,
    "default system": "{{ bos_token }}" + NO_SYSTEM + "[system]Be kind.<end>\n{% endif %}" + PLAIN,
    "dated system": (
        "{{ bos_token }}[system]Today. " + NO_SYSTEM + "<end>\n{% endif %}{% for m in messages %}"
        "{% if m.role != 'system' %}[{{ m.role }}]{% endif %}{{ m.content }}<end>\n{% endfor %}"
        + ASKS
    ),
    "system inside the first turn": (
        "{% for m in messages %}{% if m.role == 'system' %}<s>[INST] <<{{ m.content }}>>"
        "{% elif m.role == 'user' %}{% if loop.first or loop.previtem.role != 'system' %}"
        "<s>[INST] {% endif %}{{ m.content }} [/INST]{% else %}{{ m.content }}</s>{% endif %}"
        "{% endfor %}"
    ),
}
IRREGULAR = {
    "trims": TURNS.replace("CONTENT", "m.content | trim"),
    "drops old reasoning": TURNS.replace("CONTENT", "m.content.split('</think>')[-1]"),
    "numbers its turns": TURNS.replace("CONTENT", "loop.index ~ m.content"),
    "moves the system prompt last": (
        "{% for m in messages | reverse %}{{ m.role }}: {{ m.content }}\n{% endfor %}" + ASKS
    ),
}
PARTS = (
    "{% for m in messages %}{{ m.role }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
    "{% for part in m.content %}{{ '<img>' if part.type == 'image' else part.text }}{% endfor %}"
    "<end>\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def pair(source):
    """The chat route's template, and what a client makes of it."""
    route = JinjaTemplate(source, {"bos_token": "<s>"})
    return route, own_template(json.dumps(route.published()))


@pytest.mark.parametrize("system", [None, "Be brief. "])
@pytest.mark.parametrize("name", REGULAR | IRREGULAR)
def test_prompts_are_the_chat_routes(name, system):
    route, template = pair((REGULAR | IRREGULAR)[name])
    answer = "<think>hm</think>Oak."
    backend = Scripted(lambda _: answer, template)
    expr = sgl.user(" A tree? ") + sgl.assistant(sgl.gen()) + sgl.user("Why?")
    expr += sgl.assistant_begin() + "Well," + sgl.gen()
    text = say(sgl.system(system) + expr if system else expr).text()

    said = [("system", system), ("user", " A tree? "), ("assistant", answer), ("user", "Why?")]
    messages = [{"role": role, "content": content} for role, content in said if content]
    begun = [*messages, {"role": "assistant", "content": "Well,"}]
    assert backend.prompts == [
        route.render(messages[:-2]),
        route.render(begun, continue_final_message=True),
    ]
    if name in REGULAR:
        assert text == backend.prompts[1] + answer


def test_the_default_system_prompt_is_found_and_recorded():
    Scripted(template=pair(REGULAR["default system"])[1])
    assert say(sgl.user("Hi")).messages()[0] == {"role": "system", "content": "Be kind."}
    assert pair(REGULAR["dated system"])[1].default_system_prompt is None


def test_images_keep_their_places():
    backend = Scripted(lambda _: " Red.", pair(PARTS)[1])
    image = sgl.image(picture("red"))
    turn = sgl.user(image + "and" + image) + sgl.assistant(sgl.gen())
    say(turn + turn).sync()
    question = "user:<img>and<img><end>\nassistant:"
    assert backend.prompts == [question, f"{question} Red.<end>\n{question}"]
    assert backend.chat_template.image_token == "<img>"


def test_markers_spell_what_a_template_refuses():
    strict = "{% if messages[0].role != 'user' %}{{ raise_exception('no') }}{% endif %}" + PLAIN
    backend = Scripted(template=pair(strict)[1])
    say(sgl.system("Be kind.") + sgl.user("Hi") + sgl.assistant(sgl.gen())).sync()
    assert backend.prompts == ["[user]Be kind.\n\nHi<end>\n[assistant]"]


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("lmsys/vicuna-7b-v1.5", "vicuna_v1.1"),
        ("meta-llama/Llama-2-7b-chat-hf", "llama-2-chat"),
        ("mistralai/Mixtral-8x7B-Instruct-v0.1", "llama-2-chat"),
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", "llama-3-instruct"),
        ("TinyLlama/TinyLlama-1.1B-Chat-v0.4", "chatml"),
        ("Qwen/Qwen2.5-7B-Instruct", "qwen"),
        ("Qwen/Qwen2-VL-7B-Instruct", "qwen2-vl"),
        ("lmms-lab/llava-onevision-qwen2-7b-ov", "chatml-llava"),
        ("google/gemma-2-9b-it", "gemma-it"),
        ("/srv/site/gemma-2-9b", "default"),
        ("openbmb/MiniCPM-2B-sft-bf16", "default"),
    ],
)
def test_templates_by_path(path, name):
    assert named.get_chat_template_by_model_path(path).name == name


def test_named_templates():
    conversation = sgl.system("S") + sgl.user("U") + sgl.assistant("A") + sgl.user("V")
    Scripted(template=named.get_chat_template("llama-2-chat"))
    expected = "[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST]A </s><s>[INST] V [/INST]"
    assert say(conversation).text() == expected

    backend = Scripted(template=named.get_chat_template("qwen"))
    say(sgl.user("U") + sgl.assistant(sgl.gen(stop="\n"))).sync()
    assert backend.prompts[0].startswith("<|im_start|>system\nYou are a helpful assistant.")
    assert backend.params[0].stop == ("\n", "<|im_end|>")

    named.register_chat_template(named.ChatTemplate("oak", "D", {"system": ("(", ")")}))
    messages = [{"role": "system", "content": None}, {"role": "user", "content": "U"}]
    assert named.get_chat_template("oak").get_prompt(messages) == "(D)U"

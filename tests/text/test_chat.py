import json
import random

import jinja2
import pytest
from transformers import PreTrainedTokenizerFast

from sapwood.engine.inputs.text_files import load_text
from sapwood.models.checkpoint import TOKENIZER_FILES, Checkpoint
from sapwood.protocol.errors import RequestError, StartupError
from sapwood.protocol.settings import ModelSettings
from sapwood.text import sandbox
from sapwood.text.chat import JinjaTemplate
from sapwood.text.sandbox import Template
from tests.text import samples

HELLO = [{"role": "user", "content": "hello"}]
SAID = "{{ messages | join('|', 'content') }}"

# Writes BOS itself, and uses each helper that published templates rely on.
ELABORATE = """{{ bos_token }}
{% set seen = namespace(turns=0) %}
{% macro tag(role) %}[{{ role | upper }}{{ caller() if caller }}]{% endmacro %}
{% for message in messages if message.role != 'tool' %}
    {% if loop.index > 99 %}{% break %}{% endif %}
    {% set seen.turns = seen.turns + 1 %}
    {% set body | trim %} {{ message.content }} {% endset %}
    {% if message.role == 'assistant' %}
        {% generation %}{{ tag('bot') + body ~ eos_token }}{% endgeneration %}
    {% else %}
        {% call tag(message.role) %}{{ '-' * 2 }}{% endcall %}
        {% filter lower %}{{ {'z': body, 'a': '<é>'} | tojson(indent=1) }}{% endfilter %}
    {% endif %}
    {% if loop.last %}{{ '%d turns' % seen.turns }}{% endif %}
{% endfor %}
{% if tools is not none %}{{ raise_exception('tools') }}{% endif %}
{% if add_generation_prompt %}{{ strftime_now('%%') }}{{ mood | default('calm') }}{% endif %}
"""


def load(folder, file=None):
    return load_text(ModelSettings(folder, chat_template=file))


def render(source, messages=HELLO, **options):
    return JinjaTemplate(source, samples.CONFIG).render(messages, **options)


@pytest.fixture
def folder(tmp_path):
    samples.byte_fallback().save(str(tmp_path / "tokenizer.json"))
    config = {**samples.CONFIG, "chat_template": ELABORATE}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    return tmp_path


def test_chat_ids_equal_transformers(folder, smollm):
    rng = random.Random(0)
    for source in folder, Checkpoint(smollm).fetch(TOKENIZER_FILES):
        tokenizer, template = load(source)
        oracle = PreTrainedTokenizerFast.from_pretrained(source)
        for _ in range(40):
            roles = rng.choices(["system", "user", "assistant"], k=rng.randint(1, 12))
            messages = [{"role": role, "content": samples.random_text(rng, 6)} for role in roles]
            variables = rng.choice([{}, {"mood": "glad"}])
            text = template.render(messages, variables=variables)
            expected = oracle.apply_chat_template(messages, add_generation_prompt=True, **variables)
            assert tokenizer.encode([text], add_special_tokens=False) == [expected["input_ids"]]


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_every_text_part_is_used_in_order(role):
    parts = [{"type": "text", "text": "one, "}, {"type": "text", "text": "two"}]
    assert "one, two" in render("{{ messages[0].content }}", [{"role": role, "content": parts}])


def test_a_developer_is_the_system_unless_the_template_knows_the_role():
    messages = [{"role": "developer", "content": ""}]
    assert render("{{ messages[0].role }}", messages) == "system"
    assert render("{{ messages[0].role == 'developer' }}", messages) == "True"


def test_the_final_message_can_be_continued():
    source = "{% for each in messages %}{{ each.content | trim }}|{% endfor %}"
    messages = [*HELLO, {"role": "assistant", "content": "hello "}]
    assert render(source, messages, continue_final_message=True) == "hello|hello "
    assert messages[-1]["content"] == "hello "
    with pytest.raises(RequestError, match="continue_final_message"):
        render(source, HELLO, continue_final_message=True)


@pytest.mark.parametrize(
    ("messages", "field"),
    [
        ([], "messages"),
        ("hello", "messages"),
        (["hello"], "messages[0]"),
        ([*HELLO, {"role": ["user"], "content": ""}], "messages[1].role"),
        ([{"role": "user"}], "messages[0].content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "messages[0].content[0]"),
        ([{"role": "user", "content": [{"type": "text", "text": 7}]}], "messages[0].content[0]"),
    ],
)
def test_bad_messages_name_their_field(messages, field):
    with pytest.raises(RequestError) as raised:
        render("", messages)
    assert raised.value.field == field


@pytest.mark.parametrize("name", ["messages", "add_generation_prompt", "bos_token", "range"])
def test_variables_cannot_replace_the_renderers_arguments(name):
    with pytest.raises(RequestError, match=f"chat_template_kwargs: cannot set {name}"):
        render("", variables={name: 1})


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 'a'.ljust(10 ** 10) }}", "unsafe"),
        ("{{ 'a' * 10 ** 10 }}", "longer than"),
        ("{{ 9 ** 999999999 }}", "bits"),
        ("{% set s = namespace(x='a') %}{% for _ in range(40) %}{% set s.x = s.x ~ s.x %}"
         "{% endfor %}", "longer than"),
        ("{% set s = 'a' * 1000000 %}{% for _ in range(999) %}{{ s }}{% endfor %}", "longer than"),
        ("{% set r = range(99999) %}{% for _ in r %}{% for _ in r %}{% endfor %}{% endfor %}",
         "ran for over"),
        ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}"
         "{{ f(60) }}", "ran for over"),
    ],
)  # fmt: skip
def test_a_template_is_kept_within_its_limits(source, reason, monkeypatch):
    if reason == "ran for over":
        monkeypatch.setattr(sandbox, "MAX_RENDER_S", 0.05)
    with pytest.raises(RequestError, match=f"messages: .*{reason}"):
        render(source)


@pytest.mark.parametrize("file", ["tokenizer_config.json", "chat_template.json"])
def test_templates_in_json_files(folder, file):
    def template_of(source):
        (folder / file).write_text(json.dumps({"chat_template": source}))
        return load(folder)[1]

    (folder / "tokenizer_config.json").write_text("{}")
    named = [{"name": name, "template": name + SAID} for name in ("tool_use", "default")]
    assert template_of(named).render(HELLO) == "defaulthello"
    assert template_of(named[:1]) is None
    for malformed in 5, ["default"], [{"name": "default", "template": 5}]:
        with pytest.raises(StartupError, match="chat_template"):
            template_of(malformed)


def test_named_templates_in_a_folder_of_their_own(folder):
    (folder / "chat_template.jinja").write_text("default" + SAID)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("tool_use" + SAID)
    template = load(folder)[1]
    assert (template.source, template.tool_source) == ("default" + SAID, "tool_use" + SAID)


def test_a_template_file_beats_the_checkpoints(folder):
    (folder / "chat_template.jinja").write_text("beside " + SAID)
    assert load(folder)[1].render(HELLO) == "beside hello"
    (folder / "mine.JINJA").write_text(SAID + "{{ eos_token }}", encoding="utf-8-sig")
    assert load(folder, str(folder / "mine.JINJA"))[1].render(HELLO) == "hello</s>"


@pytest.mark.parametrize(
    "source", ["", "User: {{ prompt }}", "{{ a.b }}", "{{ messages[0].role }}"]
)
def test_a_template_that_drops_the_messages_stops_the_start(folder, source):
    (folder / "mine.jinja").write_text(source)
    with pytest.raises(StartupError, match=r"mine\.jinja .*never writes"):
        load(folder, str(folder / "mine.jinja"))


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages[-1].content }}",
        "{% for m in messages[-4:] %}{{ m.content }} {% endfor %}",
        "{% for m in messages %}{{ m.role + m.text }}{% endfor %}",
    ],
)
def test_a_template_that_loses_messages_starts_only_as_the_checkpoints_own(folder, source):
    (file := folder / "chat_template.jinja").write_text(source)
    with pytest.raises(StartupError, match=r"drops a message|failed"):
        load(folder, str(file))
    template = load(folder)[1]
    with pytest.raises(RequestError, match=r"would drop|failed"):
        template.render([*HELLO, {"role": "assistant", "content": "hi"}] * 2 + HELLO)
    if "m.text" not in source:
        text = template.render([{"role": "system", "content": "Judge."}, *HELLO])
        assert text.split() == ["Judge.", "hello"]


def test_a_rerankers_template_need_not_know_the_user(folder):
    (folder / "chat_template.jinja").write_text(
        "{{ messages | selectattr('role', 'eq', 'query') | list }}"
    )
    assert load(folder)[1].probed.drops("user")
    (folder / "pair.jinja").write_text(
        "{{ messages | selectattr('role', 'in', ['query', 'document']) | list }}"
    )
    assert load(folder, str(folder / "pair.jinja"))[1].probed.shows_pairs


@pytest.mark.parametrize("name", ["broken.jinja", "missing.jinja", "chatlm"])
def test_an_unusable_template_file_stops_the_start(folder, name):
    (folder / "broken.jinja").write_text("{% for %}")
    with pytest.raises(StartupError, match=name):
        load(folder, str(folder / name))


def test_a_method_outranks_a_key_and_a_namespace_hides_its_own():
    source = "{% set n = namespace(a=1) %}{{ d.a }}{{ d.items() | length }}{{ n.a }}{{ n.b }}"
    assert Template(source).render({"d": {"a": 0, "items": 7}}) == "021"
    with pytest.raises(jinja2.exceptions.SecurityError):
        Template("{{ namespace().__class__.mro() }}").render({})


@pytest.mark.parametrize(
    "body",
    [
        "{% if not ns.found %}@{% endif %}",
        "{%- if ns.found -%} {%- elif x < 0 -%} {%- else -%}@{% endif %}",
    ],
)
def test_a_loop_that_has_found_its_item_ends(body):
    """Or Gemma 4's template, which looks ahead so from each message, would take quadratic time."""
    body = body.replace("@", "{{ x }}{% set ns.found = x == 2 %}")
    source = "{% set ns = namespace(found=false) %}{% for x in xs %}" + body + "{% endfor %}"
    items = iter(range(100))
    assert Template(source).render({"xs": items}) == "012" and next(items) == 4


@pytest.mark.parametrize(
    "loop",
    [
        "{% for x in xs %}{% if not x.skips %}b{% endif %}{% endfor %}",
        "{% for x in xs %}{% if loop.first %}{% else %}b{% endif %}{% endfor %}",
        "{% for x in xs %}{% if not on.skips %}{% elif not x.skips %}b{% endif %}{% endfor %}",
        "{% for x in xs %}{% if not on.skips %}{% endif %}{% else %}a{% endfor %}b",
    ],
)
def test_a_loop_that_may_have_more_to_say_goes_on(loop):
    on = {"skips": True}
    assert Template(loop).render({"xs": [on, {}], "on": on}) == "b"


def test_a_template_that_takes_each_schema_for_an_object_is_given_objects():
    source = (
        "{{ messages[0].content }}{% for tool in tools or [] %}{{ tool.function.name }}"
        "{% for schema in tool.function.parameters.properties.values() %}"
        "{{ schema.keys() | list }}{% endfor %}{% endfor %}"
    )
    parameters = {"properties": {"a": True, "b": False, "c": {"type": "null"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    template = JinjaTemplate(source, samples.CONFIG, tool_call_parser="hermes")
    text = template.render([{"role": "user", "content": "Go"}], tools=tools)
    assert text == "Gof[]['not']['type']"

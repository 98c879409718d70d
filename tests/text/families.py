"""Short templates that write what each family's own does, with the tokens that it has."""

from dataclasses import dataclass
from functools import cache

import tokenizers

from tests.text import samples


@dataclass(frozen=True)
class Family:
    source: str
    special: str  # its last one ends a turn
    unmarked: str = ""  # added tokens that are not special

    def added_to(self, backend):
        backend = tokenizers.Tokenizer.from_str(backend.to_str())
        backend.add_special_tokens(self.special.split())
        backend.add_tokens(self.unmarked.split())
        return backend

    @cache  # noqa: B019
    def backend(self):
        return self.added_to(samples.byte_level())


def _chatml(call, ending, before=""):
    return (
        before + "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ '<think>' ~ m.reasoning_content ~ '</think>' if m.reasoning_content }}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}"
        "<|im_end|>{% endfor %}<|im_start|>assistant\n" + ending
    )


def _pairs(pair):
    return "{% for k, v in f.arguments | items %}" + pair + "{% endfor %}"


_BARE = "{{ v if v is string else v | tojson }}"
_SWITCHED = "{{ '<think></think>' if enable_thinking is false else '<think>' }}"
_IM = "<|im_start|> <|im_end|>"

FAMILIES = {
    "harmony": Family(
        "<|start|>system<|message|>Effort {{ reasoning_effort }}<|end|>{% for t in tools or [] %}"
        "{{ '// ' + t.function.description + t.function.name }}"
        "{% for p in t.function.parameters.properties.values() if p.enum and p.default %}"
        "{{ ' or else ' + p.default }}{% endfor %}{% endfor %}{% for m in messages %}"
        "{{ raise_exception('raw') if m.role == 'assistant' and '<|channel|>' in m.content }}"
        "{% if m.tool_calls %}"
        "{{ raise_exception('both') if m.content and m.thinking }}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>"
        "{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
        "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>{% else %}"
        "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "<|start|>assistant",
        "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>",
    ),
    "gemma4": Family(
        "{{ '<|think|>' if enable_thinking }}{{ tools | tojson if tools }}"
        "{% for m in messages if m.role != 'tool' %}"
        "{% set follows = not loop.first and loop.previtem.role == m.role == 'assistant' %}"
        "{{ '<|turn>' ~ m.role ~ '\n' if not follows }}"
        "{{ '<|channel>thought\n' ~ m.reasoning ~ '<channel|>' if m.reasoning }}"
        "{% for c in m.tool_calls or [] %}<|tool_call>call:{{ c.function.name }}"
        "{{ c.function.arguments | tojson }}<tool_call|>"
        "{% for r in messages if r.tool_call_id == c.id %}<|tool_response>{{ r.content }}"
        "{% endfor %}{% endfor %}{{ m.content }}{{ '<turn|>' if m.role == 'user' }}{% endfor %}"
        "{{ '<|turn>assistant\n' if messages[-1].role != 'tool' }}"
        "{{ '<|channel>thought\n<channel|>' if not enable_thinking }}",
        '<|think|> <|turn> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response> '
        "<turn|>",
    ),
    "qwen3.5": Family(
        _chatml(
            "<tool_call>\n<function={{ f.name }}>\n"
            + _pairs("<parameter={{ k }}>\n" + _BARE + "\n</parameter>\n")
            + "</function>\n</tool_call>",
            _SWITCHED,
            "{% if enable_thinking is not false and reasoning_effort %}{{ reasoning_effort }}"
            "{{ raise_exception('no') if reasoning_effort not in ('low', 'medium', 'xhigh') }}"
            "{% endif %}",
        ),
        _IM,
        "<think> </think> <tool_call> </tool_call>",
    ),
    "glm47": Family(
        _chatml(
            "<tool_call>{{ f.name }}"
            + _pairs("<arg_key>{{ k }}</arg_key><arg_value>" + _BARE + "</arg_value>")
            + "</tool_call>",
            _SWITCHED,
        ),
        _IM,
        "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "minimax": Family(
        _chatml(
            '<minimax:tool_call><invoke name="{{ f.name }}">'
            + _pairs('<parameter name="{{ k }}">' + _BARE + "</parameter>")
            + "</invoke></minimax:tool_call>",
            "<think>",
        ),
        "<|im_start|> ]~b] <|im_end|>",
        "<think> </think> <minimax:tool_call> </minimax:tool_call>",
    ),
    "lfm2": Family(
        "{{ 'List of tools: ' ~ tools | tojson if tools }}{% for m in messages %}<|im_start|>"
        "{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}{{ '<|im_start|>assistant\n' }}",
        f"<|tool_call_start|> <|tool_call_end|> {_IM}",
    ),
    "nemotron": Family(
        _chatml(
            "<TOOLCALL>[{{ f | tojson }}]</TOOLCALL>",
            "{{ '<think></think>' if '/no_think' in messages[0].content else '<think>' }}",
        ),
        _IM,
    ),
}

_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text or '<image>' }}{% endfor %}{% endif %}"
)
# The families whose templates refuse the most.
STRICT = {
    # Its system prompt goes with a last question, and its calls have no text beside them.
    "mistral": "{{ tools | tojson if tools }}"
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{{ raise_exception('take turns') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
    "{% for m in messages %}{% if m.role == 'system' %}"
    "{{ raise_exception('late') if not loop.first }}{% elif m.role == 'user' %}[INST]"
    "{{ messages[0].content ~ '\n\n' if loop.last and messages[0].role == 'system' }}"
    + _PARTS
    + "[/INST]{% elif m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | tojson }}"
    "{% elif m.role == 'tool' %}{{ raise_exception('id') if m.tool_call_id | length != 9 }}"
    "{{ '[RESULT]' + m.content }}[/RESULT]"
    "{% else %}{{ m.content or raise_exception('empty') }}</s>{% endif %}{% endfor %}",
    "gemma3": "{{ messages[0].content ~ '\n\n' if messages[0].role == 'system' }}"
    "{% for m in messages[1 if messages[0].role == 'system' else 0:] %}"
    "{{ raise_exception('take turns') if m.role != loop.cycle('user', 'assistant') }}"
    "<start_of_turn>{{ m.role }}\n" + _PARTS + "<end_of_turn>{% endfor %}",
    "llama3": "{{ tools | tojson if tools }}{% for m in messages %}<|start_header_id|>{{ m.role }}"
    "{% if m.tool_calls %}{{ raise_exception('one call') if m.tool_calls | length > 1 }}"
    "{% set f = m.tool_calls[0].function %}"
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    "{% else %} {{ m.content }}{% endif %}<|eot_id|>{% endfor %}",
}

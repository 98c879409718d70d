"""As much of an engine as it takes to make a prompt."""

from types import SimpleNamespace

from sapwood.engine.api.chat import chat_prompt
from sapwood.engine.inputs.reading import PromptReader
from sapwood.protocol.settings import ModelSettings
from sapwood.text.messages import checked_turns
from tests.text import samples


def core_of(backend, template=None, context=8192, **settings):
    tokenizer, settings = samples.wrapped(backend), ModelSettings("model", **settings)
    limits = dict.fromkeys(("max_request_tokens", "max_total_tokens", "context_length"), context)
    info = SimpleNamespace(vocab_size=1 << 20, **limits)
    return SimpleNamespace(
        tokenizer=tokenizer,
        chat_template=template,
        settings=settings,
        info=info,
        media=None,
        encode=PromptReader(settings, info, tokenizer, None).encode,
    )


def prompt_of(core, messages, documents=None, **options):
    return chat_prompt(core, checked_turns(messages), documents=documents or (), **options)

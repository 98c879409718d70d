"""A backend whose answers a test writes, for what no model is needed to show."""

import io

from PIL import Image

import sapwood as sgl
from sapwood.lang.backend.base_backend import BaseBackend, Completion
from sapwood.lang.choices import ChoicesDecision


class Scripted(BaseBackend):
    """`answer` takes the prompt. Becomes the default backend."""

    def __init__(self, answer=lambda prompt: f"<{len(prompt)}>", template=None):
        self.answer = answer
        self.chat_template = template or self.chat_template
        self.prompts, self.params, self.prefilled = [], [], []
        sgl.set_default_backend(self)

    def get_model_name(self):
        return "scripted"

    def generate(self, transcript, params):
        self.prompts.append(transcript.prompt())
        self.params.append(params)
        return Completion([self.answer(transcript.prompt())] * params.n, {"id": "scripted"})

    def generate_stream(self, transcript, params):
        for count, piece in enumerate(self.answer(transcript.prompt()), 1):
            yield piece, {"completion_tokens": count}

    def select(self, transcript, choices, temperature, choices_method):
        return ChoicesDecision(choices[-1], {})

    def prefill(self, transcript):
        self.prefilled.append(transcript.prompt())


def run(body, **keywords):
    return sgl.function(body).run(**keywords)


def say(expr, **keywords):
    """Runs a program of one expression."""

    def body(s):
        s += expr

    return run(body, **keywords)


def picture(colour, kind="PNG"):
    buffer = io.BytesIO()
    Image.new("RGB", (32, 32), colour).save(buffer, kind)
    return buffer.getvalue()

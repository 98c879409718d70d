"""Programs on Gemini, through Vertex AI and the google-genai SDK."""

import base64
import os
from typing import Any

from sapwood.lang.backend.base_backend import Completion, Deltas
from sapwood.lang.backend.hosted import HostedBackend, import_sdk, split_system
from sapwood.lang.chat_template import Message
from sapwood.lang.media import split_data_url
from sapwood.lang.sampling import GenOptions
from sapwood.lang.transcript import Transcript

_FIELDS = (
    *("max_new_tokens", "stop", "temperature", "top_p", "top_k"),
    *("frequency_penalty", "presence_penalty"),
)
_VARIABLES = {"project": "GCP_PROJECT_ID", "location": "GCP_LOCATION"}


class VertexAI(HostedBackend):
    """Other keywords, such as `credentials`, go to the SDK's client."""

    def __init__(
        self, model_name: str, safety_settings: Any = None, **client_keywords: Any
    ) -> None:
        super().__init__(model_name, None)
        place = {key: os.environ[name] for key, name in _VARIABLES.items() if name in os.environ}
        sdk = import_sdk("google.genai", "vertexai")
        self.client = sdk.Client(**{"vertexai": True, **place, **client_keywords})
        if isinstance(safety_settings, dict):  # the older SDK's form: category -> threshold
            safety_settings = [
                {"category": _name(category), "threshold": _name(threshold)}
                for category, threshold in safety_settings.items()
            ]
        self._safety_settings = safety_settings

    def generate(self, transcript: Transcript, params: GenOptions) -> Completion:
        reply = self.client.models.generate_content(**self._arguments(transcript, params))
        return Completion([_text_of(reply)])

    def generate_stream(self, transcript: Transcript, params: GenOptions) -> Deltas:
        arguments = self._arguments(transcript, params)
        for chunk in self.client.models.generate_content_stream(**arguments):
            yield _text_of(chunk), {}

    def _arguments(self, transcript: Transcript, params: GenOptions) -> dict[str, Any]:
        system, messages = split_system(self._messages(transcript))
        sampling = self._changes(params, _FIELDS)
        if sampling.get("top_k", 1) <= 0:
            del sampling["top_k"]
        config = {
            "candidate_count": 1,
            "max_output_tokens": params.max_new_tokens,
            "stop_sequences": sampling.pop("stop", None),
            "system_instruction": system,
            "safety_settings": self._safety_settings,
            "automatic_function_calling": {"disable": True},
            **sampling,
        }
        return {"model": self.model_name, "contents": [*map(_content, messages)], "config": config}


def _name(value: Any) -> str:
    return value if isinstance(value, str) else str(value.name)


def _content(message: Message) -> dict[str, Any]:
    content = message["content"]
    parts = [{"text": content}] if isinstance(content, str) else [*map(_part, content)]
    return {"role": "model" if message["role"] == "assistant" else "user", "parts": parts}


def _part(part: dict[str, Any]) -> dict[str, Any]:
    if part["type"] == "text":
        return {"text": part["text"]}
    media_type, data = split_data_url(part["image_url"]["url"])
    return {"inline_data": {"mime_type": media_type, "data": base64.b64decode(data)}}


def _text_of(reply: Any) -> str:
    """A blocked prompt or answer is a reply with no text, which must not pass for an empty one."""
    reason = reply.prompt_feedback and reply.prompt_feedback.block_reason
    finish = reply.candidates[0].finish_reason if reply.candidates else None
    if reason or finish not in (None, "STOP", "MAX_TOKENS"):
        raise RuntimeError(f"Vertex AI gave no answer: {reason or finish}")
    return reply.text or ""

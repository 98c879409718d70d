"""Programs on Anthropic's API."""

from typing import Any

from sapwood.lang.backend.base_backend import Completion, Deltas
from sapwood.lang.backend.hosted import HostedBackend, import_sdk, split_system
from sapwood.lang.chat_template import Message
from sapwood.lang.media import split_data_url
from sapwood.lang.sampling import GenOptions
from sapwood.lang.transcript import Transcript

_FIELDS = ("max_new_tokens", "stop", "temperature", "top_p", "top_k")


class Anthropic(HostedBackend):
    """Other keywords go to the SDK's client."""

    def __init__(self, model_name: str, **client_keywords: Any) -> None:
        super().__init__(model_name, "claude")
        self.client = import_sdk("anthropic", "anthropic").Anthropic(**client_keywords)

    def generate(self, transcript: Transcript, params: GenOptions) -> Completion:
        reply = self.client.messages.create(**self._arguments(transcript, params))
        return Completion(["".join(block.text for block in reply.content if block.type == "text")])

    def generate_stream(self, transcript: Transcript, params: GenOptions) -> Deltas:
        with self.client.messages.stream(**self._arguments(transcript, params)) as stream:
            for text in stream.text_stream:
                yield text, {}

    def _arguments(self, transcript: Transcript, params: GenOptions) -> dict[str, Any]:
        system, messages = split_system(self._messages(transcript))
        sampling = self._changes(params, _FIELDS)
        optional = {"system": system, "stop_sequences": sampling.pop("stop", None)}
        return {
            "model": self.model_name,
            "messages": [*map(_with_blocks, messages)],
            "max_tokens": params.max_new_tokens,
            "extra_body": sampling,  # the SDK has no keywords for them, as only some models do
            **{name: value for name, value in optional.items() if value},
        }


def _with_blocks(message: Message) -> Message:
    if isinstance(message["content"], str):
        return message
    return message | {"content": [*map(_block, message["content"])]}


def _block(part: dict[str, Any]) -> dict[str, Any]:
    if part["type"] == "text":
        return part
    media_type, data = split_data_url(part["image_url"]["url"])
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}

"""Programs as native requests, whether those go to a server or to an `Engine`."""

import copy
import json
from abc import abstractmethod
from collections.abc import Generator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, Self

from sapwood.global_config import global_config
from sapwood.lang.backend.base_backend import BaseBackend, Completion, Deltas
from sapwood.lang.backend.scoring import choose
from sapwood.lang.chat_template import get_chat_template, get_chat_template_by_model_path
from sapwood.lang.choices import ChoicesDecision, ChoicesSamplingMethod
from sapwood.lang.own_template import own_template
from sapwood.lang.sampling import DTYPES, GenOptions
from sapwood.lang.transcript import Transcript
from sapwood.protocol.json import Json

Replies = Generator[Json, None, None]

MAX_SELECT_TEMPERATURE = 1e-5

_BESIDE_SAMPLING = (
    *("return_logprob", "logprob_start_len", "top_logprobs_num", "return_text_in_logprobs"),
    "lora_path",
)


class NativeBackend(BaseBackend):
    def __init__(self, model_info: Json, chat_template_name: str | None = None) -> None:
        self.model_info = model_info
        self._no_output: Json = {"sampling_params": {"max_new_tokens": 0}}  # to score or prefill
        if chat_template_name:
            self.chat_template = get_chat_template(chat_template_name)
        elif published := model_info.get("chat_template"):
            self.chat_template = own_template(json.dumps(published))
        else:
            self.chat_template = get_chat_template_by_model_path(model_info["model_path"])

    @abstractmethod
    def _request(self, body: Json) -> Any:
        """The reply to a body of /generate."""

    @abstractmethod
    def _stream(self, body: Json) -> Replies: ...

    def get_model_name(self) -> str:
        return str(self.model_info["model_path"])

    def with_adapter(self, lora_path: str | None) -> Self:
        """A gen brings the adapter in its parameters. The other requests get it from here."""
        if not lora_path:
            return self
        adapted = copy.copy(self)
        adapted._no_output = self._no_output | {"lora_path": lora_path}
        return adapted

    def generate(self, transcript: Transcript, params: GenOptions) -> Completion:
        reply = self._request(_prompt_fields(transcript) | _sampling_fields(params))
        replies = [*map(_checked, reply if isinstance(reply, list) else [reply])]
        return Completion([each["text"] for each in replies], replies[0]["meta_info"])

    def generate_stream(self, transcript: Transcript, params: GenOptions) -> Deltas:
        return self.deltas(_prompt_fields(transcript) | _sampling_fields(params))

    def deltas(self, body: Json) -> Deltas:
        """Streams a body of /generate that asks for one sample."""
        with closing(self._stream(body)) as replies:
            yield from map(DeltaReader().read, replies)

    def select(
        self,
        transcript: Transcript,
        choices: list[str],
        temperature: float,
        choices_method: ChoicesSamplingMethod,
    ) -> ChoicesDecision:
        if temperature > MAX_SELECT_TEMPERATURE:
            raise ValueError("temperature: select does not sample, so leave it at 0")
        prompt = _prompt_fields(transcript)
        num_tokens = _checked(self._request(prompt | self._no_output))["meta_info"]["prompt_tokens"]
        return choose(
            choices,
            choices_method,
            num_tokens,
            score_endings=partial(self._score_endings, prompt),
            score_ids=lambda ids: self._score({"input_ids": ids}, 0),
        )

    def prefill(self, transcript: Transcript) -> None:
        self._request(_prompt_fields(transcript) | self._no_output)

    def cache_prefix(self, prefix_str: str) -> None:
        self._request({"text": prefix_str} | self._no_output)

    def _score_endings(self, prompt: Json, endings: list[str], start: int) -> list[list[Any]]:
        batch = prompt | {"text": [prompt["text"] + ending for ending in endings]}
        if "image_data" in prompt:
            batch["image_data"] = [prompt["image_data"]] * len(endings)
        return self._score(batch, start)

    def _score(self, batch: Json, start: int) -> list[list[Any]]:
        asked = {
            "return_logprob": True,
            "return_text_in_logprobs": True,
            "logprob_start_len": start,
        }
        replies = self._request(batch | asked | self._no_output)
        return [_checked(reply)["meta_info"]["input_token_logprobs"] for reply in replies]


class DeltaReader:
    """Reads one sample's stream, whether its events are cumulative or incremental."""

    def __init__(self) -> None:
        self._num_characters = 0
        self._meta_info: Json = {}

    def read(self, reply: Json) -> tuple[str, Json]:
        """The new text, and the meta_info with all logprobs so far."""
        text, meta_info = _checked(reply)["text"], reply["meta_info"]
        if "output_ids" in reply and len(reply["output_ids"]) < meta_info["completion_tokens"]:
            lists = [name for name in self._meta_info if name.endswith("_logprobs")]
            meta_info |= {name: self._meta_info[name] + meta_info[name] for name in lists}
        else:
            text = text[self._num_characters :]
        self._num_characters += len(text)
        self._meta_info = meta_info
        return text, meta_info


def _checked(reply: Json) -> Json:
    """What an aborted request had written so far is not the answer that was asked for."""
    finish = reply["meta_info"].get("finish_reason")
    if isinstance(finish, Mapping) and finish["type"] == "abort":
        raise RuntimeError(f"the request was aborted: {finish.get('message')}")
    return reply


def _prompt_fields(transcript: Transcript) -> Json:
    fields: Json = {"text": transcript.prompt()}
    if not transcript.wants_special_tokens():
        fields["add_special_tokens"] = False
    if media := transcript.media():
        fields["image_data"] = media
    return fields


def _sampling_fields(params: GenOptions) -> Json:
    """Sends every value, so that a server's own defaults cannot change a program."""
    regex = params.regex
    if params.dtype:
        regex, stops = DTYPES[params.dtype]
        params = params.with_stops(stops)
    decoding = {
        "skip_special_tokens": global_config.skip_special_tokens_in_output,
        "spaces_between_special_tokens": global_config.spaces_between_special_tokens_in_out,
    }
    chosen = params.values() | {
        "regex": regex,
        "dtype": None,
        "lora_path": params.lora_path or None,
    }
    given = decoding | {name: value for name, value in chosen.items() if value is not None}
    beside = {name: given.pop(name) for name in _BESIDE_SAMPLING if name in given}
    return {"sampling_params": given, **beside}

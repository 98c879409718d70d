"""Programs on OpenAI's API, or on one like it."""

import re
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sapwood.lang.backend.base_backend import Completion, Deltas
from sapwood.lang.backend.hosted import (
    OPENAI_STYLE_FIELDS,
    HostedBackend,
    chat_completion,
    chat_deltas,
    import_sdk,
)
from sapwood.lang.chat_template import ChatTemplate, get_chat_template_by_model_path
from sapwood.lang.choices import ChoicesDecision, ChoicesSamplingMethod, token_length_normalized
from sapwood.lang.sampling import GenOptions
from sapwood.lang.transcript import Transcript

_COMPLETION_MODELS = ("gpt-3.5-turbo-instruct", "davinci-002", "babbage-002")
_REFUSES_MAX_TOKENS = re.compile(r"(?<![a-z0-9])(o\d|gpt-[5-9])")
_FORCING_BIAS = 100
_MAX_BIASED_TOKENS = 300  # the API's limit


@dataclass
class TokenUsage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False, compare=False)

    def reset(self) -> None:
        with self._lock:
            self.prompt_tokens = self.completion_tokens = 0

    def count(self, reply: Any) -> Any:
        """Adds the usage of a reply or a chunk, and gives that back."""
        if usage := reply.usage:
            with self._lock:
                self.prompt_tokens += usage.prompt_tokens
                self.completion_tokens += usage.completion_tokens
        return reply


class OpenAI(HostedBackend):
    """Other keywords go to the SDK's client.

    `select` and `dtype=int` bias token ids. `encoding` is the `tiktoken.Encoding` that gives
    them, for a model that tiktoken does not know.
    """

    def __init__(
        self,
        model_name: str,
        is_chat_model: bool | None = None,
        chat_template: ChatTemplate | str | None = None,
        is_azure: bool = False,
        *,
        encoding: Any = None,
        **client_keywords: Any,
    ) -> None:
        if is_chat_model is None:
            is_chat_model = not model_name.startswith(_COMPLETION_MODELS)
        self.is_chat_model = is_chat_model
        if not is_chat_model:
            chat_template = chat_template or get_chat_template_by_model_path(model_name)
        super().__init__(model_name, chat_template)
        sdk = import_sdk("openai", "openai")
        self.client = (sdk.AzureOpenAI if is_azure else sdk.OpenAI)(**client_keywords)
        self.token_usage = TokenUsage()
        self._given_encoding = encoding

    def generate(self, transcript: Transcript, params: GenOptions) -> Completion:
        reply = self.token_usage.count(self._create(transcript, params))
        if self.is_chat_model:
            return chat_completion(reply)
        quote = _quote(params)
        texts = [f"{quote}{choice.text}{quote}" for choice in reply.choices]
        return Completion(texts, is_cut=reply.choices[0].finish_reason == "length")

    def generate_stream(self, transcript: Transcript, params: GenOptions) -> Deltas:
        options = {"stream": True, "stream_options": {"include_usage": True}}
        with self._create(transcript, params, **options) as stream:
            chunks = map(self.token_usage.count, stream)
            if self.is_chat_model:
                yield from chat_deltas(chunks)
            else:
                yield from ((text, {}) for text in _quoted(chunks, _quote(params)) if text)

    def select(
        self,
        transcript: Transcript,
        choices: list[str],
        temperature: float,
        choices_method: ChoicesSamplingMethod,
    ) -> ChoicesDecision:
        """The API scores no prompt, so the model is steered along the choices, token by token."""
        if self.is_chat_model:
            raise NotImplementedError("select needs a completion model: use gen instead")
        if choices_method is not token_length_normalized:
            raise ValueError("choices_method: this API gives no scores to compare, so leave it out")
        encoding = self._encoding
        prompt = encoding.encode(transcript.text, allowed_special="all")
        rows = [encoding.encode(choice, allowed_special="all") for choice in choices]
        scores = [0] * len(rows)
        written: list[int] = []
        while True:
            step = len(written)
            live = [i for i, row in enumerate(rows) if row[:step] == written and len(row) > step]
            if not live:
                break
            token_id = self._next_of({rows[i][step] for i in live}, prompt + written, temperature)
            written.append(token_id)
            matching = [i for i in live if rows[i][step] == token_id]
            for i in matching:
                scores[i] += 1
            if len(matching) == 1:
                break
        return ChoicesDecision(choices[scores.index(max(scores))], {"scores": scores})

    def _next_of(self, token_ids: set[int], prompt: list[int], temperature: float) -> int:
        if len(token_ids) == 1:
            return min(token_ids)
        reply = self.client.completions.create(
            model=self.model_name,
            prompt=prompt,
            max_tokens=1,
            temperature=temperature,
            logit_bias=_forcing(token_ids),
        )
        text = self.token_usage.count(reply).choices[0].text
        for token_id in sorted(token_ids):
            if self._encoding.decode([token_id]) == text:
                return token_id
        raise RuntimeError(
            f"the model wrote {text!r}, which is no choice's token: check `encoding`"
        )

    def _create(self, transcript: Transcript, params: GenOptions, **options: Any) -> Any:
        if params.dtype and (self.is_chat_model or params.dtype not in ("int", "str")):
            raise ValueError("dtype: this API has only int and str, and only on completion models")
        options |= self._changes(params, (*OPENAI_STYLE_FIELDS, "dtype"))
        options.pop("dtype", None)
        options["temperature"] = params.temperature  # a compatible server's default may differ
        if self.is_chat_model:
            if transcript.open_role != "assistant" or transcript.turns[-1].parts:
                raise ValueError(
                    "on a chat model, gen must be the first thing in an assistant turn: "
                    "write `s += assistant(gen(...))`, or set num_api_spec_tokens"
                )
            is_newer = _REFUSES_MAX_TOKENS.search(self.model_name)
            options["max_completion_tokens" if is_newer else "max_tokens"] = params.max_new_tokens
            messages = self._messages(transcript)
            return self.client.chat.completions.create(
                model=self.model_name, messages=messages, **options
            )

        if transcript.media():
            raise ValueError("a completion model takes no images: use a chat model")
        if params.dtype == "str":
            options["stop"] = [*params.stop, '"']
        elif params.dtype == "int":
            options |= {"stop": [*params.stop, " "], "logit_bias": self._digit_bias}
        prompt = transcript.text + _quote(params)
        return self.client.completions.create(
            model=self.model_name, prompt=prompt, max_tokens=params.max_new_tokens, **options
        )

    @cached_property
    def _encoding(self) -> Any:
        """tiktoken downloads a vocabulary, so it is left until one is needed."""
        if self._given_encoding:
            return self._given_encoding
        tiktoken = import_sdk("tiktoken", "openai")
        try:
            return tiktoken.encoding_for_model(self.model_name)
        except KeyError:  # such as an Azure deployment's name
            return tiktoken.get_encoding("cl100k_base")

    @cached_property
    def _digit_bias(self) -> dict[str, int]:
        """The shortest numbers, and the space that ends one."""
        numbers = sorted(filter(bytes.isdigit, self._encoding.token_byte_values()), key=len)
        return _forcing(map(self._encoding.encode_single_token, [b" ", *numbers]))


def _forcing(token_ids: Iterable[int]) -> dict[str, int]:
    return {str(token_id): _FORCING_BIAS for token_id in [*token_ids][:_MAX_BIASED_TOKENS]}


def _quote(params: GenOptions) -> str:
    return '"' if params.dtype == "str" else ""


def _quoted(chunks: Iterable[Any], quote: str) -> Iterator[str]:
    yield quote
    yield from (chunk.choices[0].text for chunk in chunks if chunk.choices)
    yield quote

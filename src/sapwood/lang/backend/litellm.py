"""Programs on any API that LiteLLM can call."""

import os
from collections.abc import Mapping
from typing import Any

from sapwood.lang.backend.base_backend import Completion, Deltas
from sapwood.lang.backend.hosted import (
    OPENAI_STYLE_FIELDS,
    HostedBackend,
    chat_completion,
    chat_deltas,
    import_sdk,
)
from sapwood.lang.chat_template import ChatTemplate
from sapwood.lang.sampling import GenOptions
from sapwood.lang.transcript import Transcript


class LiteLLM(HostedBackend):
    def __init__(
        self,
        model_name: str,
        chat_template: ChatTemplate | str | None = None,
        api_key: str | None = None,
        organization: str | None = None,
        base_url: str | None = None,
        timeout: float | None = 600,
        max_retries: int | None = 2,
        default_headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(model_name, chat_template)
        # Or else importing LiteLLM downloads a list of prices, which programs do not use.
        os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
        self._sdk = import_sdk("litellm", "litellm")
        client = {
            "api_key": api_key,
            "organization": organization,
            "base_url": base_url,
            "timeout": timeout,
            "max_retries": max_retries,
            "extra_headers": default_headers and {**default_headers},
        }
        self._client = {name: value for name, value in client.items() if value is not None}

    def generate(self, transcript: Transcript, params: GenOptions) -> Completion:
        return chat_completion(self._create(transcript, params))

    def generate_stream(self, transcript: Transcript, params: GenOptions) -> Deltas:
        yield from chat_deltas(self._create(transcript, params, stream=True))

    def _create(self, transcript: Transcript, params: GenOptions, **options: Any) -> Any:
        sampling = self._changes(params, (*OPENAI_STYLE_FIELDS, "top_k"))
        return self._sdk.completion(
            model=self.model_name,
            messages=self._messages(transcript),
            max_tokens=params.max_new_tokens,
            **sampling | {"temperature": params.temperature},  # providers' defaults differ
            **self._client,
            **options,
        )

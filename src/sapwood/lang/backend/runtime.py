"""A server in a child process, and a client of it."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from sapwood.lang.backend.endpoint import RuntimeEndpoint
from sapwood.lang.backend.server_process import ServerProcess, free_port
from sapwood.protocol.json import Json
from sapwood.protocol.settings import ServerArgs
from sapwood.worker.sampling.processors.registry import entries_of

# Where a client finds a server that listens on every address.
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}


class Runtime:
    """Takes the server's settings as keywords, and listens on the first free port from `port`.

    The server stops at `shutdown()`, when this is collected, and when this process ends.
    """

    def __init__(
        self,
        model_path: Any = None,
        *,
        log_level: str = "error",
        launch_timeout: float = 300,
        model_override_args: Json | None = None,
        **server_args: Any,
    ) -> None:
        if model_override_args is not None:
            server_args = dict(**server_args, json_model_override_args=model_override_args)
        server_args["custom_logit_processors"] = entries_of(server_args)
        settings = self.server_args = ServerArgs(model_path, log_level=log_level, **server_args)
        settings.port = free_port(settings.host, settings.port)
        self.url = settings.url()
        if settings.host in _LOOPBACK:
            self.url = f"{self.url.partition(':')[0]}://{_LOOPBACK[settings.host]}:{settings.port}"
        self.generate_url = f"{self.url}/generate"

        self._process = ServerProcess(settings)
        self.pid = self._process.pid
        try:
            self._process.wait_until_ready(launch_timeout)
            self.endpoint = RuntimeEndpoint(
                self.url,
                next(iter(settings.api_key), None),
                settings.ssl_certfile,
                None,
                settings.admin_api_key,
            )
        except BaseException:
            self.shutdown()
            raise
        self.endpoint.owner = self

    def generate(
        self,
        prompt: str | list[str],
        sampling_params: Json | list[Json] | None = None,
        return_logprob: bool | list[bool] = False,
        logprob_start_len: int | list[int] | None = None,
        top_logprobs_num: int | list[int] | None = None,
        lora_path: str | list[str | None] | None = None,
    ) -> str:
        """The reply of /generate, as JSON text."""
        num_prompts = 1 if isinstance(prompt, str) else len(prompt)
        if isinstance(lora_path, list) and len(lora_path) != num_prompts:
            raise ValueError(f"lora_path: has {len(lora_path)} values for {num_prompts} prompts")
        body = {
            "text": prompt,
            "sampling_params": sampling_params,
            "return_logprob": return_logprob,
            "logprob_start_len": logprob_start_len,
            "top_logprobs_num": top_logprobs_num,
            "lora_path": lora_path,
        }
        return self.endpoint.post("/generate", body)

    def encode(self, prompt: str | list[str]) -> str:
        """The reply of /encode, as JSON text."""
        return self.endpoint.post("/encode", {"text": prompt})

    async def async_generate(
        self, prompt: str, sampling_params: Json | None = None
    ) -> AsyncIterator[str]:
        """The text, piece by piece."""
        if not isinstance(prompt, str) or (sampling_params or {}).get("n") not in (None, 1):
            raise ValueError("prompt: async_generate streams one sample of one prompt")
        deltas = self.endpoint.deltas({"text": prompt, "sampling_params": sampling_params})
        reader = ThreadPoolExecutor(1)  # its own, so that no stream waits for another
        try:
            while delta := await asyncio.wrap_future(reader.submit(next, deltas, None)):
                if delta[0]:
                    yield delta[0]
        finally:
            reader.submit(deltas.close)
            reader.shutdown(wait=False)

    add_request = async_generate

    async def get_server_info(self) -> Json:
        return await asyncio.to_thread(self.endpoint.get_server_info)

    def cache_prefix(self, prefix: str) -> None:
        self.endpoint.cache_prefix(prefix)

    def start_profile(self) -> None:
        self.endpoint.start_profile()

    def stop_profile(self) -> None:
        self.endpoint.stop_profile()

    def get_tokenizer(self) -> Any:
        """transformers' class that follows tokenizer.json to the letter, as the server does."""
        from transformers import PreTrainedTokenizerFast

        settings = self.server_args
        return PreTrainedTokenizerFast.from_pretrained(
            settings.tokenizer_path,
            revision=settings.revision if settings.tokenizer_path == settings.model_path else None,
            cache_dir=settings.download_dir,
        )

    def shutdown(self) -> None:
        self._process.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

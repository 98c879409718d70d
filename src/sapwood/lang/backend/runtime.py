"""A server in a child process, and a client of it."""

import asyncio
import errno
import os
import socket
import subprocess
import sys
import weakref
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from sapwood.engine.process import child_environment
from sapwood.lang.backend.native import Json
from sapwood.lang.backend.runtime_endpoint import RuntimeEndpoint
from sapwood.protocol.channel import Channel
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import Settings
from sapwood.worker.processors.registry import entries_of

_EXIT_GRACE_S = 30.0
_LAST_PORT = 65535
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
        settings = self.server_args = Settings(model_path, log_level=log_level, **server_args)
        settings.port = free_port(settings.host, settings.port)
        self.url = settings.url()
        if settings.host in _LOOPBACK:
            self.url = f"{self.url.partition(':')[0]}://{_LOOPBACK[settings.host]}:{settings.port}"
        self.generate_url = f"{self.url}/generate"

        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "sapwood.cli.child", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=None if settings.log_level in ("debug", "info") else subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=child_environment(),
                start_new_session=True,  # Ctrl-C is the caller's to handle
            )
        self.pid = process.pid
        self._stop = weakref.finalize(self, _stop, process, ours, os.getpid())
        try:
            _wait_until_ready(ours, settings, launch_timeout)
            self.endpoint = RuntimeEndpoint(
                self.url, settings.api_key, settings.ssl_certfile, None, settings.admin_api_key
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
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


def free_port(host: str, first: int) -> int:
    """The first port from `first` that nothing listens on. From 0, any."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in range(first, _LAST_PORT + 1):
        try:
            with socket.create_server((host, port), family=family) as listener:
                return int(listener.getsockname()[1])
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise StartupError(f"cannot listen on {host!r} ({error}): change host") from None
    raise StartupError(f"no port from {first} up is free: change port")


def terminate_process(process: subprocess.Popen[Any]) -> None:
    """Stops a server and waits for it. Its worker goes with it."""
    process.terminate()
    try:
        process.wait(_EXIT_GRACE_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _wait_until_ready(connection: socket.socket, settings: Settings, timeout_s: float) -> None:
    connection.settimeout(timeout_s)
    channel = Channel(connection)
    try:
        channel.send(settings)
        report: str = channel.receive(str)
    except TimeoutError:
        problem = f"the server was not ready after {timeout_s:g} s: raise launch_timeout"
        raise StartupError(problem) from None
    except (EOFError, OSError):
        raise StartupError("the server exited before it was ready") from None
    if report != "ready":  # then it is a traceback
        raise StartupError(report.rpartition(f"{StartupError.__name__}: ")[2].strip())


def _stop(process: subprocess.Popen[bytes], connection: socket.socket, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked copy leaves the server alone
        terminate_process(process)
        connection.close()

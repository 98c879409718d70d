"""Programs on a server."""

import json
from typing import Any

from sapwood.lang.backend.http import HttpClient, StatusError
from sapwood.lang.backend.native import NativeBackend, Replies
from sapwood.protocol.json import Json


class RuntimeEndpoint(NativeBackend):
    """`verify` is a file of certificates to trust. `timeout` is the longest silence, in seconds."""

    def __init__(
        self,
        base_url: str,
        api_key: str | None = None,
        verify: str | bool | None = None,
        chat_template_name: str | None = None,
        admin_api_key: str | None = None,
        *,
        timeout: float = 3600,
    ) -> None:
        self.base_url = base_url
        self.owner: object = None  # a `Runtime`, whose server would stop if it were collected
        self._connection = HttpClient(base_url, timeout, verify)
        self._key = api_key or admin_api_key
        self._admin_key = admin_api_key or api_key
        model_info = json.loads(self._connection.call("GET", "/get_model_info", self._key))
        super().__init__(model_info, chat_template_name)

    def flush_cache(self) -> bool:
        try:
            self._connection.call("POST", "/flush_cache", self._admin_key)
        except StatusError as error:
            if error.status == 400:  # requests are running
                return False
            raise
        return True

    def get_server_info(self) -> dict[str, Any]:
        info: Json = json.loads(self._connection.call("GET", "/get_server_info", self._admin_key))
        return info

    def start_profile(self) -> None:
        self._connection.call("POST", "/start_profile", self._admin_key)

    def stop_profile(self) -> None:
        self._connection.call("POST", "/stop_profile", self._admin_key)

    def post(self, path: str, body: Json) -> str:
        return self._connection.call("POST", path, self._key, body).decode()

    def _request(self, body: Json) -> Any:
        return json.loads(self.post("/generate", body))

    def _stream(self, body: Json) -> Replies:
        return self._connection.events("/generate", self._key, body | {"stream": True})

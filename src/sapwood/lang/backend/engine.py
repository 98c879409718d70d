"""Programs on an `Engine` in this process."""

from typing import Any

from sapwood.engine.api.offline import Engine
from sapwood.lang.backend.native import NativeBackend, Replies
from sapwood.protocol.json import Json

__all__ = ["Engine", "EngineBackend"]


class EngineBackend(NativeBackend):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.get_model_info())
        self._engine = engine

    def flush_cache(self) -> bool:
        return self._engine.flush_cache()

    def get_server_info(self) -> dict[str, Any]:
        return self._engine.get_server_info()

    def _request(self, body: Json) -> Any:
        keywords = {**body, "progress_bar": False}
        return self._engine.generate(keywords.pop("text", None), **keywords)

    def _stream(self, body: Json) -> Replies:
        yield from self._request(body | {"stream": True})

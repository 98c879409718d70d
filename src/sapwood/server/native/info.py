"""The routes that describe the model and the server."""

from fastapi import APIRouter, Response

from sapwood.engine.core import Core
from sapwood.server.http.description import described
from sapwood.server.http.responses import json_response

_MODEL_INFO = {
    **dict.fromkeys(["model_path!", "tokenizer_path!", "served_model_name!"], str),
    **dict.fromkeys(["weight_version!", "model_type!", "reasoning_parser"], str),
    "tool_call_parser": str,
    "chat_template": object,
    "architectures!": [str],
    "vocab_size!": int,
    "preferred_sampling_params": dict,
    **dict.fromkeys(["is_generation!", "has_image_understanding!"], bool),
    "has_audio_understanding!": bool,
}
_LOAD = {
    **dict.fromkeys(["replica!", "num_running!", "num_waiting!", "num_steps!"], int),
    **dict.fromkeys(["used_tokens!", "cached_tokens!", "free_tokens!"], int),
}
_SERVER_INFO = {
    "status!": "ready",
    "version!": str,
    "max_total_num_tokens!": int,
    "max_req_input_len!": int,
    "last_gen_throughput!": float,
    "internal_states!": [_LOAD],
}


def routes(core: Core) -> APIRouter:
    router = APIRouter()

    @router.get("/get_model_info")
    @router.get("/model_info")
    @described("The model's paths, name and architecture.", reply=_MODEL_INFO, inert=True)
    async def model_info() -> Response:
        return json_response(core.model_info())

    @router.get("/get_server_args")
    @router.get("/get_server_info")
    @router.get("/server_info")
    @described("The load, beside every setting that is no secret.", reply=_SERVER_INFO, inert=True)
    def server_info() -> Response:
        return json_response(core.server_info())

    return router

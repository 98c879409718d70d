"""The routes that describe the model and the server."""

from starlette.responses import Response

from sapwood.engine.api.info import ModelInfo, ServerInfo, model_info, server_info
from sapwood.server.http.call import HttpCall
from sapwood.server.http.responses import json_response
from sapwood.server.http.routing import Routes

routes = Routes(inert=True)


@routes.add("GET", "/model_info", "/get_model_info")
async def describe_model(call: HttpCall) -> ModelInfo:
    """The model's paths, name and architecture."""
    return model_info(call.model())


@routes.add("GET", "/server_info", "/get_server_info", "/get_server_args", reply=ServerInfo)
async def describe_server(call: HttpCall) -> Response:
    """Every setting that is no secret, and in `internal_states` each replica's load."""
    info = await call.run(server_info, call.model(), call.server.settings, slow="workers")
    return json_response(info)

"""The routes that describe the model and the server."""

from sapwood.engine.info import ModelInfo
from sapwood.protocol.json import Json
from sapwood.server.http.call import HttpCall
from sapwood.server.http.routing import Routes

routes = Routes(inert=True)


@routes.add("GET", "/model_info", "/get_model_info")
async def model_info(call: HttpCall) -> ModelInfo:
    """The model's paths, name and architecture."""
    return call.model().model_info()


@routes.add("GET", "/server_info", "/get_server_info", "/get_server_args")
async def server_info(call: HttpCall) -> Json:
    """Every setting that is no secret, and in `internal_states` each replica's load."""
    return await call.run(call.model().server_info, call.server.settings, slow="workers")

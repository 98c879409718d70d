"""The routes that describe the model and the server."""

from typing import TypedDict

from starlette.responses import Response

from sapwood.engine.api.info import ModelInfo, ServerInfo, model_info, server_info
from sapwood.protocol.messages import Load
from sapwood.server.http.call import HttpCall
from sapwood.server.http.responses import json_response
from sapwood.server.http.routing import Routes

routes = Routes(inert=True, loads=True)


class ReplicaLoad(TypedDict):
    """In SGLang's words, where a replica is a data-parallel rank."""

    dp_rank: int
    num_running_reqs: int
    num_waiting_reqs: int
    num_used_tokens: int
    max_total_num_tokens: int
    token_usage: float


@routes.add("GET", "/model_info", "/get_model_info")
async def describe_model(call: HttpCall) -> ModelInfo:
    """The model's paths, name and architecture."""
    return model_info(await call.model())


@routes.add("GET", "/server_info", "/get_server_info", "/get_server_args", reply=ServerInfo)
async def describe_server(call: HttpCall) -> Response:
    """Every setting that is no secret, and in `internal_states` each replica's load."""
    info = await call.run(server_info, await call.model(), call.server.settings, slow="workers")
    return json_response(info)


@routes.add("GET", "/weight_version", "/get_weight_version", inert=False)
async def weight_version(call: HttpCall) -> dict[str, str]:
    """The label of the weights that serve."""
    return {"weight_version": (await call.model()).supervisor.weight_version}


@routes.add("GET", "/v1/loads", inert=False)
async def loads(call: HttpCall) -> dict[str, list[ReplicaLoad]]:
    """In `loads`, the requests and KV tokens of each replica that serves."""
    core = call.served().core
    by_replica = await call.run(core.supervisor.loads, slow="workers") if core else {}
    return {"loads": [_replica_load(*each) for each in by_replica.items()]}


def _replica_load(index: int, load: Load) -> ReplicaLoad:
    pool_tokens = load.used_tokens + load.cached_tokens + load.free_tokens
    return {
        "dp_rank": index,
        "num_running_reqs": load.num_running,
        "num_waiting_reqs": load.num_waiting,
        "num_used_tokens": load.used_tokens,
        "max_total_num_tokens": pool_tokens,
        "token_usage": load.used_tokens / max(pool_tokens, 1),
    }

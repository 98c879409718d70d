"""The routes with which a trainer changes the weights, and borrows the device's memory."""

from typing import Annotated, Any

from msgspec import Struct

from sapwood.engine.api.given_tensors import pieces_of_file
from sapwood.engine.api.weights import (
    UPDATED,
    DiskUpdate,
    GroupUpdate,
    JoinGroup,
    LeaveGroup,
    MemoryTags,
    ReadWeights,
    TensorUpdate,
    WeightUpdates,
)
from sapwood.protocol.errors import RequestError
from sapwood.protocol.schema import shaped
from sapwood.server.admin.folders import permitted_path
from sapwood.server.http.call import HttpCall
from sapwood.server.http.routing import Routes


class DoneReply(Struct):
    success: bool = True
    message: str = "Done."


class UpdateReply(Struct):
    num_paused_requests: int
    success: bool = True
    message: str = UPDATED


def _check(call: HttpCall) -> None:
    if not call.server.settings.enable_weight_updates:
        raise RequestError("weights", "need a server that was started with --enable-weight-updates")
    # Any web page can have a browser send a GET, but none can give that a body.
    headers = call.request.headers
    has_body = int(headers.get("content-length", 0)) or "transfer-encoding" in headers
    if call.request.method == "GET" and not has_body:
        raise RequestError("body", "a GET must have one: send {}")


routes = Routes(
    management=True,
    may_be_empty=True,
    check=_check,
    refusal=lambda _, error: {"success": False, "message": str(error)},  # which trainers read
)


async def _act(call: HttpCall, method: Any, *arguments: object) -> Any:
    return await call.run(method, await call.companion(WeightUpdates), *arguments, slow="workers")


@routes.add(
    "POST",
    "/update_weights_from_disk",
    "/update_weights",
    example={"model_path": "step-100", "weight_version": "100"},
)
async def from_disk(call: HttpCall, body: DiskUpdate) -> UpdateReply:
    """Loads other weights of the same model, once running requests have ended."""
    if (path := body.model_path) != call.served().settings.model_path:  # which the operator chose
        body.model_path = await call.run(permitted_path, call.server.settings, "model_path", path)
    return UpdateReply(await _act(call, WeightUpdates.from_disk, body))


@routes.add("POST", "/update_weights_from_tensor", upload=("application/octet-stream", bytes))
async def from_tensor(call: HttpCall, query: TensorUpdate) -> UpdateReply:
    """Replaces the tensors that the body, a safetensors file, holds."""
    content = b"".join([chunk async for chunk in call.chunks()])
    pieces = pieces_of_file(content)
    return UpdateReply(await _act(call, WeightUpdates.from_pieces, query, pieces, "body"))


@routes.add(
    "POST",
    "/init_weights_update_group",
    example={"master_address": "::1", "master_port": 29500, "rank_offset": 1, "world_size": 2},
)
async def join_group(call: HttpCall, body: JoinGroup) -> DoneReply:
    """Has every rank join a trainer's process group."""
    await _act(call, WeightUpdates.join_group, body)
    return DoneReply()


@routes.add("POST", "/destroy_weights_update_group", example={})
async def leave_group(call: HttpCall, body: LeaveGroup) -> DoneReply:
    """Leaves that group."""
    await _act(call, WeightUpdates.leave_group, body)
    return DoneReply()


@routes.add(
    "POST",
    "/update_weights_from_distributed",
    example={"names": ["model.norm.weight"], "dtypes": ["bfloat16"], "shapes": [[576]]},
)
async def from_group(call: HttpCall, body: GroupUpdate) -> UpdateReply:
    """Replaces the tensors that the group's rank 0 broadcasts, in the order named."""
    return UpdateReply(await _act(call, WeightUpdates.from_group, body))


@routes.add(
    "GET POST", "/get_weights_by_name", example={"name": "model.norm.weight", "truncate_size": 4}
)
async def read(
    call: HttpCall, body: ReadWeights
) -> Annotated[Any, shaped(list[float], list[list[float]])]:
    """A tensor's leading rows."""
    return await _act(call, WeightUpdates.read, body)


@routes.add("GET POST", "/release_memory_occupation", example={})
async def release(call: HttpCall, body: MemoryTags) -> DoneReply:
    """Frees the device's memory. New requests wait until it is resumed."""
    await _act(call, WeightUpdates.release_memory, body)
    return DoneReply()


@routes.add("GET POST", "/resume_memory_occupation", example={})
async def resume(call: HttpCall, body: MemoryTags) -> DoneReply:
    """Takes the memory back."""
    await _act(call, WeightUpdates.resume_memory, body)
    return DoneReply()

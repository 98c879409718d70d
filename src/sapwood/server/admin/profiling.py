"""/start_profile and /stop_profile. Only the operator chooses where traces may be written."""

import asyncio
import logging
import secrets
import time
from contextlib import suppress
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from sapwood.engine.core import Core
from sapwood.engine.inputs import fields
from sapwood.protocol.errors import RequestError, WorkerError
from sapwood.protocol.messages import Profile
from sapwood.server.common.unknown import warn_of_unknown
from sapwood.server.http.body import Body, read_body
from sapwood.server.http.description import described, noted

logger = logging.getLogger(__name__)

MAX_PROFILE_S = 120  # a recording grows with every kernel, so a forgotten one must end
_POLL_S = 0.02
_NUM_KERNELS_SHOWN = 20
_BODY = {
    "output_dir": noted(str, "A folder within --profile-dir."),
    "num_steps": noted(int, "Stop once this many steps have passed.", minimum=1),
    "activities": noted([("CPU", "GPU")], "With CPU, a GPU's trace shows the host's work too."),
}
_PLAIN = {"reply": str, "reply_type": "text/plain", "management": True}


def routes(core: Core) -> APIRouter:
    router = APIRouter()
    recorder = _Recorder(core)

    @router.api_route("/start_profile", methods=["GET", "POST"])
    @described(
        "Starts recording where the worker's time goes.", body=_BODY, may_be_empty=True, **_PLAIN
    )
    async def start_profile(request: Request) -> Response:
        await recorder.start(await read_body(request, may_be_empty=True))
        return PlainTextResponse("Profiling has started.\n")

    @router.api_route("/stop_profile", methods=["GET", "POST"])
    @described("Stops recording, and lists the kernels that took longest.", **_PLAIN)
    async def stop_profile() -> Response:
        return PlainTextResponse(await recorder.stop())

    return router


class _Recorder:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._lock = asyncio.Lock()
        self._trace: Path | None = None
        self._stopper: asyncio.Task[None] | None = None

    async def start(self, body: Body) -> None:
        warn_of_unknown(body, _BODY.keys())
        num_steps = fields.integer("num_steps", body.get("num_steps"), 1, fields.INT64_MAX, 0)
        activities = fields.strings("activities", body.get("activities"), 8, 32)
        if not set(activities) <= {"CPU", "GPU"}:
            raise RequestError("activities", "may hold only CPU and GPU")
        async with self._lock:
            trace = _trace_path(self._core.settings.profile_dir, body.get("output_dir"))
            await asyncio.to_thread(self._core.start_profile, with_host="CPU" in activities)
            first_step = (await asyncio.to_thread(self._core.load)).num_steps
            if self._stopper:  # of a recording that was lost with its worker
                self._stopper.cancel()
            self._trace = trace
            self._stopper = asyncio.create_task(self._stop_later(first_step, num_steps))

    async def stop(self) -> str:
        async with self._lock:
            stopper, trace, self._stopper, self._trace = self._stopper, self._trace, None, None
            if stopper and stopper is not asyncio.current_task():
                stopper.cancel()
            profile = await asyncio.to_thread(
                self._core.stop_profile, str(trace) if trace else None
            )
        return _summary(profile) + (f"The trace is {trace.name}\n" if trace else "")

    async def _stop_later(self, first_step: int, num_steps: int) -> None:
        with suppress(WorkerError, RequestError):
            with suppress(TimeoutError):
                async with asyncio.timeout(MAX_PROFILE_S):
                    while not num_steps or await self._num_steps() < first_step + num_steps:
                        await asyncio.sleep(_POLL_S if num_steps else MAX_PROFILE_S)
            logger.warning("The profile has ended. %s", (await self.stop()).rstrip())

    async def _num_steps(self) -> int:
        return (await asyncio.to_thread(self._core.load)).num_steps


def _trace_path(profile_dir: str | None, output_dir: object) -> Path | None:
    if profile_dir is None:
        if output_dir is not None:
            raise RequestError("output_dir", "needs a server that was started with --profile-dir")
        return None
    root = Path(profile_dir).expanduser().resolve()
    name = "" if output_dir is None else fields.string("output_dir", output_dir, 1024)
    try:
        folder = (root / name).resolve()
        if is_inside := folder.is_relative_to(root):
            folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError, RuntimeError):  # the last for a loop of links
        raise RequestError("output_dir", "cannot be made within --profile-dir") from None
    if not is_inside:
        raise RequestError("output_dir", "must lie within --profile-dir")
    return folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}.trace.json"


def _summary(profile: Profile) -> str:
    lines = [f"The device was busy for {profile.busy_s:.3f} s of {profile.span_s:.3f} s."]
    lines += [
        f"{1000 * time_s:10.2f} ms {count:8} x  {name:.100}"
        for name, count, time_s in profile.kernels[:_NUM_KERNELS_SHOWN]
    ]
    return "\n".join(lines) + "\n"

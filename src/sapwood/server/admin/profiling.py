"""/start_profile and /stop_profile. Only the operator chooses where traces may be written."""

import asyncio
import logging
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Struct

from sapwood.engine.core import Core
from sapwood.protocol.errors import RequestError, WorkerError
from sapwood.protocol.messages import Profile
from sapwood.protocol.schema import Positive, doc
from sapwood.server.http.call import HttpCall
from sapwood.server.http.routing import Routes

logger = logging.getLogger(__name__)

MAX_PROFILE_S = 120  # a recording grows with every kernel, so a forgotten one must end
_POLL_S = 0.02
_NUM_KERNELS_SHOWN = 20

routes = Routes(management=True, reply_type="text/plain")

_Activity = Literal["CPU", "GPU"]


class ProfileBody(Struct):
    output_dir: Annotated[str, doc("A folder within --profile-dir.", max_length=1024)] | None = None
    num_steps: Annotated[Positive, doc("Stop once this many steps have passed.")] | None = None
    activities: Annotated[
        _Activity | list[_Activity], doc("With CPU, a GPU's trace shows the host's work too.")
    ] = "GPU"


@routes.add("GET POST", "/start_profile", may_be_empty=True)
async def start_profile(call: HttpCall, body: ProfileBody) -> str:
    """Starts recording where the worker's time goes."""
    trace = _trace_path(call.server.settings.profile_dir, body.output_dir)
    recorder = await call.companion(_Recorder)
    await recorder.start(trace, body.num_steps or 0, "CPU" in body.activities)
    return "Profiling has started.\n"


@routes.add("GET POST", "/stop_profile")
async def stop_profile(call: HttpCall) -> str:
    """Stops recording, and lists the kernels that took longest."""
    return await (await call.companion(_Recorder)).stop()


class _Recorder:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._lock = asyncio.Lock()
        self._trace: Path | None = None
        self._stopper: asyncio.Task[None] | None = None

    async def start(self, trace: Path | None, num_steps: int, with_host: bool) -> None:
        async with self._lock:
            await asyncio.to_thread(self._core.start_profile, with_host)
            first_step = await self._num_steps()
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


def _trace_path(profile_dir: str | None, output_dir: str | None) -> Path | None:
    if profile_dir is None:
        if output_dir is not None:
            raise RequestError("output_dir", "needs a server that was started with --profile-dir")
        return None
    root = Path(profile_dir).expanduser().resolve()
    try:
        folder = (root / (output_dir or "")).resolve()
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

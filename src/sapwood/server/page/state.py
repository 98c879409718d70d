"""What one viewer is told. All of the page's privacy rules are here and in `Query`."""

import asyncio
import time
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import msgspec

from sapwood.engine.core import Core
from sapwood.protocol.errors import WorkerError
from sapwood.protocol.messages import Call
from sapwood.scheduler.view import QUOTED_TOKENS, Query, View
from sapwood.server.page.recent import Recent, Visit

Json = dict[str, Any]

_MAX_WORKER_SHARE = 0.02  # of its time, however many look and however often
_LOAD_WAIT_S = 1.0
_SPAN_TEXT = "▣"


@dataclass(frozen=True)
class Viewer:
    salt: str | None  # a secret, under which the playground sends its requests
    reads_all: bool

    def owns(self, visit: Visit) -> bool:
        return bool(self.salt and self.salt in visit.cache_salt)

    def may_read(self, visit: Visit) -> bool:
        return self.reads_all or self.owns(visit)


class State:
    def __init__(self, core: Core, recent: Recent) -> None:
        self._core = core
        self._recent = recent
        self._turn = asyncio.Lock()
        self._next_view_s = 0.0

    async def told_to(self, viewer: Viewer, chosen_number: int | None) -> Json:
        core, visits = self._core, self._recent.visits()
        started = [each for each in visits if each.num_cached is not None]
        named = [each for each in visits if each.number == chosen_number]
        chosen = next(reversed(named or started), None)
        num_cached = chosen.num_cached if chosen else None  # it may start while the worker is asked
        own = next(filter(viewer.owns, reversed(visits)), None)
        query = Query(viewer.reads_all, own and own.request(), chosen and chosen.request())
        query.num_cached = num_cached or 0
        replica = chosen.replica if chosen else 0
        view = await self._view(replica, query)
        load = await core.supervisor.recent_load(_LOAD_WAIT_S)
        return {
            "model": {
                "name": core.settings.served_model_name,
                "dtype": core.info.dtype,
                "device": core.info.device_name,
                "reads_images": core.media is not None,
            },
            "is_paused": core.is_paused,
            "quotes_all": viewer.reads_all,
            "load": load,
            "totals": self._recent.totals(core.supervisor.num_tokens),
            "cache": view and self._cache(view, replica),
            "visits": [self._listed(each, viewer) for each in visits],
            "departure": chosen and view and self._departure(chosen, num_cached, view, viewer),
        }

    async def _view(self, replica: int, query: Query) -> View | None:
        async with self._turn:
            await asyncio.sleep(max(0, self._next_view_s - time.monotonic()))
            try:
                client = self._core.supervisor.replicas[replica].client
                reply = await asyncio.wrap_future(client.ask(Call("view_cache", (query,))))
            except WorkerError:
                return None
            view = msgspec.convert(reply.value, View)
            self._next_view_s = time.monotonic() + view.spent_s / _MAX_WORKER_SHARE
        return view

    def _cache(self, view: View, replica: int) -> Json:
        branches = [
            msgspec.structs.asdict(each) | {"quote": self._text(each.quote)}
            for each in view.branches
        ]
        return {
            "branches": branches,
            "num_left_out": view.num_left_out,
            "replica": replica,
            "num_replicas": self._core.settings.dp_size,
        }

    def _listed(self, visit: Visit, viewer: Viewer) -> Json:
        """Prompts differ at their ends, so that is what it quotes."""
        may_read, length = viewer.may_read(visit), len(visit.token_ids)
        return {
            "number": visit.number,
            "rid": visit.rid if may_read else None,
            "quote": self._quote(visit, length - QUOTED_TOKENS, length) if may_read else None,
            "num_tokens": length,
            "num_cached": visit.num_cached,
            "first_token_s": visit.first_token_s,
            "is_finished": visit.is_finished,
        }

    def _departure(self, visit: Visit, num_cached: int | None, view: View, viewer: Viewer) -> Json:
        reason = self._reason(visit, num_cached, view)
        before = after = None
        if num_cached is not None and reason in ("forked", "extended") and viewer.may_read(visit):
            before = self._quote(visit, num_cached - QUOTED_TOKENS, num_cached)
            after = self._quote(visit, num_cached, num_cached + QUOTED_TOKENS)
        return {
            "number": visit.number,
            "num_tokens": len(visit.token_ids),
            "num_cached": num_cached,
            "reason": reason,
            "num_rivals": view.num_rivals,
            "before": before,
            "after": after,
            "rival": None if after is None else self._text(view.rival),
        }

    def _reason(self, visit: Visit, num_cached: int | None, view: View) -> str:
        """Why no more of it was cached."""
        if num_cached is None:
            return "unstarted"
        if self._core.settings.disable_radix_cache:
            return "disabled"
        if num_cached == visit.scored_from:
            return "scored"
        if num_cached and num_cached >= len(visit.token_ids) - 1:
            return "whole"
        return "forked" if view.num_rivals else "extended"

    def _quote(self, visit: Visit, start: int, end: int) -> str | None:
        start = max(start, 0)
        token_ids = visit.token_ids[start:end].copy()
        for span in visit.spans:
            token_ids[max(span.start - start, 0) : max(span.start + span.length - start, 0)] = -1
        return self._text(token_ids.tolist())

    def _text(self, token_ids: list[int] | None) -> str | None:
        """A span's ids are negative."""
        if token_ids is None:
            return None
        tokenizer, pieces = self._core.tokenizer, []
        for is_span, run in groupby(token_ids, lambda token_id: token_id < 0):
            if is_span:
                pieces.append(_SPAN_TEXT)
            elif tokenizer is None:
                pieces += (f"{token_id} " for token_id in run)
            else:
                spelling = tokenizer.join_bytes(run, skip_special_tokens=False)
                pieces.append(spelling.decode(errors="replace"))
        return "".join(pieces)

"""What one viewer is told. Text reaches the page only through `may_read` and the `Query`."""

import asyncio
import secrets
import time
from collections import deque
from dataclasses import dataclass
from itertools import groupby

import msgspec

from sapwood.engine.core import Core
from sapwood.protocol.errors import WorkerError
from sapwood.protocol.json import Json
from sapwood.protocol.messages import Call
from sapwood.protocol.tenants import Caller
from sapwood.protocol.view import QUOTED_TOKENS, Query, View
from sapwood.server.catalog.model import HostedModel
from sapwood.server.page.recent import Recent, Visit

MAX_LISTED = 100
_MAX_HELD = 8
_MAX_TRUNKS = 12
_MAX_WORKER_SHARE = 0.02  # of its time, however many look and however often
_SPAN_TEXT = "▣"


@dataclass(frozen=True)
class Viewer:
    caller: Caller
    salt: str | None  # a secret, under which the playground sends its requests
    reads_all: bool
    is_confined: bool  # to its own tenant's part of the cache

    def may_see(self, visit: Visit) -> bool:
        return self.caller.manages or visit.tenant == self.caller.tenant

    def owns(self, visit: Visit) -> bool:
        return bool(self.salt and self.salt in visit.cache_salt)

    def may_read(self, visit: Visit) -> bool:
        return self.reads_all or self.owns(visit)


def listing(model: HostedModel) -> Json:
    outline = model.outline
    return {
        "name": model.name,
        "task": outline and outline.purpose,
        "reads_images": bool(outline and outline.reads_images),
        "state": model.state,
        "memory_bytes": model.memory_bytes,
        "num_waiting": len(model.line),
        "error": model.failure if model.state == "failed" else None,
    }


class PageState:
    def __init__(self, core: Core) -> None:
        self._core = core
        self.recent = Recent()
        self._run = secrets.token_hex(8)  # totals and numbers begin again with each load
        self._turn = asyncio.Lock()
        self._next_view_s = 0.0
        self._held: deque[Visit] = deque(maxlen=_MAX_HELD)  # chosen ones, which outlast the rest

    async def told_to(self, viewer: Viewer, chosen_number: int) -> Json:
        core, visits = self._core, list(filter(viewer.may_see, self.recent.visits()))
        chosen = self._chosen(chosen_number, visits, viewer)
        own = next(filter(viewer.owns, reversed(visits)), None)
        query = Query(viewer.reads_all, own.request() if own else None)
        if viewer.is_confined:
            latest = {(each.cache_salt, each.adapter): each for each in visits}
            query.trunks = [each.request() for each in [*latest.values()][-_MAX_TRUNKS:]]
        if chosen:
            query.followed, query.num_cached = chosen.request(), chosen.num_matched
        replica = chosen.replica if chosen else 0
        view = await self._view(replica, query)
        load = await core.supervisor.recent_load()
        return {
            "run": self._run,
            "model": {
                "name": core.adapters.base_name,
                "dtype": core.info.dtype,
                "device": core.info.device_name,
            },
            "is_paused": core.is_paused,
            "quotes_all": viewer.reads_all,
            "load": load,
            "totals": self.recent.totals(core.supervisor.num_tokens),
            "cache": view and self._cache(view, replica),
            "visits": [self._listed(each, viewer) for each in visits[-MAX_LISTED:]],
            "departure": chosen and view and self._departure(chosen, view, viewer),
        }

    def _chosen(self, number: int, visits: list[Visit], viewer: Viewer) -> Visit | None:
        """The latest, unless one with that number is remembered."""
        held = next((each for each in self._held if each.number == number), None)
        if held and viewer.may_see(held):
            return held
        if found := next((each for each in visits if each.number == number), None):
            self._held.append(found)
        return found or next(reversed(visits), None)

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
        start = length - QUOTED_TOKENS
        return {
            "number": visit.number,
            "rid": visit.rid if may_read else None,
            "quote": self._quote(visit, start, length, is_plain=True) if may_read else None,
            "num_tokens": length,
            "num_cached": visit.num_cached,
            "first_token_s": visit.first_token_s,
        }

    def _departure(self, visit: Visit, view: View, viewer: Viewer) -> Json:
        reason, num_matched = self._reason(visit, view), visit.num_matched
        before = after = None
        if reason in ("forked", "extended") and viewer.may_read(visit):
            before = self._quote(visit, num_matched - QUOTED_TOKENS, num_matched)
            after = self._quote(visit, num_matched, num_matched + QUOTED_TOKENS)
        return {
            "number": visit.number,
            "num_tokens": len(visit.token_ids),
            "num_cached": visit.num_cached,
            "num_matched": num_matched,
            "reason": reason,
            "num_rivals": view.num_rivals,
            "before": before,
            "after": after,
            "rival": None if after is None else self._text(view.rival),
        }

    def _reason(self, visit: Visit, view: View) -> str:
        """Why no more of it matched."""
        num_matched = visit.num_matched
        if self._core.settings.disable_radix_cache:
            return "disabled"
        if num_matched == visit.scored_from:
            return "scored"
        if num_matched and num_matched >= len(visit.token_ids) - 1:
            return "whole"
        return "forked" if view.num_rivals else "extended"

    def _quote(self, visit: Visit, start: int, end: int, is_plain: bool = False) -> str | None:
        start = max(start, 0)
        token_ids = visit.token_ids[start:end].copy()
        for span in visit.spans:
            token_ids[max(span.start - start, 0) : max(span.start + span.length - start, 0)] = -1
        return self._text(token_ids.tolist(), is_plain)

    def _text(self, token_ids: list[int] | None, is_plain: bool = False) -> str | None:
        """A span's ids are negative. Plain text has no special tokens."""
        if token_ids is None:
            return None
        tokenizer, pieces = self._core.tokenizer, []
        for is_span, run in groupby(token_ids, lambda token_id: token_id < 0):
            if is_span:
                pieces.append(_SPAN_TEXT)
            elif tokenizer is None:
                pieces += (f"{token_id} " for token_id in run)
            else:
                spelling = tokenizer.join_bytes(run, skip_special_tokens=is_plain)
                pieces.append(spelling.decode(errors="replace"))
        return "".join(pieces)

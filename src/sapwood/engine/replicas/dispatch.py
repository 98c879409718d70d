"""Spreads a job's choices over the replicas, and moves them when one is lost."""

import itertools
import random
import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable

from sapwood.engine.inputs.job import Job, Selection
from sapwood.engine.inputs.sessions import MAX_SESSIONS
from sapwood.engine.outputs.choice import Choice
from sapwood.engine.outputs.generation import Generation, Mailbox
from sapwood.engine.replicas.client import Ticket, WorkerClient
from sapwood.engine.replicas.routing import BYTES_PER_TOKEN, Router, prefix_keys
from sapwood.protocol.errors import WorkerError
from sapwood.protocol.request import Request
from sapwood.protocol.settings import Settings
from sapwood.text.tokenizer import Tokenizer

_REQUESTS_PER_SUBMIT = 512  # workers start on a large job while the rest is still being built

Samples = list[Ticket]  # of one prompt: they go to one replica, which computes that prompt once


class Dispatcher:
    def __init__(
        self,
        settings: Settings,
        tokenizer: Tokenizer | None,
        cache_tokens: int,
        serving: Callable[[], dict[int, WorkerClient]],
    ) -> None:
        """`serving` gives one or more workers by their replica's index, or raises WorkerError."""
        self.num_routed: Counter[int] = Counter()
        self.num_retries = 0
        self._tokenizer = tokenizer
        self._serving = serving
        seed = settings.random_seed
        self._seeds = random.Random(None if seed is None else seed % 2**64)
        self._request_ids = itertools.count()
        self._lock = threading.RLock()  # an abort cannot overtake a request that is on its way
        self._router: Router[int] | None = None
        if settings.dp_size > 1:
            self._router = Router(settings.load_balance_method, cache_tokens)
        # Of sessions, by tenant and id, least recently used first.
        self._homes: OrderedDict[tuple[str, str], int] = OrderedDict()

    def submit(self, job: Job, owner: object) -> Generation:
        """The generation keeps `owner` alive."""
        self._serving()
        mailbox = Mailbox(job.num_choices)
        request_ids: list[int] = []
        generation = Generation(mailbox, lambda: self._abandon(mailbox, request_ids), owner)
        try:
            batch: list[Samples] = []
            for place, prompt in enumerate(job.prompts):
                choices = [Choice(job, place * job.n + j, self._tokenizer) for j in range(job.n)]
                if choices[0].finish:
                    mailbox.post_finished(choices)
                    continue
                seed = prompt.params.seed
                seed = self._seeds.getrandbits(63) if seed is None else seed
                requests = prompt.requests(self._request_ids, seed)
                request_ids += (request.id for request in requests)
                pairs = zip(requests, choices, strict=True)
                batch.append([Ticket(job, request, choice, mailbox) for request, choice in pairs])
                if len(batch) * job.n >= _REQUESTS_PER_SUBMIT:
                    self._send(batch)
                    batch = []
            self._send(batch)
        except BaseException:  # such as Ctrl-C halfway through a large job
            generation.close()
            raise
        return generation

    def abort(self, selection: Selection) -> None:
        self._serving()
        with self._lock:
            for client in self._serving().values():
                chosen = (t for t in client.tickets if selection.has(t.job, t.choice.index))
                client.abort(ticket.request.id for ticket in chosen)

    def turn_away(self, reason: str) -> None:
        """Fails the jobs that have not begun, so that their callers send them elsewhere."""
        with self._lock:
            tickets = [each for client in self._serving().values() for each in client.tickets]
        for mailbox, own in _by_mailbox(tickets).items():
            is_whole = len(own) == own[0].job.num_choices
            if is_whole and not any(ticket.choice.has_begun for ticket in own):
                mailbox.fail(reason, drops_news=True)

    def forget_cache(self, index: int) -> None:
        with self._lock:
            if self._router:
                self._router.forget(index)

    def rescue(self, index: int, tickets: list[Ticket], reason: str) -> None:
        """Takes a lost worker's requests. Those that have shown nothing start again elsewhere.

        They do so only once, since it may be one of them that kills workers.
        """
        self.forget_cache(index)
        for mailbox, lost in _by_mailbox(tickets).items():
            may_retry = self._router and all(each.may_retry for each in lost)
            if not (may_retry and self._retry(mailbox, lost)):
                mailbox.fail(reason)

    def _retry(self, mailbox: Mailbox, lost: list[Ticket]) -> bool:
        if not mailbox.withdraw([ticket.choice for ticket in lost]):
            return False
        by_prompt: dict[int, Samples] = defaultdict(list)
        for ticket in lost:
            by_prompt[ticket.choice.index // ticket.job.n].append(self._anew(ticket))
        try:
            self._send(list(by_prompt.values()))
        except WorkerError:
            return False
        self.num_retries += len(lost)
        if mailbox.is_closed:  # meanwhile, when they were with no worker
            self._abandon(mailbox, [ticket.request.id for ticket in lost])
        return True

    def _anew(self, ticket: Ticket) -> Ticket:
        job, index = ticket.job, ticket.choice.index
        if turns := job.prompt_of(index).turns:
            turns[index % job.n].output_ids.clear()
        choice = Choice(job, index, self._tokenizer)
        choice.submitted_s = ticket.choice.submitted_s
        return Ticket(job, ticket.request, choice, ticket.mailbox, may_retry=False)

    def _abandon(self, mailbox: Mailbox, request_ids: list[int]) -> None:
        """Takes no lock: the collector may call it on any thread, at any point."""
        mailbox.is_closed = True
        try:
            clients = self._serving().values()
        except WorkerError:
            return
        for client in clients:
            client.abort(request_ids)

    def _send(self, batch: list[Samples]) -> None:
        with self._lock:
            while batch:  # a worker may be lost between the choice and the sending
                clients = self._serving()
                loads = {
                    index: client.num_ahead_of(batch[0][0]) for index, client in clients.items()
                }
                shares: dict[int, list[Samples]] = defaultdict(list)
                for samples in batch:
                    index = self._route(samples[0], loads)
                    loads[index] += len(samples)
                    shares[index].append(samples)
                batch = []
                for index, share in shares.items():
                    tickets = list(itertools.chain.from_iterable(share))
                    if clients[index].submit(tickets):
                        self.num_routed[index] += len(tickets)
                    else:
                        batch += share

    def _route(self, ticket: Ticket, loads: dict[int, int]) -> int:
        if self._router is None:
            return 0
        keys = keys_of(ticket.request) if self._router.reads_prompts else []
        prompt = ticket.job.prompt_of(ticket.choice.index)
        session = (prompt.tenant, prompt.turns[0].continuation.id) if prompt.turns else None
        index = None if session is None else self._homes.pop(session, None)
        if index is None or index not in loads:
            index = self._router.choose(loads, keys)
        self._router.record(index, keys)
        if session is not None:
            self._homes[session] = index
            if len(self._homes) > MAX_SESSIONS:
                self._homes.popitem(last=False)
        return index


def _by_mailbox(tickets: list[Ticket]) -> dict[Mailbox, list[Ticket]]:
    groups: dict[Mailbox, list[Ticket]] = defaultdict(list)
    for ticket in tickets:
        groups[ticket.mailbox].append(ticket)
    return groups


def keys_of(request: Request) -> list[int]:
    """Tells apart what the cache does: tokens, media, salts and adapters."""
    prompt = request.prompt
    if request.spans:
        marked = bytearray(prompt)
        for span in request.spans:
            start = span.start * BYTES_PER_TOKEN
            marked[start : start + BYTES_PER_TOKEN] = span.digest[:BYTES_PER_TOKEN]
        prompt = bytes(marked)
    return prefix_keys(prompt, (request.cache_salt, request.adapter))

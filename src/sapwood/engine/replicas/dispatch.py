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
from sapwood.engine.replicas.client import WorkerClient
from sapwood.engine.replicas.routing import BYTES_PER_TOKEN, ReplicaRouter, prefix_keys
from sapwood.protocol.errors import WorkerError
from sapwood.protocol.request import Request
from sapwood.protocol.settings import ModelSettings
from sapwood.text.tokenizer import Tokenizer

_REQUESTS_PER_SUBMIT = 512  # workers start on a large job while the rest is still being built

Samples = list[Choice]  # of one prompt: they go to one replica, which computes that prompt once


class Dispatcher:
    def __init__(
        self,
        settings: ModelSettings,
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
        self._request_ids, self._calls = itertools.count(), itertools.count()
        self._lock = threading.RLock()  # an abort cannot overtake a request that is on its way
        self._router: ReplicaRouter[int] | None = None
        if settings.dp_size > 1:
            self._router = ReplicaRouter(settings.load_balance_method, cache_tokens)
        # Of sessions, by tenant and id, least recently used first.
        self._homes: OrderedDict[tuple[str, str | None], int] = OrderedDict()

    def submit(self, job: Job, owner: object) -> Generation:
        """The generation keeps `owner` alive."""
        self._serving()
        mailbox, call = Mailbox(job.num_choices), next(self._calls)
        request_ids: list[int] = []
        generation = Generation(mailbox, lambda: self._abandon(mailbox, request_ids), owner)
        try:
            batch: list[Samples] = []
            for place, prompt in enumerate(job.prompts):
                seed = prompt.params.sampling_seed
                seed = self._seeds.getrandbits(63) if seed is None else seed
                requests = enumerate(prompt.samples(self._request_ids, call, seed), place * job.n)
                choices = [Choice(job, *each, mailbox, self._tokenizer) for each in requests]
                if choices[0].finish:
                    mailbox.post_finished(choices)
                    continue
                request_ids += (choice.request.id for choice in choices)
                batch.append(choices)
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
                chosen = (t for t in client.choices if selection.has(t.job, t.index))
                client.abort(choice.request.id for choice in chosen)

    def turn_away(self, reason: str) -> None:
        """Fails the jobs that have not begun, so that their callers send them elsewhere."""
        with self._lock:
            choices = [each for client in self._serving().values() for each in client.choices]
        for mailbox, own in _by_mailbox(choices).items():
            is_whole = len(own) == own[0].job.num_choices
            if is_whole and not any(choice.has_begun for choice in own):
                mailbox.fail(reason, drops_news=True)

    def forget_cache(self, index: int) -> None:
        with self._lock:
            if self._router:
                self._router.forget(index)

    def rescue(self, index: int, choices: list[Choice], reason: str) -> None:
        """Takes a lost worker's requests. Those that have shown nothing start again elsewhere.

        They do so only once, since it may be one of them that kills workers.
        """
        self.forget_cache(index)
        for mailbox, lost in _by_mailbox(choices).items():
            may_retry = self._router and all(each.may_retry for each in lost)
            if not (may_retry and self._retry(mailbox, lost)):
                mailbox.fail(reason)

    def _retry(self, mailbox: Mailbox, lost: list[Choice]) -> bool:
        if not mailbox.withdraw(lost):
            return False
        by_prompt: dict[int, Samples] = defaultdict(list)
        for choice in lost:
            by_prompt[choice.index // choice.job.n].append(self._anew(choice))
        try:
            self._send(list(by_prompt.values()))
        except WorkerError:
            return False
        self.num_retries += len(lost)
        if mailbox.is_closed:  # meanwhile, when they were with no worker
            self._abandon(mailbox, [choice.request.id for choice in lost])
        return True

    def _anew(self, lost: Choice) -> Choice:
        if turns := lost.job.prompt_of(lost.index).turns:
            turns[lost.index % lost.job.n].output_ids.clear()
        choice = Choice(lost.job, lost.index, lost.request, lost.mailbox, self._tokenizer)
        choice.submitted_s, choice.may_retry = lost.submitted_s, False
        return choice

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
                    choices = list(itertools.chain.from_iterable(share))
                    if clients[index].submit(choices):
                        self.num_routed[index] += len(choices)
                    else:
                        batch += share

    def _route(self, choice: Choice, loads: dict[int, int]) -> int:
        if self._router is None:
            return 0
        keys = keys_of(choice.request) if self._router.reads_prompts else []
        prompt = choice.job.prompt_of(choice.index)
        tenant = choice.job.options.tenant
        session = (tenant, prompt.turns[0].continuation.id) if prompt.turns else None
        index = None if session is None else self._homes.pop(session, None)
        if index is None or index not in loads:
            index = self._router.choose(loads, keys)
        self._router.record(index, keys)
        if session is not None:
            self._homes[session] = index
            if len(self._homes) > MAX_SESSIONS:
                self._homes.popitem(last=False)
        return index


def _by_mailbox(choices: list[Choice]) -> dict[Mailbox, list[Choice]]:
    groups: dict[Mailbox, list[Choice]] = defaultdict(list)
    for choice in choices:
        groups[choice.mailbox].append(choice)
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

"""Takes the engine's commands between steps, and reports what each step did."""

import gc
from functools import partial
from typing import NoReturn

from sapwood.protocol.channel import Channel
from sapwood.protocol.messages import Abort, Call, Command, Events, Submit, Vocabulary
from sapwood.protocol.settings import ModelSettings
from sapwood.scheduler.view import view_cache
from sapwood.worker.barrier import UpdateBarrier
from sapwood.worker.calls import Calls, attempt
from sapwood.worker.execution.runner import ModelRunner
from sapwood.worker.loop import Worker
from sapwood.worker.profiler import Profiler
from sapwood.worker.updates.memory import MemorySaver
from sapwood.worker.updates.weights import WeightUpdater


def rank_calls(runner: ModelRunner, settings: ModelSettings) -> Calls:
    """Those that change or read a model, and so run on every one of its ranks."""
    updater = WeightUpdater(runner.model, settings, [runner.pool.pages])
    calls = updater.calls() | MemorySaver(runner).calls()
    calls |= {"clear_stores": lambda: None}
    if mover := runner.mover:
        updater.on_change = mover.stores.follow
        calls |= mover.calls()
    if adapters := runner.adapters:
        calls |= {"load_adapter": adapters.load, "keep_adapters": adapters.keep}
    return calls


def serve(worker: Worker, channel: Channel, calls: Calls) -> NoReturn:
    """`calls` are those that run on every rank."""
    profiler = Profiler(worker.runner.device)
    barrier = UpdateBarrier(worker, lambda events: channel.send(Events(events)))
    methods: Calls = calls | {
        "flush_cache": worker.flush_cache,
        "finish_writes": partial(_finish_writes, worker, calls),
        **barrier.calls(),
        "start_profile": profiler.start,
        "stop_profile": profiler.stop,
        "view_cache": partial(view_cache, worker.scheduler.allocator, worker.sequence_of),
    }
    # A full collection would walk every object of the libraries, and stall many steps.
    gc.freeze()
    while True:
        while worker.is_idle or channel.has_message():
            match channel.receive(Command):
                case Submit(requests):
                    barrier.submit(requests)
                case Vocabulary() as vocabulary:
                    worker.grammars.learn(vocabulary)
                case Abort(request_ids):
                    channel.send(Events(barrier.abort(request_ids)))
                case Call(method, arguments):
                    channel.send(attempt(methods[method], arguments))
        if events := worker.step():
            channel.send(Events(events))


def _finish_writes(worker: Worker, calls: Calls) -> None:
    """For a clean stop."""
    worker.pause(retract=True)
    if worker.tiers:
        worker.tiers.save_all()
        calls["finish_writes"]()

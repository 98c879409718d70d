"""The life of every rank but the first: it loads its shard, and then does as it is told."""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from typing import NoReturn

import torch

from sapwood.models.config import read_config
from sapwood.protocol.messages import Call, Joined
from sapwood.protocol.settings import Settings
from sapwood.worker.calls import attempt, rank_calls
from sapwood.worker.execution.encoder_cache import SpanInputs
from sapwood.worker.ranks.group import RankGroup, Value
from sapwood.worker.ranks.orders import Forward, Logits, Order, Prepare, Warm
from sapwood.worker.startup.build import start_runner


@torch.inference_mode()
def follow(group: RankGroup, settings: Settings, on_joined: Callable[[], None]) -> NoReturn:
    runner, backend, _ = start_runner(settings, read_config(settings), None, group)
    model, device, calls = runner.model, runner.device, rank_calls(runner, settings)
    collectives, preparing = model.collectives, ExitStack()
    assert collectives is not None
    nothing = torch.empty(0, dtype=model.weights.activation_dtype(), device=device)
    group.share()
    while True:
        match group.receive(Order):
            case Forward() as order:
                inputs, spans = order.inputs(), None
                if inputs.span_positions is not None:
                    # Rank 0 puts features in place. Here they only keep the step out of a graph.
                    features = (nothing, nothing) if inputs.has_features else None
                    spans = SpanInputs(inputs.span_positions, features)
                runner.forward(inputs.plan, inputs.output_indices, spans)
            case Logits(num_rows, has_adapters):
                slots = None
                if has_adapters:
                    slots = collectives.broadcast(nothing.new_empty(num_rows, dtype=torch.int32))
                hidden = nothing.new_empty(num_rows, model.config.hidden_size)
                model.logits(collectives.broadcast(hidden), slots)
            case Call(method, arguments):
                group.send(Value(attempt(calls[method], arguments).error))
            case Warm(method, arguments, keywords):
                getattr(runner, method)(*arguments, **keywords)
            case Prepare(begins=True):
                assert backend.preparing is not None
                preparing.enter_context(backend.preparing())
            case Prepare():
                preparing.close()
                group.share()
            case Joined():
                if device.type == "cuda":
                    torch.set_num_threads(1)
                gc.freeze()
                on_joined()

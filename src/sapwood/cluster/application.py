"""Describes the deployment. Ray places it, restarts it and scales it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from sapwood.cli.config_file import read_config_file
from sapwood.cluster.front import Front
from sapwood.cluster.replica import ClusterReplica
from sapwood.cluster.router import PrefixRouter
from sapwood.models.pinning import pin_commits
from sapwood.protocol.settings import ModelSettings, ServerArgs, by_first_name, options

_RAYS_OWN = {
    "models": "a deployment has one model: make one for each",
    "idle_timeout": "a replica keeps its model loaded",
    **dict.fromkeys(["host", "port"], "Ray's proxy listens: set its http_options"),
    **dict.fromkeys(
        ["ssl_certfile", "ssl_keyfile"], "Ray's proxy speaks TLS: set its http_options"
    ),
    **dict.fromkeys(["base_gpu_id", "gpu_id_step"], "Ray chooses each replica's GPUs"),
    **dict.fromkeys(["nnodes", "node_rank", "dist_init_addr"], "a replica lies on one machine"),
    "enable_metrics": "use Ray's metrics, which cover all replicas",
    "enable_weight_updates": "a cluster's replicas change by a new deployment",
}
_MAX_ONGOING = 1 << 16  # at the front, which only relays
_HEALTH_PERIOD_S = 2


def build(arguments: Mapping[str, Any]) -> Any:
    """Takes the server's settings, `config` for a file of them, and each replica's `num_cpus`."""
    given = dict(arguments)
    num_cpus = float(given.pop("num_cpus", 1))
    settings = _settings(given)
    server, model = settings.split()
    # Enough to keep a replica's batch full, and its cache-aware queue choosing.
    max_ongoing = 2 * (settings.max_running_requests or 256)
    replicas = serve.deployment(
        ClusterReplica,
        name="Replica",
        num_replicas=settings.dp_size,
        ray_actor_options={
            "num_cpus": num_cpus,
            "num_gpus": 0 if settings.device == "cpu" else settings.tp_size,
        },
        max_ongoing_requests=max_ongoing,
        max_queued_requests=max(1, settings.max_queued_requests),
        health_check_period_s=_HEALTH_PERIOD_S,
        graceful_shutdown_timeout_s=settings.shutdown_timeout,
        request_router_config=RequestRouterConfig(
            request_router_class=PrefixRouter,
            request_router_kwargs={"method": settings.load_balance_method},
        ),
    ).bind(server, _for_replica(model))
    return serve.deployment(
        Front,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_MAX_ONGOING,
        graceful_shutdown_timeout_s=settings.shutdown_timeout,
    ).bind(replicas, server)


def _for_replica(settings: ModelSettings) -> ModelSettings:
    """A replica that starts later must load the same commit. A folder may be on its node only."""
    own = settings.replace(dp_size=1)
    return own if own.model_path.startswith((".", "/", "~")) else pin_commits(own)


def _settings(given: dict[str, Any]) -> ServerArgs:
    """`serve run` gives every value as text, and a Serve config file as YAML has read it."""
    in_file = read_config_file(given.pop("config")) if "config" in given else {}
    values = by_first_name({name.replace("-", "_"): value for name, value in given.items()})
    for option in options():
        if isinstance(text := values.get(option.name), str) and (
            option.is_list or option.kind is not str
        ):
            with suppress(ValueError):  # the settings say what is wrong with it
                values[option.name] = json.loads(text.lower() if option.kind is bool else text)
    chosen = in_file | values
    for name in chosen.keys() & _RAYS_OWN.keys():
        raise ValueError(f"{name}: {_RAYS_OWN[name]}")
    return ServerArgs(**chosen)

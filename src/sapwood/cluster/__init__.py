"""Replicas over a cluster, on Ray Serve: `serve run sapwood.cluster:build model_path=MODEL`."""

from sapwood.cluster.application import build

__all__ = ["build"]

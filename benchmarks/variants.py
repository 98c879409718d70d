"""Times quantisation, adapters and deterministic inference against the plain model, in one run.

    python benchmarks/variants.py benchmarks/shapes/llama-3.1-8b --load-format dummy

Each variant is an engine of its own, started in turn. The targets are for that shape on an H100.
"""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from adapters import seconds, write_adapter

import sapwood
from sapwood.bench.workloads import build
from sapwood.kernels.backend import choose_backend
from sapwood.models.adapters.layout import AdapterLayout
from sapwood.models.config import read_config
from sapwood.models.loader import load_model
from sapwood.worker.device import choose_device, choose_dtype

NUM_ADAPTERS, RANK = 8, 16
MAX_INT4_GB = 6.5
# Each variant's settings, and by workload the most of the plain model's time that it may take.
VARIANTS = {
    "fp8": ({"quantization": "fp8"}, {"single": 1 / 1.6, "prefill": 1 / 1.35}),
    "int4": ({"torchao_config": "int4wo-128"}, {"single": 1 / 2.2}),
    "fp8-kv": ({"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}, {"batch": 1 / 1.45}),
    "adapters": ({}, {"single": 1.2, "batch": 1.2}),
    "deterministic": ({"enable_deterministic_inference": True}, {"batch": 1.2}),
}


def measure(settings, names, num_runs):
    """Yields each workload's median, as soon as it is known."""
    vocab_size, adapters = (
        read_config(settings.split()[1]).vocab_size,
        settings.lora_paths or [None],
    )
    start_s = time.perf_counter()
    with sapwood.Engine(server_args=settings) as engine:
        seconds(engine, build("8x4+4", vocab_size), adapters)
        print(f"  started in {time.perf_counter() - start_s:.0f} s", flush=True)
        for name in names:
            work = build(name, vocab_size)
            yield name, statistics.median(seconds(engine, work, adapters) for _ in range(num_runs))


def held_gb(settings):
    """What loading the model leaves allocated on the GPU."""
    config, device = read_config(settings), choose_device(settings)
    dtype = choose_dtype(settings, config.checkpoint_dtype, device)
    ops = choose_backend(settings, [], device, dtype).ops
    before = torch.cuda.memory_allocated(device)
    _model = load_model(config, settings, ops, device, dtype)
    return (torch.cuda.memory_allocated(device) - before) / 1e9


def verdict(value, most):
    return "" if most is None else f"; at most {most:.3f}: {'met' if value <= most else 'MISSED'}"


def main(settings, variants, workloads, num_runs):
    names = {variant: workloads or list(VARIANTS[variant][1]) for variant in variants}
    print("plain")
    plain_s = {}
    for name, took_s in measure(settings, sorted(set().union(*names.values())), num_runs):
        plain_s[name] = took_s
        print(f"  {name}: {took_s:.3f} s", flush=True)
    for variant in variants:
        print(variant)
        changes, targets = VARIANTS[variant]
        with tempfile.TemporaryDirectory() as root:
            if variant == "adapters":
                shapes = AdapterLayout.of(settings, read_config(settings.split()[1])).shapes
                paths = [
                    write_adapter(Path(root, str(i)), shapes, RANK, i) for i in range(NUM_ADAPTERS)
                ]
                changes = {"lora_paths": paths}
            for name, took_s in measure(replace(settings, **changes), names[variant], num_runs):
                share = took_s / plain_s[name]
                ratios = f"{1 / share:.2f}x the speed, {share:.3f} of the time"
                print(
                    f"  {name}: {took_s:.3f} s, {ratios}{verdict(share, targets.get(name))}",
                    flush=True,
                )
    # Last, since this process then keeps some of the GPU.
    if "int4" in variants and choose_device(settings).type == "cuda":
        size_gb = held_gb(replace(settings, **VARIANTS["int4"][0]).split()[1])
        print(f"int4 weights: {size_gb:.2f} GB{verdict(size_gb, MAX_INT4_GB)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model_folder")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--workloads", nargs="+", help="by default, those that have a target")
    parser.add_argument("--runs", type=int, default=1)
    sapwood.ServerArgs.add_cli_args(parser)
    parser.set_defaults(skip_tokenizer_init=True, speculative_algorithm="none")
    args = parser.parse_args()
    args.model_path = args.model_folder
    main(sapwood.ServerArgs.from_cli_args(args), args.variants, args.workloads, args.runs)

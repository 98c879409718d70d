"""What LoRA adapters cost, against the same model started without room for any.

    python benchmarks/adapters.py benchmarks/shapes/llama-3.1-8b --load-format dummy

The adapters are random, and change every projection. A workload's requests take them in turn, so
`single` has one adapter.
"""

import argparse
import dataclasses
import gc
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

import sapwood
from sapwood.bench.workloads import Workload, build
from sapwood.models.adapters.config import CONFIG, WEIGHTS
from sapwood.models.adapters.layout import AdapterLayout
from sapwood.models.config import read_config


def write_adapter(folder, shapes, rank, seed):
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for module, (outputs, inputs) in shapes.items():
        if module.endswith("_proj"):
            down = torch.randn(rank, inputs, generator=generator) * inputs**-0.5
            up = torch.randn(outputs, rank, generator=generator) * 0.1 * rank**-0.5
            tensors[f"base_model.model.{module}.lora_A.weight"] = down.bfloat16()
            tensors[f"base_model.model.{module}.lora_B.weight"] = up.bfloat16()
    folder.mkdir()
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    save_file(tensors, folder / WEIGHTS)
    return str(folder)


def seconds(engine, work, adapters):
    """From a cold cache."""
    common = {**work.sampling, "ignore_eos": True}
    sampling = [common | {"max_new_tokens": count} for count in work.new_tokens]
    names = [adapters[index % len(adapters)] for index in range(len(work.prompts))]
    gc.collect()
    engine.flush_cache()
    start_s = time.perf_counter()
    replies = engine.generate(None, sampling, work.prompts, lora_path=names, progress_bar=False)
    elapsed_s = time.perf_counter() - start_s
    assert [len(reply["output_ids"]) for reply in replies] == work.new_tokens
    return elapsed_s


def measure(settings, works, adapters, num_runs):
    with sapwood.Engine(server_args=settings) as engine:
        seconds(engine, Workload([[0]] * 8, [2] * 8), adapters)
        return {
            name: statistics.median(seconds(engine, work, adapters) for _ in range(num_runs))
            for name, work in works.items()
        }


def main(settings, names, num_adapters, rank, num_runs):
    config = read_config(settings.split()[1])
    works = {name: build(name, config.vocab_size) for name in names}
    shapes = AdapterLayout.of(settings, config).shapes
    with tempfile.TemporaryDirectory() as root:
        paths = [write_adapter(Path(root, str(i)), shapes, rank, i) for i in range(num_adapters)]
        adapted = measure(dataclasses.replace(settings, lora_paths=paths), works, paths, num_runs)
    for name, base_s in measure(settings, works, [None], num_runs).items():
        ratio = adapted[name] / base_s
        print(f"{name}: {ratio:.3f}x the base time ({adapted[name]:.3f} s and {base_s:.3f} s)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model_folder")
    parser.add_argument("--workloads", nargs="+", default=["single", "batch"])
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--runs", type=int, default=3)
    sapwood.ServerArgs.add_cli_args(parser)
    parser.set_defaults(skip_tokenizer_init=True, speculative_algorithm="none")
    args = parser.parse_args()
    args.model_path = args.model_folder
    settings = sapwood.ServerArgs.from_cli_args(args)
    main(settings, args.workloads, args.adapters, args.rank, args.runs)

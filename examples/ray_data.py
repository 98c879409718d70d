"""Offline batch inference on Ray Data: each actor holds an `Engine`. Needs sapwood[ray].

Usage: python examples/ray_data.py [MODEL] [--engines N] [--gpus N]
"""

import argparse

import ray

import sapwood as sgl

TREES = ["oak", "ash", "elm", "yew", "birch", "beech", "pine", "larch"]


class Writer:
    def __init__(self, model):
        self.engine = sgl.Engine(model)

    def __call__(self, batch):
        params = {"max_new_tokens": 24, "temperature": 0}
        replies = self.engine.generate(batch["prompt"].tolist(), params, progress_bar=False)
        return batch | {"text": [reply["text"] for reply in replies]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engines", type=int, default=1)
    parser.add_argument("--gpus", type=int, default=0, help="for each engine")
    args = parser.parse_args()

    # For real work: ray.data.read_parquet(...) here, and write_parquet(...) below.
    prompts = ray.data.from_items([{"prompt": f"The wood of the {tree} is"} for tree in TREES])
    written = prompts.map_batches(
        Writer,
        fn_constructor_args=[args.model],
        compute=ray.data.ActorPoolStrategy(size=args.engines),
        batch_size=1024,  # large, so that the engine's batch stays full
        num_cpus=1,
        num_gpus=args.gpus,
    )
    for row in written.iter_rows():
        print(repr(row["prompt"] + row["text"]))


if __name__ == "__main__":
    main()

"""Races embedders on passages of mixed length, from texts to vectors, in rounds that take turns.

    python benchmarks/embedding.py --onnx Xenova/all-MiniLM-L6-v2:onnx/model.onnx
    python benchmarks/embedding.py benchmarks/shapes/bert-large --device cuda --parts 1 \
        --repeats 3 --random-weights-with google-bert/bert-base-uncased

Passages are cut from Python's language reference. Every side cuts one that is too long for the
model. The peers pad, so each round holds whole batches of the passages sorted by length: they pad
no more than in one call. Cosines are with sentence-transformers in float32.
"""

import argparse
import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from numpy.typing import ArrayLike
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModel, AutoTokenizer

import sapwood

Embed = Callable[[list[str]], ArrayLike]

MEDIAN_WORDS, LEAST_WORDS, MOST_WORDS = 45, 5, 350


def make_passages(count: int) -> list[str]:
    """Their lengths are log-normal, so most are short and a few are many times as long."""
    words, draw = " ".join(topics.values()).split(), random.Random(0)
    words = [word for word in words if any(map(str.isalnum, word))]  # not the rules of tables
    lengths = (MEDIAN_WORDS * draw.lognormvariate(0, 0.8) for _ in range(count))
    counts = [min(MOST_WORDS, max(LEAST_WORDS, round(each))) for each in lengths]
    starts = (draw.randrange(len(words) - each) for each in counts)
    return [" ".join(words[at : at + each]) for at, each in zip(starts, counts, strict=True)]


def deal(passages: list[str], num_parts: int, batch_size: int) -> list[list[str]]:
    ordered = sorted(passages, key=len, reverse=True)
    parts: list[list[str]] = [[] for _ in range(num_parts)]
    for index, passage in enumerate(ordered):
        parts[index // batch_size % num_parts].append(passage)
    return [random.Random(0).sample(part, len(part)) for part in parts]


def with_random_weights(shape: str, tokenizer: str, folder: str) -> str:
    torch.manual_seed(0)
    AutoModel.from_config(AutoConfig.from_pretrained(shape)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    return folder


def by_sapwood(engine: Any) -> Embed:
    def embed(texts: list[str]) -> list[list[float]]:
        return [each["embedding"] for each in engine.encode(texts, truncate_prompt_tokens=-1)]

    return embed


def by_library(model: SentenceTransformer, batch_size: int) -> Embed:
    return lambda texts: model.encode(texts, batch_size=batch_size)


def by_onnx(name: str, library: SentenceTransformer, batch_size: int) -> Embed:
    """With mean pooling, and batches sorted by their tokens, which pads least."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    file = hf_hub_download(*name.split(":")) if ":" in name else name
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    tokenizer = Tokenizer.from_str(library.tokenizer.backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.enable_truncation(library.max_seq_length)

    def means(batch: list[list[int]]) -> np.ndarray:
        lengths = np.array([len(each) for each in batch])[:, None]
        mask = (np.arange(lengths.max()) < lengths).astype(np.int64)
        ids = np.zeros_like(mask)
        ids[mask > 0] = np.concatenate(batch)
        given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * mask}
        states = session.run(None, {each.name: given[each.name] for each in session.get_inputs()})
        return ((mask / lengths).astype(np.float32)[:, None] @ states[0])[:, 0]

    def embed(texts: list[str]) -> np.ndarray:
        ids = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order = np.argsort([len(each) for each in ids])
        batches = np.split(order, range(batch_size, len(order), batch_size))
        vectors = np.concatenate([means([ids[i] for i in batch]) for batch in batches])
        return vectors[order.argsort()]

    return embed


def race(sides: dict[str, Embed], parts: list[list[str]], repeats: int) -> Iterator[str]:
    """Lines of a table. The first side gives the vectors that the others should."""
    names = list(sides)
    seconds = {name: np.zeros((repeats, len(parts))) for name in names}
    vectors: dict[str, dict[int, np.ndarray]] = {name: {} for name in names}
    for embed in sides.values():
        embed(parts[0][:32])
    for turn, (repeat, part) in enumerate(np.ndindex(repeats, len(parts))):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            started_s = time.perf_counter()
            found = sides[name](parts[part])
            seconds[name][repeat, part] = time.perf_counter() - started_s
            vectors[name][part] = np.array(found, np.float32)
            del found  # or freeing it would count as the next side's time
    joined = {name: torch.tensor(np.concatenate([*vectors[name].values()])) for name in names}
    yield f"{'':48} {'seconds':>8} {'passages/s':>11} {'least cosine':>13}"
    for name in names:
        total_s = np.median(seconds[name], axis=0).sum()
        cosine = torch.cosine_similarity(joined[name].double(), joined[names[0]].double()).min()
        yield f"{name:48} {total_s:8.3f} {len(joined[name]) / total_s:11.1f} {cosine:13.7f}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Race Sapwood's embeddings against its peers'.")
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--random-weights-with", metavar="TOKENIZER", help="`model` is a shape.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtypes", nargs="+", default=["auto"], help="Sapwood's.")
    parser.add_argument("--onnx", nargs="+", default=[], help="Each a file, or HUB_ID:FILE.")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[32], help="The peers'.")
    parser.add_argument("--passages", type=int, default=2000)
    parser.add_argument("--parts", type=int, default=4, help="The rounds that share them.")
    parser.add_argument("--repeats", type=int, default=1, help="Of each round. The median counts.")
    args = parser.parse_args()
    passages = make_passages(args.passages)
    # cuDNN's attention is planned anew for each shape, which would cost the library seconds.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with ExitStack() as stack:
        model = args.model
        if args.random_weights_with:
            folder = stack.enter_context(TemporaryDirectory())
            model = with_random_weights(model, args.random_weights_with, folder)
        sides: dict[str, Embed] = {}
        for dtype in ["float32", "float16"][: 1 + (args.device == "cuda")]:
            library = SentenceTransformer(model, device=args.device, model_kwargs={"dtype": dtype})
            for size in args.batch_sizes:
                sides[f"sentence-transformers, {dtype}, batches of {size}"] = by_library(
                    library, size
                )
        for name in args.onnx:
            for size in args.batch_sizes:
                label = f"ONNX Runtime, {name.rpartition('/')[2]}, batches of {size}"
                sides[label] = by_onnx(name, library, size)
        for dtype in args.dtypes:
            engine = stack.enter_context(sapwood.Engine(model, device=args.device, dtype=dtype))
            sides[f"Sapwood, {engine.get_server_info()['dtype']}"] = by_sapwood(engine)
        counts = [len(ids) for ids in library.tokenizer(passages, truncation=True)["input_ids"]]
        print(
            f"{len(counts)} passages of {min(counts)} to {max(counts)} tokens, {sum(counts)} in all"
        )
        parts = deal(passages, args.parts, max(args.batch_sizes))
        print(*race(sides, parts, args.repeats), sep="\n")


if __name__ == "__main__":
    main()

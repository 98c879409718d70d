"""`sapwood check`."""

import argparse
import random
from itertools import cycle, islice
from typing import Any, NamedTuple

from sapwood.cli.flags import (
    FOR_LISTENING,
    FOR_THE_API,
    add_settings_flags,
    settings_from_args,
    warn_of_unread,
)
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

_TEXT = (
    "A tree grows outwards. Each spring a thin layer under the bark adds new wood, which carries "
    "water from the roots to the leaves for some years, and then hardens into heartwood. Counting "
    "the rings gives the tree's age: 48 rings, at 3.5 mm each, make a trunk about 34 cm across.\n\n"
    "def age(rings):\n    return sum(1 for ring in rings if ring.width > 0)\n\n"
    "Der Wald ist still. 森の木は毎年少しずつ太くなる。Question: why are some rings wider? Answer:"
)
_NUM_NEW, _NUM_TOP = 16, 5
_NUM_CHUNKS, _MAX_CHUNK_TOKENS = 3, 2048  # of the prompt, unless a flag sizes them
# Of the mean difference. Both sides round in 16 bits, each in its own way.
_TOLERANCES = {"float32": 0.001, "float16": 0.03, "bfloat16": 0.15}
_QUANTIZED_TOLERANCE = 0.3
_GREEDY = {"temperature": 0, "repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}


class _Passage(NamedTuple):
    name: str
    start: int  # the position whose logits come first
    tops: list[list[Any]]  # from there on, (logprob, id) entries with the best first
    num_cached: int | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", help="The text to score. Default: prose, sums and code.")
    parser.add_argument(
        "--prompt-tokens",
        type=int,
        metavar="N",
        help="Repeat or cut the prompt to this length, for instance to pass a sliding window.",
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="NATS",
        help="The largest mean difference that passes. Default: by dtype.",
    )
    add_settings_flags(parser)


def run(args: argparse.Namespace) -> int:
    given = settings_from_args(args, speculative_algorithm="none")  # so that decoding is checked
    _, settings = given.split()
    warn_of_unread(args, FOR_LISTENING + FOR_THE_API)
    if args.prompt_tokens is not None and args.prompt_tokens < 2:
        raise StartupError("--prompt-tokens: must be at least 2")
    if args.tolerance is not None and not args.tolerance >= 0:
        raise StartupError("--tolerance: must be at least 0")
    if settings.load_format == "dummy":
        raise StartupError("--load-format dummy: there are no weights to compare; leave it out")

    # These load torch and transformers, which --help and a bad flag do without.
    from sapwood.engine.api.offline import Engine
    from sapwood.models.config import read_config
    from sapwood.models.fallback.reference import Reference
    from sapwood.models.pinning import pin_commits

    config = read_config(settings := pin_commits(settings))
    if config.task != "generate":
        raise StartupError(f"this model's task is to {config.task}, so it has no logprobs to check")
    reference, prompt = Reference(settings), _prompt(args, settings, config.vocab_size)
    chunk_size = settings.chunked_prefill_size
    if chunk_size is None:
        chunk_size = min(-(-len(prompt) // _NUM_CHUNKS), _MAX_CHUNK_TOKENS)
    given = given.replace(commits=settings.commits, chunked_prefill_size=chunk_size)
    with Engine(server_args=given) as engine:
        info = engine.get_server_info()
        token_ids, passages = _score(engine, prompt)
    # Only now, so that the two never need the device's memory at once.
    device = f"cuda:{settings.base_gpu_id}" if info["device"] == "cuda" else "cpu"
    tops = [top for each in passages for top in each.tops]
    places = [each.start + offset for each in passages for offset in range(len(each.tops))]
    differences, same_best = reference.compare(token_ids, tops, info["dtype"], device, places)

    is_rounded = settings.scheme or config.quantization_config or "fp8" in settings.kv_cache_dtype
    tolerance = _QUANTIZED_TOLERANCE if is_rounded else _TOLERANCES[info["dtype"]]
    tolerance = tolerance if args.tolerance is None else args.tolerance
    print(f"{config.architecture} in {info['dtype']} on {info['device_name']}")
    print(f"The {_NUM_TOP} highest logprobs at each position, against transformers':")
    passed, sizes = True, [len(each.tops) for each in passages]
    for passage, part, same in zip(
        passages, differences.split(sizes), same_best.split(sizes), strict=True
    ):
        cached = "" if passage.num_cached is None else f", after {passage.num_cached} cached tokens"
        print(
            f"  {passage.name:7}  mean difference {part.mean():.5f}, largest {part.max():.5f}, "
            f"same best token {same.sum()} of {len(same)}{cached}"
        )
        passed &= bool(part.mean() <= tolerance)
    print(f"{'Passed' if passed else 'Failed'}: the tolerance for each mean is {tolerance}")
    return 0 if passed else 1


def _prompt(args: argparse.Namespace, settings: ModelSettings, vocab_size: int) -> list[int]:
    from sapwood.engine.inputs.text_files import load_text

    tokenizer, _ = load_text(settings)
    if tokenizer is not None:
        (token_ids,) = tokenizer.encode([_TEXT if args.prompt is None else args.prompt])
    elif args.prompt is None:
        token_ids = random.Random(0).choices(range(vocab_size), k=args.prompt_tokens or 130)
    else:
        raise StartupError("--prompt needs a tokenizer: drop it or --skip-tokenizer-init")
    if len(token_ids) < 2:
        raise StartupError("--prompt: must be at least 2 tokens long")
    return list(islice(cycle(token_ids), args.prompt_tokens or len(token_ids)))


def _score(engine: Any, prompt: list[int]) -> tuple[list[int], list[_Passage]]:
    """The prompt with a reply, and what each way of computing some of them gave."""

    def ask(token_ids: list[int], start: int, num_new: int) -> Any:
        try:
            return engine.generate(
                input_ids=token_ids,
                sampling_params=_GREEDY | {"max_new_tokens": num_new, "ignore_eos": True},
                return_logprob=True,
                logprob_start_len=start,
                top_logprobs_num=_NUM_TOP,
            )
        except ValueError as error:
            raise StartupError(
                f"the prompt cannot be scored ({error}): see --prompt-tokens"
            ) from None

    def again(name: str, start: int) -> _Passage:
        """Only the first few count, since a wrong state would fade."""
        meta = ask(token_ids, start, 0)["meta_info"]
        tops = meta["input_top_logprobs"][1 : 1 + _NUM_NEW]
        return _Passage(name, start, tops, meta["cached_tokens"])

    reply, last = ask(prompt, 0, _NUM_NEW), len(prompt) - 1
    token_ids, meta = prompt + reply["output_ids"], reply["meta_info"]
    if len(meta["output_top_logprobs"]) < _NUM_NEW:
        raise StartupError("the prompt leaves no room for a reply: lower --prompt-tokens")
    passages = [
        _Passage("prompt", 0, meta["input_top_logprobs"][1:]),
        _Passage("decode", last, meta["output_top_logprobs"]),
        again("resumed", last),
    ]
    again("forked", last // 2)  # which shows the cache where to keep a state
    return token_ids, [*passages, again("forked", last // 2)]

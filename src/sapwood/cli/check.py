"""`sapwood check`."""

import argparse
import random
import sys
from collections.abc import Callable
from functools import partial
from itertools import cycle, groupby, islice
from typing import TYPE_CHECKING, Any, NamedTuple

from sapwood.cli.acceptance import has_head, measure_head
from sapwood.cli.flags import (
    FOR_LISTENING,
    FOR_THE_API,
    add_settings_flags,
    settings_from_args,
    undrafted_settings,
    warn_of_unread,
)
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

if TYPE_CHECKING:
    from torch import Tensor

    from sapwood.models.fallback.reference import Reference
    from sapwood.models.vision.family import Vision
    from sapwood.text.tokenizer import Tokenizer

_TEXT = (
    "A tree grows outwards. Each spring a thin layer under the bark adds new wood, which carries "
    "water from the roots to the leaves for some years, and then hardens into heartwood. Counting "
    "the rings gives the tree's age: 48 rings, at 3.5 mm each, make a trunk about 34 cm across.\n\n"
    "def age(rings):\n    return sum(1 for ring in rings if ring.width > 0)\n\n"
    "Der Wald ist still. 森の木は毎年少しずつ太くなる。Question: why are some rings wider? Answer:"
)
_CAPTION = "This picture shows a red circle on the left and a blue square on the right, on yellow."
_NUM_NEW, _NUM_TOP = 16, 5
_NUM_SEARCHED = 64  # of a reference that is an engine, and so gives only its best
_NUM_CHUNKS, _MAX_CHUNK_TOKENS = 3, 2048  # of the prompt, unless a flag sizes them
# Of the mean difference. Both sides round in 16 bits, each in its own way.
_TOLERANCES = {"float32": 0.001, "float16": 0.03, "bfloat16": 0.15}
_QUANTIZED_TOLERANCE = 0.3
_ORIGINAL_TOLERANCE = 1.0  # Q4_K_M alone moves SmolLM2-135M by 0.4
_GREEDY = {"temperature": 0, "repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}


class _ShownImage(NamedTuple):
    image: object
    prompt: list[int]  # before its mark was expanded
    places: list[int]  # of the tokens that its features replace


class _Passage(NamedTuple):
    name: str
    token_ids: list[int]  # of the whole text that it is part of
    start: int  # the position whose logits come first
    tops: list[list[Any]]  # from there on, (logprob, id) entries with the best first
    num_cached: int | None = None
    picture: _ShownImage | None = None


# For each position, how far its logprobs are from the reference's, and whether the best agree.
_Result = tuple[_Passage, "Tensor", "Tensor"]
_Compare = Callable[[_Passage, list[list[Any]], list[int]], tuple["Tensor", "Tensor"]]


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
        help="The largest difference that passes. Default: by dtype.",
    )
    parser.add_argument(
        "--original",
        metavar="MODEL",
        help="For a GGUF file, the checkpoint that it was made from, which transformers then runs.",
    )
    add_settings_flags(parser)


def run(args: argparse.Namespace) -> int:
    given = undrafted_settings(args)  # so that decoding is checked
    _, settings = given.split()
    warn_of_unread(args, FOR_LISTENING + FOR_THE_API)
    if args.prompt_tokens is not None and args.prompt_tokens < 2:
        raise StartupError("--prompt-tokens: must be at least 2")
    if args.tolerance is not None and not args.tolerance >= 0:
        raise StartupError("--tolerance: must be at least 0")
    if settings.load_format == "dummy":
        raise StartupError("--load-format dummy: there are no weights to compare; leave it out")

    # These load torch and transformers, which --help and a bad flag do without.
    from sapwood.cli import check_gguf
    from sapwood.engine.api.offline import Engine
    from sapwood.engine.inputs.text_files import load_text
    from sapwood.models.config import read_config
    from sapwood.models.fallback.reference import Reference
    from sapwood.models.pinning import pin_commits

    config = read_config(settings := pin_commits(settings))
    tokenizer, _ = load_text(settings)
    prompt = _prompt(args, tokenizer, config.vocab_size)
    original = _original(args, settings)
    if config.task != "generate":
        from sapwood.cli.check_pooling import check_pooling

        return 0 if check_pooling(config, settings, original, prompt, args.tolerance) else 1
    reference = Reference(original) if original else None
    chunk_size = settings.chunked_prefill_size
    if chunk_size is None:
        chunk_size = min(-(-len(prompt) // _NUM_CHUNKS), _MAX_CHUNK_TOKENS)
    given = given.replace(commits=settings.commits, chunked_prefill_size=chunk_size)
    with Engine(server_args=given) as engine:
        info = engine.get_server_info()
        passages = _score(engine, prompt)
        if config.vision and tokenizer:
            passages += _score_caption(engine, reference, settings, config.vision, tokenizer)
        acceptance = measure_head(engine, prompt, _GREEDY)
    served = settings_from_args(args).replace(commits=settings.commits)
    if settings.speculative_algorithm == "none" and has_head(served.split()[1], config):
        with Engine(server_args=served) as engine:
            acceptance = measure_head(engine, prompt, _GREEDY)
    # Only now, so that the two never need the device's memory at once.
    if reference:
        device = f"cuda:{settings.base_gpu_id}" if info["device"] == "cuda" else "cpu"
        results = _compare(passages, partial(_by_transformers, reference, info["dtype"], device))
    else:
        with Engine(server_args=check_gguf.decoded(settings, info["dtype"])) as engine:
            results = _compare(passages, partial(_by_engine, engine, config.vocab_size))

    is_rounded = settings.scheme or config.quantization_config or "fp8" in settings.kv_cache_dtype
    tolerance = _QUANTIZED_TOLERANCE if is_rounded else _TOLERANCES[info["dtype"]]
    if args.original and config.quantization_config:
        tolerance = _ORIGINAL_TOLERANCE
    tolerance = tolerance if args.tolerance is None else args.tolerance
    print(f"{config.architecture} in {info['dtype']} on {info['device_name']}")
    against = "transformers'" if reference else check_gguf.NAME
    print(f"The {_NUM_TOP} highest logprobs at each position, against {against}:")
    passed = True
    for passage, part, same in results:
        cached = "" if passage.num_cached is None else f", after {passage.num_cached} cached tokens"
        print(
            f"  {passage.name:7}  mean difference {part.mean():.5f}, largest {part.max():.5f}, "
            f"same best token {same.sum()} of {len(same)}{cached}"
        )
        passed &= bool(part.mean() <= tolerance)
    if config.vision and passages[-1].picture is None:
        print("  image    not checked: that needs a tokenizer and transformers' image processor")
    for line in acceptance:
        print(line)
    print(f"{'Passed' if passed else 'Failed'}: the tolerance for each mean is {tolerance}")
    return 0 if passed else 1


def _original(args: argparse.Namespace, settings: ModelSettings) -> ModelSettings | None:
    """What transformers runs, if anything."""
    from sapwood.models.checkpoint import Checkpoint

    is_gguf = Checkpoint.of(settings).is_gguf
    if args.original is None:
        return None if is_gguf else settings
    if not is_gguf:
        raise StartupError("--original is for a GGUF model, and this one is its own: drop it")
    return ModelSettings(args.original, download_dir=settings.download_dir)


def _compare(passages: list[_Passage], compare: _Compare) -> list[_Result]:
    """The reference reads each text once."""
    results: list[_Result] = []
    for _, group in groupby(passages, lambda each: each.token_ids):
        own = list(group)
        tops, sizes = [top for each in own for top in each.tops], [len(each.tops) for each in own]
        places = [each.start + offset for each in own for offset in range(len(each.tops))]
        both = compare(own[0], tops, places)
        results += zip(own, *(each.split(sizes) for each in both), strict=True)
    return results


def _by_transformers(
    reference: "Reference",
    dtype: str,
    device: str,
    passage: _Passage,
    tops: list[list[Any]],
    places: list[int],
) -> tuple["Tensor", "Tensor"]:
    from sapwood.models.fallback.reference import ProcessedImage

    picture = passage.picture
    image = picture and ProcessedImage(reference.process(picture.image) or {}, picture.places)
    return reference.compare(passage.token_ids, tops, dtype, device, places, image)


def _by_engine(
    engine: Any, vocab_size: int, passage: _Passage, tops: list[list[Any]], places: list[int]
) -> tuple["Tensor", "Tensor"]:
    """A token that is not among its best counts as the last of those."""
    import torch

    image, prompt, _ = passage.picture or (None, passage.token_ids, None)
    start, num_top = min(places), min(_NUM_SEARCHED, vocab_size)
    found = _ask(engine, prompt, start, 0, num_top, image_data=image)["meta_info"]
    differences, agreements = [], []
    for ours, place in zip(tops, places, strict=True):
        theirs = {x[1]: x[0] for x in found["input_top_logprobs"][1 + place - start]}
        least, most = min(theirs.values()), max(theirs.values())
        differences.append([abs(x[0] - theirs.get(x[1], least)) for x in ours])
        agreements.append(theirs.get(ours[0][1]) == most)
    return torch.tensor(differences), torch.tensor(agreements)


def _prompt(args: argparse.Namespace, tokenizer: "Tokenizer | None", vocab_size: int) -> list[int]:
    if tokenizer is not None:
        token_ids = _encode(tokenizer, _TEXT if args.prompt is None else args.prompt)
    elif args.prompt is None:
        token_ids = random.Random(0).choices(range(vocab_size), k=args.prompt_tokens or 130)
    else:
        raise StartupError("--prompt needs a tokenizer: drop it or --skip-tokenizer-init")
    if len(token_ids) < 2:
        raise StartupError("--prompt: must be at least 2 tokens long")
    return list(islice(cycle(token_ids), args.prompt_tokens or len(token_ids)))


def _encode(tokenizer: "Tokenizer", text: str) -> list[int]:
    """Gemma 4's tokenizer leaves BOS to the template, and without one the model writes nonsense."""
    bos = tokenizer.named_tokens.get("bos_token", "")
    is_added = bool(tokenizer.frame(1)[0])
    return tokenizer.encode([text if is_added else bos + text.removeprefix(bos)])[0]


def _score(engine: Any, prompt: list[int]) -> list[_Passage]:
    """What each way of computing some of the prompt and a reply gave."""

    def again(name: str, start: int) -> _Passage:
        """Only the first few count, since a wrong state would fade."""
        meta = _ask(engine, token_ids, start, 0)["meta_info"]
        tops = meta["input_top_logprobs"][1 : 1 + _NUM_NEW]
        return _Passage(name, token_ids, start, tops, meta["cached_tokens"])

    reply, last = _ask(engine, prompt, 0, _NUM_NEW), len(prompt) - 1
    token_ids, meta = prompt + reply["output_ids"], reply["meta_info"]
    if len(meta["output_top_logprobs"]) < _NUM_NEW:
        raise StartupError("the prompt leaves no room for a reply: lower --prompt-tokens")
    passages = [
        _Passage("prompt", token_ids, 0, meta["input_top_logprobs"][1:]),
        _Passage("decode", token_ids, last, meta["output_top_logprobs"]),
        again("resumed", last),
    ]
    again("forked", last // 2)  # which shows the cache where to keep a state
    return [*passages, again("forked", last // 2)]


def _score_caption(
    engine: Any,
    reference: "Reference | None",
    settings: ModelSettings,
    vision: "Vision",
    tokenizer: "Tokenizer",
) -> list[_Passage]:
    """The text after a picture. Nothing, if transformers cannot read the picture."""
    import numpy as np
    from PIL import Image, ImageDraw

    from sapwood.engine.inputs.media import MediaExpander

    picture = Image.new("RGB", (360, 240), "yellow")
    ImageDraw.Draw(picture).ellipse((20, 30, 160, 170), "red")
    ImageDraw.Draw(picture).rectangle((200, 80, 330, 210), "blue")
    if reference and reference.process(picture) is None:
        return []
    brackets = vision.video_brackets or ()  # an image has them too
    (caption,) = tokenizer.encode([_CAPTION], add_special_tokens=False)
    marked = [*brackets[:1], vision.placeholders["image"], *brackets[1:]]
    prompt = [*_encode(tokenizer, "Look:"), *marked, *caption[: 1 + _NUM_NEW]]
    media, num_scored = MediaExpander(settings, vision, tokenizer), min(len(caption) - 1, _NUM_NEW)
    given = np.array(prompt, np.int32), picture, None, None
    expanded = media.expand(*given, sys.maxsize, media.reader(is_trusted=True))
    start = len(expanded.token_ids) - num_scored - 1
    tops = _ask(engine, prompt, start, 0, image_data=picture)["meta_info"]["input_top_logprobs"]
    places = [span.start + offset for span in expanded.spans for offset in range(span.length)]
    shown = _ShownImage(picture, prompt, places)
    return [_Passage("image", expanded.token_ids.tolist(), start, tops[1:], picture=shown)]


def _ask(
    engine: Any,
    token_ids: list[int],
    start: int,
    num_new: int,
    num_top: int = _NUM_TOP,
    **media: object,
) -> Any:
    try:
        return engine.generate(
            input_ids=token_ids,
            sampling_params=_GREEDY | {"max_new_tokens": num_new, "ignore_eos": True},
            return_logprob=True,
            logprob_start_len=start,
            top_logprobs_num=num_top,
            **media,
        )
    except ValueError as error:
        raise StartupError(f"the prompt cannot be scored ({error}): see --prompt-tokens") from None

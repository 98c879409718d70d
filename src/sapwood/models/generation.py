"""What generation_config.json asks of every reply. Loads no torch."""

import math
from typing import Any

from msgspec import Struct

from sapwood.models.config_files import convert
from sapwood.protocol.errors import StartupError

FILE = "generation_config.json"

# Keys by which transformers would choose other tokens, and the value of each that changes nothing.
# `forced_eos_token_id` is not among them: it only marks a reply that its limit cuts short.
_UNBUILT: dict[str, object] = {
    "begin_suppress_tokens": [],
    "forced_decoder_ids": [],
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "dola_layers": None,
    "token_healing": False,
    "watermarking_config": None,
}
# Numbers that do so only strictly between these bounds. A length counts the prompt, never empty.
_UNBUILT_BETWEEN = {
    "min_length": (1, math.inf),
    "num_beams": (1, math.inf),
    "no_repeat_ngram_size": (0, math.inf),
    "encoder_no_repeat_ngram_size": (0, math.inf),
}
_IF_SAMPLING = dict.fromkeys(("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h"), (0, 1))
_IF_GREEDY = {"penalty_alpha": (0, math.inf)}


class _Biases(Struct):
    suppress_tokens: list[int] | None = None
    bad_words_ids: list[list[int]] | None = None
    sequence_bias: list[tuple[list[int], float]] | None = None


def read_token_bias(raw: dict[str, Any], eos_ids: list[int], vocab_size: int) -> dict[int, float]:
    """What is added to those tokens' logits. Whatever else would choose tokens is refused."""
    for key, neutral in _UNBUILT.items():
        if raw.get(key) not in (None, neutral):
            raise _unsupported(key)
    ranges = _UNBUILT_BETWEEN | (_IF_SAMPLING if raw.get("do_sample") else _IF_GREEDY)
    for key, (low, high) in ranges.items():
        if isinstance(value := raw.get(key), int | float) and low < value < high:
            raise _unsupported(key)
    stated = convert(raw, _Biases, FILE)
    # transformers never takes the end of a reply for a bad word.
    bad_words = [ids for ids in stated.bad_words_ids or () if ids not in ([x] for x in eos_ids)]
    by_key = {
        "sequence_bias": stated.sequence_bias or [],
        "bad_words_ids": [(ids, -math.inf) for ids in bad_words],
        "suppress_tokens": [([each], -math.inf) for each in stated.suppress_tokens or ()],
    }
    bias: dict[int, float] = {}
    for key, entries in by_key.items():
        if any(len(ids) != 1 for ids, _ in entries):
            raise _unsupported(f"{key}, with a run of tokens,")
        bias |= {ids[0]: value for ids, value in entries if 0 <= ids[0] < vocab_size}
    return bias


def sampling_defaults(raw: dict[str, Any]) -> dict[str, Any]:
    """The file, with greedy decoding spelt as a request would."""
    return raw | {"temperature": 0} if raw.get("do_sample") is False else raw


def _unsupported(what: str) -> StartupError:
    return StartupError(
        f"{what} in the model's {FILE} is not supported: --sampling-defaults openai serves the "
        "model without that file's choices"
    )

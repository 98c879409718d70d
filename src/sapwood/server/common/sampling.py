"""Sampling parameters that sit at the top of a body, under our names or other engines'."""

from sapwood.engine.inputs.params import SUPPORTED
from sapwood.grammar.constraint import KINDS
from sapwood.protocol.errors import RequestError
from sapwood.server.common.spellings import CONSTRAINT_FIELDS
from sapwood.server.http.body import Body

_LIMITS = ("n_predict", "num_predict", "max_output_tokens", "max_gen_len", "max_tokens_to_sample")
# Field -> the native parameter that it becomes. The engine checks their values.
SAMPLING_FIELDS = {
    **{name: name for name in SUPPORTED if name not in KINDS},
    **dict.fromkeys(_LIMITS, "max_new_tokens"),
    **dict.fromkeys(("seed", "random_seed"), "sampling_seed"),
    **dict.fromkeys(("stop_sequences", "stop_sequence", "stopping_strings"), "stop"),
    "min_tokens": "min_new_tokens",
}
# The fields of every generating route that change the answer, with the spelling to advise.
DECISIVE = {name: name for name in (*SAMPLING_FIELDS, *CONSTRAINT_FIELDS)}


def sampling_of(body: Body, spellings: dict[str, str] = SAMPLING_FIELDS) -> Body:
    """As native parameters, less the constraint."""
    params: Body = {}
    for name, native in spellings.items():
        if (value := body.get(name)) is None or (value == [] and native in params):
            continue
        if name in _LIMITS and value in (-1, -2):  # llama.cpp's ways to say "as many as fit"
            value = None
        if params.get(native) not in (None, [], value):
            raise RequestError(name, f"disagrees with another spelling of {native}: give one")
        params[native] = value
    return params

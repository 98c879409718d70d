"""Request fields that are not ours. One that would change the answer is never passed over."""

import re
from collections.abc import Mapping, Set
from difflib import get_close_matches

from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.server.common.spellings import CONSTRAINT_FIELDS, SAMPLING_FIELDS, without_constraints
from sapwood.server.http.body import warn_of_unknown

MAX_UNKNOWN_FIELDS = 256

# The fields of every generating route that change the answer, with the spelling to advise.
DECISIVE = {name: name for name in (*SAMPLING_FIELDS, *CONSTRAINT_FIELDS)}

_SAMPLERS = "sample with temperature, top_k, top_p and min_p"
_PENALTIES = "use repetition_penalty, frequency_penalty or presence_penalty"
_NOTHING = "leave it out"
# Other engines' fields, what to do instead, and their values that ask for nothing. Null and
# empty values never do. A field that only tunes one of these, such as dry_base, is idle with it.
_LACKING: list[tuple[str, str, tuple[object, ...]]] = [
    ("typical_p typical typ_p tfs tfs_z", _SAMPLERS, (1, 0)),
    ("top_a mirostat mirostat_mode xtc_probability dynatemp_range penalty_alpha", _SAMPLERS, (0,)),
    ("epsilon_cutoff eta_cutoff smoothing_factor dynamic_temperature nsigma skew", _SAMPLERS, (0,)),
    ("top_n_sigma adaptive_target", _SAMPLERS, (0, -1)),
    ("do_sample", "use a temperature of 0", (True,)),
    ("greedy greed_sampling", "use a temperature of 0", (False,)),
    ("rep_pen encoder_repetition_penalty", _PENALTIES, (1,)),
    ("dry_multiplier no_repeat_ngram_size", _PENALTIES, (0,)),
    ("best_of num_beams beam_width num_return_sequences", "use n for several samples", (1,)),
    ("length_penalty guidance_scale cfg_scale", _NOTHING, (1,)),
    ("use_beam_search watermark token_healing", _NOTHING, (False,)),
    ("ban_eos_token", "use ignore_eos", (False,)),
    ("allowed_token_ids bad_words bad_words_ids banned_strings", "use logit_bias or regex", ()),
    ("banned_tokens custom_token_bans suppress_tokens", "use logit_bias", ()),
    ("logits_processors", "use custom_logit_processor", ()),
    ("lora lora_request adapter_id", "use lora_path", ()),
    ("truncate truncate_prompt_tokens", "shorten the prompt", (False,)),
    ("n_indent t_max_predict_ms max_time", _NOTHING, (0, -1)),
    ("n_probs top_n_tokens", "ask for logprobs as this route spells it", (0,)),
    ("prompt_logprobs", "use echo and logprobs, on /v1/completions", ()),
    ("return_full_text", "use echo, on /v1/completions", (False,)),
    ("grammar_lazy", "use structural_tag, or a grammar that holds from the start", (False,)),
    ("guided_whitespace_pattern", "start with --constrained-json-whitespace-pattern", ()),
    ("response_schema response_json_schema output_format output_config", "use json_schema", ()),
    ("response_mime_type", "use response_format", ("text/plain",)),
    ("system system_prompt instructions", "put it in the prompt, or in a system message", ()),
    ("images", "use image_data, or a message's image_url part", ()),
    ("suffix input_prefix input_suffix negative_prompt prompt_embeds", _NOTHING, ()),
    ("chat_template mm_processor_kwargs audio web_search_options", _NOTHING, ()),
    ("functions", "use tools", ()),
    ("function_call", "use tool_choice", ("none", "auto")),
]
_FOREIGN = {name: (advice, idle) for names, advice, idle in _LACKING for name in names.split()}
# Objects in which other engines, or a slip with an SDK, put what belongs beside them.
_HOLDERS = (
    *("extra_body", "options", "parameters", "nvext", "sampling_params", "model_kwargs"),
    *("generation_config", "generationConfig", "text"),
)
_NEAR = 0.85  # top_n is not that near to top_p, but max_token is to max_tokens


def check_unknown(
    body: Json, known: Set[str], decisive: Mapping[str, str], *, is_respelled: bool = True
) -> Json:
    """For a route that generates. Refuses what would change the answer, and gives the rest.

    `decisive` has the known fields that change it, each with the spelling to advise. A body
    `is_respelled` if `sampling_of` and `constraint_of` read it.
    """
    unknown = {name: value for name, value in body.items() if name not in known}
    if unknown and is_respelled:
        unknown = {n: x for n, x in without_constraints(unknown).items() if not _is_met(n, body)}
    refuse_decisive(unknown, decisive)
    warn_of_unknown(unknown.keys() - _FOREIGN.keys())
    return unknown


def refuse_decisive(unknown: Json, decisive: Mapping[str, str]) -> None:
    _refuse_decisive(unknown, decisive)
    for name in _HOLDERS:
        if isinstance(held := unknown.get(name), dict):
            _refuse_decisive(held, decisive, f"{name}.")


def _is_met(name: str, body: Json) -> bool:
    """Whether another engine's field asks only for what the request gets anyway."""
    return name == "do_sample" and body[name] is False


def _refuse_decisive(given: Json, decisive: Mapping[str, str], prefix: str = "") -> None:
    if len(given) > MAX_UNKNOWN_FIELDS:
        problem = f"has {len(given)} unknown fields, but the limit is {MAX_UNKNOWN_FIELDS}"
        raise RequestError(prefix.rstrip(".") or "body", problem)
    for name, value in given.items():
        if value in (None, "", [], {}) or name in _HOLDERS:
            continue
        field = prefix + name[:64]
        plain = re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", name[:64]).lower()
        if plain in _FOREIGN:
            advice, idle = _FOREIGN[plain]
            if value not in idle:
                raise RequestError(field, f"is not supported by this version of Sapwood: {advice}")
        elif value is not False or plain in decisive:
            near = [plain] if plain in decisive else get_close_matches(plain, decisive, 1, _NEAR)
            if near:
                where = ", at the top of the body" * bool(prefix)
                raise RequestError(field, f"would have no effect: write {decisive[near[0]]}{where}")

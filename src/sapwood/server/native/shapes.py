"""The body and the reply of /generate, as /openapi.json gives them."""

from sapwood.server.http.description import Shape, noted


def _per_item(shape: Shape, sentence: str = "") -> Shape:
    """One value for a whole batch, or a list with one for each prompt."""
    return noted((shape, [(shape, None)]), sentence)


_IDS = [noted(int, minimum=0)]
_SAMPLING_PARAMS = {
    "max_new_tokens": noted(int, "128 if absent. Null: as many as fit.", minimum=0),
    "min_new_tokens": noted(int, minimum=0),
    "n": noted(int, "Samples for each prompt.", minimum=1),
    "temperature": noted(float, "0 is greedy.", minimum=0),
    "top_k": noted(int, "-1 keeps every token.", minimum=-1),
    "top_p": noted(float, exclusiveMinimum=0, maximum=1),
    "min_p": noted(float, minimum=0, maximum=1),
    "frequency_penalty": noted(float, minimum=-2, maximum=2),
    "presence_penalty": noted(float, minimum=-2, maximum=2),
    "repetition_penalty": noted(float, exclusiveMinimum=0, maximum=2),
    "logit_bias": noted(dict, "From token ids to numbers."),
    "sampling_seed": int,
    "stop": (str, [str]),
    "stop_regex": (str, [str]),
    "stop_token_ids": _IDS,
    "no_stop_trim": bool,
    "ignore_eos": bool,
    "skip_special_tokens": bool,
    "spaces_between_special_tokens": bool,
    "stream_interval": noted(int, minimum=1),
    "regex": noted(str, "The output must match it. At most one of the four constraints."),
    "json_schema": noted(str, "A JSON Schema, as JSON."),
    "ebnf": noted(str, "A grammar, in GBNF or Lark."),
    "structural_tag": noted(str, "Tagged parts of free text and their schemas, as JSON."),
    "custom_params": noted(dict, "For the logit processor."),
}
_MEDIA = (str, dict, list)
GENERATE_BODY = {
    "text": noted((str, [str]), "A prompt, or a batch. Give this, input_ids or input_embeds."),
    "input_ids": (_IDS, [_IDS]),
    "input_embeds": noted(([[float]], [[[float]]]), "A row for each position."),
    "sampling_params": _per_item(_SAMPLING_PARAMS),
    "image_data": noted(_MEDIA, "Data URLs or base64; URLs and paths where they are allowed."),
    "video_data": _MEDIA,
    "modalities": [str],
    "add_special_tokens": noted(bool, "False tokenizes `text` without adding BOS."),
    "stream": bool,
    "rid": _per_item(str, "The request's id."),
    "return_logprob": _per_item(bool),
    "logprob_start_len": _per_item(int, "The first prompt position listed. -1 lists none."),
    "top_logprobs_num": _per_item(int),
    "token_ids_logprob": _per_item(_IDS, "Tokens to score at every position."),
    "return_text_in_logprobs": bool,
    "return_hidden_states": _per_item(bool, "Needs --enable-return-hidden-states."),
    "custom_logit_processor": _per_item(str, "The name of one that the server offers."),
    "session_params": _per_item(dict, "Continues an earlier request: id, rid, offset, replace."),
    "lora_path": _per_item(str, "The name of a loaded adapter. Null is the base model."),
    "priority": _per_item(int, "Needs --enable-priority-scheduling."),
    "cache_salt": _per_item(str, "Only requests with the same salt share cached prefixes."),
    "extra_key": _per_item(str, "A second salt."),
    "log_metrics": noted(bool, "False leaves the request out of /metrics."),
}

_ENTRIES = noted([list], "[logprob, token id, text or null] for each token.")
_FINISH_REASON = (
    {"type!": "stop", "matched!": (int, str, None)},
    {"type!": "length", "length!": int},
    {"type!": "abort", "message": str, "status_code": int, "err_type": str},
    None,
)
CHOICE = {
    "text": str,
    "output_ids!": [int],
    "index": noted(int, "Of the choice, in a stream that has several."),
    "meta_info!": {
        "id!": str,
        "finish_reason!": _FINISH_REASON,
        **dict.fromkeys(["prompt_tokens!", "completion_tokens!", "cached_tokens!"], int),
        "num_retractions!": int,
        "reasoning_tokens": int,
        "spec_verify_ct": int,
        "spec_accept_length": float,
        "completion_tokens_wo_jump_forward": int,
        "normalized_prompt_logprob": float,
        "weight_version!": str,
        "e2e_latency": noted(float, "In seconds."),
        "input_token_logprobs": _ENTRIES,
        "output_token_logprobs": _ENTRIES,
        "input_top_logprobs": [([list], None)],
        "output_top_logprobs": [[list]],
        "input_token_ids_logprobs": [([list], None)],
        "output_token_ids_logprobs": [[list]],
        "hidden_states": list,
    },
}

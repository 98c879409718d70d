"""Runs one case's traffic, and has every reply judged."""

import random
from collections import Counter, defaultdict
from statistics import median
from tempfile import TemporaryDirectory

from sapwood.grammar.matchers import load_tokenizer
from sapwood.protocol.settings import ModelSettings
from tests.engine.jobs import asked_in
from tests.together.cases import HAS_GPU, TRAITS
from tests.together.lockstep import running
from tests.together.naive import Naive
from tests.together.traffic import MAX_REQUEST_TOKENS, Traffic

WAVE_SIZE = 8
MAX_WAVES = 100
MIN_HEAD_ACCEPTED = 20
# In a rough case, the median error of each adapter's logprobs, by whether activations or KV are in
# fp8. Random weights magnify rounding, so this catches only gross faults: bits catch the rest.
MAX_ROUGH_ERRORS = {False: 0.3, True: 0.8}
MIN_ROUGH_COUNT = 30
MIN_ROUGH_REQUESTS = 8
_TIGHT = {"preemption", "tiers"}  # which need a pool that runs short

# Feature -> whether it shows in a reply. The others are settings, which hold for every step.
_SIGNS = {
    "prefix cache": lambda asked, reply: reply.cached_tokens,
    "preemption": lambda asked, reply: reply.num_preemptions,
    "speculation": lambda asked, reply: reply.drafted_tokens,
    "adapters": lambda asked, reply: asked.body.get("lora_path") and reply.token_ids,
    "images": lambda asked, reply: asked.images and reply.token_ids,
    "grammar": lambda asked, reply: asked.job.prompts[0].request.grammar and reply.token_ids,
    "jump-forward": lambda asked, reply: reply.jumped_tokens,
    "logprobs": lambda asked, reply: reply.prompt_logprobs and reply.logprobs,
    "penalties": lambda asked, reply: "repetition_penalty" in asked.body["sampling_params"],
    "n": lambda asked, reply: reply.index,
    "stops": lambda asked, reply: isinstance(reply.matched, str),
    "continuations": lambda asked, reply: "rid" in asked.body.get("session_params", ()),
    "aborts": lambda asked, reply: reply.finish == "abort" and reply.token_ids,
}


def run_case(case, shelf, min_waves=2):
    """Goes on until each feature has shown itself. Returns how much was judged."""
    rng, model = random.Random(case.seed), shelf.model_of(case, case.seed)
    traffic, unseen = Traffic(case, rng, model.vision), case.features & _SIGNS.keys()
    unseen |= {"host", "disk"} if "tiers" in case else set()
    folder = TemporaryDirectory()
    stores = {"cache_dir": folder.name} if "tiers" in case else {}
    with folder, running(settings_of(case, shelf, rng, **stores)) as (core, step):
        assert core.info.cuda_graphs == ("graphs" in case) or "two ranks" in case
        pool_tokens = core.load().free_tokens
        core.sessions[""].open("grove")
        for number in range(1, MAX_WAVES + 1):
            for asked in traffic.run_wave(core, step, WAVE_SIZE):
                for reply in asked.replies:
                    unseen -= {x for x in unseen & _SIGNS.keys() if _SIGNS[x](asked, reply)}
            load = core.load()
            assert not load.used_tokens and load.cached_tokens + load.free_tokens == pool_tokens
            if "draft head" in case and "two ranks" not in case:  # where it has its true cost
                is_shown = (
                    MIN_HEAD_ACCEPTED <= load.num_head_tokens_accepted < load.num_head_tokens_tried
                )
                unseen = unseen - {"draft head"} if is_shown else unseen | {"draft head"}
            unseen -= {"host"} if load.host_hit_tokens else set()
            unseen -= {"disk"} if load.disk_hit_tokens else set()
            if "tiers" in case and number % 2:  # which leaves only the folder
                assert core.flush_cache()
            if number >= min_waves and not unseen and not needs_more_requests(case, traffic):
                break
    assert not unseen, f"the traffic never showed {unseen}"
    judge(case, model, traffic.finished)
    if "deterministic" in case:
        compare_bits(case, shelf, traffic.finished)
    replies = [reply for asked in traffic.finished for reply in asked.replies]
    return Counter(
        replies=len(replies),
        tokens=sum(len(each.token_ids) for each in replies),
        by_head=load.num_head_tokens_accepted,
    )


def needs_more_requests(case, traffic):
    """One reply's errors go together, and may pass the median's bound by rounding alone. Ranks step
    freely, so a seed cannot fix which replies there are: each adapter must then have many."""
    if not (case.is_rough and "two ranks" in case):
        return False
    counts = Counter(
        asked.body.get("lora_path")
        for asked in traffic.finished
        if any(reply.logprobs or reply.prompt_logprobs for reply in asked.replies)
    )
    return min(counts.values(), default=0) < MIN_ROUGH_REQUESTS


def settings_of(case, shelf, rng, **changes):
    model = shelf.model_of(case, case.seed)
    settings = {
        "dtype": "float32",
        "log_level": "error",
        "max_total_tokens": MAX_REQUEST_TOKENS + 64 if case.features & _TIGHT else 8192,
        "host_cache_gb": 0.05 if "tiers" in case else 0.0,
        "schedule_conservativeness": 0,
        "enable_priority_scheduling": True,
        "max_running_requests": rng.choice([4, 16]),
        "chunked_prefill_size": rng.choice([7, 33, 64]) if "chunking" in case else 2048,
        "disable_radix_cache": "prefix cache" not in case,
        "disable_overlap_schedule": "overlap" not in case,
        "disable_cuda_graph": "graphs" not in case,
        "cuda_graph_max_bs": 64,
        "disable_regex_jump_forward": "jump-forward" not in case,
        "enable_deterministic_inference": "deterministic" in case,
        "speculative_algorithm": "ngram" if "speculation" in case else "none",
        **case.scheme,
    }
    if "two ranks" in case:
        settings |= {"tp_size": 2, "gpu_id_step": 0 if HAS_GPU else 1}
    if "draft head" in case:
        settings |= {"speculative_algorithm": "auto", "speculative_draft_model_path": model.head()}
    elif "speculation" in case and "two ranks" not in case and rng.random() < 0.5:
        # Only in lockstep is it made cheap enough to draft.
        draft = shelf.model_of(()) if model.vision else model
        settings["speculative_algorithm"] = "standalone"
        settings["speculative_draft_model_path"] = draft.folder
    if "adapters" in case:
        settings |= {"lora_paths": model.adapters(), "max_loras_per_batch": rng.randint(1, 3)}
    return ModelSettings(model.folder, **settings | changes)


def judge(case, model, requests):
    vocabularies = [asked.job.vocabulary for asked in requests if asked.job.vocabulary]
    tokenizer, errors = vocabularies and load_tokenizer(vocabularies[0]), defaultdict(list)
    for asked in requests:
        for reply in asked.replies:
            naive = Naive(case, model, asked, reply, tokenizer)
            try:
                naive.check()
            except AssertionError as error:
                error.add_note(f"case {case}\n{_describe(asked)}\n{reply}")
                raise
            errors[asked.body.get("lora_path")] += naive.errors
    has_fp8 = case.weight_scheme == "fp8" or "kv_cache_dtype" in case.scheme
    for adapter, own in errors.items():
        if len(own) >= MIN_ROUGH_COUNT:
            assert median(own) < MAX_ROUGH_ERRORS[has_fp8], f"adapter {adapter} in case {case}"


def compare_bits(case, shelf, requests):
    """With each request alone, in an engine that has only what its arithmetic depends on."""
    kept = {"adapters", "two ranks", "deterministic", *TRAITS}
    plain = case._replace(features=case.features & kept)
    with running(settings_of(plain, shelf, random.Random(0), max_running_requests=1)) as (
        core,
        step,
    ):
        for asked in requests:
            generation = core.submit(core.prepare(*asked_in(asked.standing_alone())))
            while core.supervisor.num_unfinished:
                step()
            for ours, alone in zip(asked.replies, generation.results(), strict=True):
                for name in "token_ids", "logprobs", "prompt_logprobs":
                    got, expected = getattr(ours, name), getattr(alone, name)
                    expected = expected[: len(got)] if asked.is_aborted else expected
                    assert got == expected, f"{name} differ in case {case}\n{_describe(asked)}"


def _describe(asked):
    return {**asked.body, "image_data": len(asked.images)}

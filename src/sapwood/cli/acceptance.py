"""For `sapwood check`: how often a draft head is right. One that is wrong only costs speed."""

from typing import TYPE_CHECKING, Any

from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

if TYPE_CHECKING:
    from sapwood.engine.api.offline import Engine
    from sapwood.models.config import ModelConfig

_QUESTIONS = (
    "Why do leaves change colour in autumn?",
    "Write a Python function that merges two sorted lists.",
    "A train covers 210 km in 1 hour and 45 minutes. What is its average speed?",
)
_NUM_NEW = 96
_LEAST_EXPECTED = 0.3


def has_head(settings: ModelSettings, config: "ModelConfig") -> bool:
    import torch

    from sapwood.models.heads.loading import find_head, read_head

    try:
        spec = find_head(settings, config)
        return bool(spec and read_head(spec, settings, torch.device("meta"), torch.float32))
    except StartupError:
        return True  # and a start says what is wrong with it


def measure_head(engine: "Engine", prompt: list[int], params: dict[str, Any]) -> list[str]:
    """The report's lines, if a head runs. A model that cannot chat continues `prompt`."""
    from sapwood.engine.api.chat import chat_prompt
    from sapwood.text.messages import checked_turns

    core, prompts = engine._core, [prompt]
    if not (kind := core.info.draft_head):
        return []
    if core.tokenizer and core.chat_template:
        chats = (checked_turns([{"role": "user", "content": each}]) for each in _QUESTIONS)
        prompts = [list(chat_prompt(core, turns).token_ids) for turns in chats]
    engine.flush_cache()  # or n-grams would find an earlier reply
    before, num_tokens, num_steps = core.load(), 0, 0
    for token_ids in prompts:
        length = min(_NUM_NEW, core.info.max_request_tokens - len(token_ids))
        meta = engine.generate(None, params | {"max_new_tokens": length}, token_ids)["meta_info"]
        num_tokens += meta["completion_tokens"]
        num_steps += meta["spec_verify_ct"]
    after = core.load()
    num_accepted = after.num_head_tokens_accepted - before.num_head_tokens_accepted
    num_tried = after.num_head_tokens_tried - before.num_head_tokens_tried
    if not num_tried:
        return [f"The {kind} head made no drafts: here they would cost more than they could save"]
    share = num_accepted / num_tried
    summary = (
        f"The {kind} head, on greedy replies: {num_accepted} of {num_tried} drafted tokens held "
        f"({share:.0%}), and a step gave {num_tokens / max(1, num_steps):.2f} tokens"
    )
    advice = "  That is too few to help: was it trained for this very model?"
    return [summary] if share >= _LEAST_EXPECTED else [summary, advice]

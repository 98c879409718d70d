import json
import math
from types import SimpleNamespace

import pytest
import torch

from sapwood.protocol.errors import RequestError, StartupError
from sapwood.protocol.settings import ModelSettings
from sapwood.srt.sampling.custom_logit_processor import (
    CustomLogitProcessor,
    DisallowedTokensLogitsProcessor,
    Qwen3ThinkingBudgetLogitProcessor,
)
from sapwood.worker.sampling.processors.registry import load_processors

GREEDY = {"temperature": 0, "max_new_tokens": 3}


def test_each_row_gets_its_own_processor_and_a_failure_costs_only_its_own(engine):
    plain = engine.generate("oak", GREEDY)["output_ids"]
    disallow = DisallowedTokensLogitsProcessor.to_str()
    asked = [
        (None, None),
        ("Nudge", {"token_ids": [7, 8, 9]}),
        ("Nudge", {"token_ids": [70]}),  # too few, so it raises at the second token
        (disallow, {"token_ids": plain[:1]}),
        (disallow, {"token_ids": [10**6]}),
        (disallow, {"token_ids": list(range(49152))}),
    ]
    found = engine.generate(
        ["oak"] * len(asked),
        [GREEDY | {"custom_params": params} for _, params in asked],
        custom_logit_processor=[name for name, _ in asked],
    )
    ids = [each["output_ids"] for each in found]
    assert ids[:3] == [plain, [7, 8, 9], [70]]
    assert len(ids[3]) == 3 and plain[0] not in ids[3]
    reasons = [each["meta_info"]["finish_reason"] for each in found]
    assert [each.get("status_code") for each in reasons] == [None, None, 400, None, 400, 400]
    assert "IndexError" in reasons[2]["message"] and "no token" in reasons[5]["message"]


def test_a_processor_runs_after_the_bias_and_before_the_temperature(engine):
    params = {"max_new_tokens": 1, "temperature": 1e4, "logit_bias": {5: 1e4}}
    reply = engine.generate(
        "oak",
        params | {"custom_params": {"token_ids": [6]}},
        custom_logit_processor="Nudge",
        return_logprob=True,
        token_ids_logprob=[5, 6, 7],
    )
    biased, nudged, plain = (e[0] for e in reply["meta_info"]["output_token_ids_logprobs"][0])
    assert (biased - plain, nudged - plain) == pytest.approx((1, 1), abs=0.01)


def test_serialised_code_is_refused_with_the_way_to_register(engine):
    with pytest.raises(RequestError, match=r"never runs.*--custom-logit-processors.*Nudge"):
        engine.generate("oak", custom_logit_processor=json.dumps({"callable": "80"}))


def test_a_scripts_class_can_still_be_loaded_after_the_start(engine):
    """A `Runtime` restarts a lost worker with the same settings."""
    assert "Nudge" in load_processors(engine._core.settings)


def test_the_operator_names_modules_and_files(tmp_path):
    home = "sapwood.srt.sampling.custom_logit_processor"
    (file := tmp_path / "mine.py").write_text(
        f"from {home} import CustomLogitProcessor as Base\n"
        "class Same(Base):\n    def __call__(self, logits, params): return logits\n"
    )
    entries = [f"ban={home}:DisallowedTokensLogitsProcessor", f"{file}:Same"]
    assert list(load_processors(ModelSettings("m", custom_logit_processors=entries))) == [
        "ban",
        "Same",
    ]
    for entry in "json", "json:JSONDecoder", "no_such_module:X":
        with pytest.raises(StartupError, match=f"--custom-logit-processors {entry}"):
            load_processors(ModelSettings("m", custom_logit_processors=[entry]))


def test_a_thinking_budget_ends_reasoning_once():
    processor = CustomLogitProcessor.from_str(Qwen3ThinkingBudgetLogitProcessor().to_str())
    opening, ending, newline = processor.token_ids
    request = SimpleNamespace(origin_input_ids=[opening, 5, ending, 5], output_ids=[opening])
    for _ in range(6):
        logits = torch.zeros(1, ending + 1).index_fill(1, torch.tensor([9]), math.pi)
        logits = processor(logits, [{"thinking_budget": 2, "__req__": request}])
        request.output_ids.append(logits.argmax().item())
    assert request.output_ids == [opening, 9, 9, newline, ending, 9, 9]

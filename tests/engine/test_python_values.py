"""What Python programs give the offline engine, beyond what JSON can."""

import dataclasses
import inspect

import numpy as np
import pytest
import torch

from sapwood import Engine, ServerArgs
from sapwood.engine.api.offline import _generate_body
from sapwood.protocol.errors import RequestError
from tests.engine.jobs import job_of


class Column:
    """As much of a pandas Series as the engine may rely on."""

    def tolist(self):
        return ["Oaks", np.str_("Ashes")]


def test_settings_go_through_asdict():
    args = ServerArgs(model_path="model", port=1234, api_key="key", lora_paths={"a": "b"})
    assert ServerArgs(**dataclasses.asdict(args)) == args


def test_columns_and_tensors_count_as_their_values():
    params = {"temperature": torch.tensor(0.5), "stop_token_ids": torch.tensor([7])}
    job = job_of({"text": Column(), "sampling_params": params})
    plain = job_of({"text": ["Oaks", "Ashes"]})
    assert [p.request.prompt for p in job.prompts] == [p.request.prompt for p in plain.prompts]
    assert job.prompts[1].request.sampling.temperature == 0.5
    assert 7 in job.prompts[1].request.stop_token_ids


def test_custom_params_may_have_numbers_as_keys():
    body = {"text": "Oaks", "sampling_params": {"custom_params": {5: 1}}}
    job = job_of(body | {"custom_logit_processor": "Ban"}, info={"logit_processors": ["Ban"]})
    assert job.prompts[0].request.custom_params == '{"5": 1}'


def test_a_batch_that_repeats_its_parameters_shares_them():
    hot, cold = {"temperature": 2}, {"temperature": 0}
    params = _generate_body({"sampling_params": [hot, cold, None, hot, None]}).sampling_params
    assert [each and each.temperature for each in params] == [2, 0, None, 2, None]
    assert params[0] is params[3]
    with pytest.raises(RequestError, match=r"sampling_params\[2\].top_p"):
        _generate_body({"sampling_params": [hot, hot, {"top_p": 2}]})


def test_async_generate_shows_what_it_takes():
    assert inspect.signature(Engine.async_generate) == inspect.signature(Engine.generate)
    assert inspect.iscoroutinefunction(Engine.async_generate)

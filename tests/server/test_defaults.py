"""A chat's sampling parameters: the request's, over the server's, over the model's."""

from types import SimpleNamespace

import pytest

from sapwood.engine.inputs.params import SamplingParams
from sapwood.protocol.settings import ModelSettings
from sapwood.server.common.conversation import _params


@pytest.mark.parametrize(
    ("own", "preferred", "least"),
    [
        ({}, None, 5),
        ({"max_new_tokens": 3}, None, 3),
        ({}, {"min_new_tokens": 2}, 2),
        ({"min_new_tokens": 0}, {"min_new_tokens": 2}, 0),
    ],
)
def test_the_models_least_length_applies_unless_another_limit_does(own, preferred, least):
    core = SimpleNamespace(
        settings=ModelSettings("m", preferred_sampling_params=preferred),
        info=SimpleNamespace(generation_config={"min_new_tokens": 5}),
    )
    assert _params(core, SamplingParams(**own), SimpleNamespace(stop=())).min_new_tokens == least

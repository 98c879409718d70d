"""Programs with pictures, on a tiny vision model whose template and tokenizer both add BOS."""

import json

import pytest

import sapwood as sgl
from tests.lang.scripted import say
from tests.vision.oracles import FAMILIES
from tests.vision.pictures import data_url, frames, noise, video_file

FIRST, SECOND = noise(30, 30, 1), noise(30, 30, 2)
GREEDY = {"temperature": 0, "return_logprob": True, "max_new_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    kind, options = FAMILIES["onevision"]
    return kind(tmp_path_factory.mktemp("vision"), **options)


@pytest.fixture(scope="module")
def runtime(oracle):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        settings = {"device": "cpu", "dtype": "float32", "max_total_tokens": 8192}
        started = sgl.Runtime(oracle.folder, port=0, **settings)
    with started:
        yield started


def test_several_images_give_what_the_chat_route_does(runtime):
    asked = sgl.user(sgl.image(FIRST) + "the oak" + sgl.image(SECOND))
    meta_info = say(asked + sgl.assistant(sgl.gen("x")), backend=runtime, **GREEDY).get_meta_info(
        "x"
    )

    first, second = (
        {"type": "image_url", "image_url": {"url": data_url(i)}} for i in (FIRST, SECOND)
    )
    messages = [{"role": "user", "content": [first, {"type": "text", "text": "the oak"}, second]}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 4, "ignore_eos": True}
    reply = json.loads(runtime.endpoint.post("/v1/chat/completions", body | {"logprobs": True}))
    expected = [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"]]
    assert meta_info["prompt_tokens"] == reply["usage"]["prompt_tokens"]
    got = [entry[0] for entry in meta_info["output_token_logprobs"]]
    assert got == pytest.approx(expected, abs=1e-4)


def test_select_straight_after_an_image(runtime, oracle):
    choices = ["the oak", "a"]
    state = say(sgl.image(FIRST) + sgl.select("x", choices), backend=runtime)
    assert state.error() is None
    for choice, entries in zip(
        choices, state.get_meta_info("x")["input_token_logprobs"], strict=True
    ):
        ids = oracle.tokenizer.encode(choice, add_special_tokens=False).ids
        expected = oracle.logprobs("<image>", [FIRST], ids)[range(len(ids)), ids].tolist()
        assert [entry[0] for entry in entries] == pytest.approx(expected, abs=5e-4)


def test_a_video_costs_tokens_for_each_frame(runtime, tmp_path):
    (file := tmp_path / "clip.mp4").write_bytes(video_file(frames(5)))

    def num_tokens(num_frames):
        expr = sgl.user(sgl.video(file, num_frames)) + sgl.assistant(sgl.gen("x", 1))
        return say(expr, backend=runtime).get_meta_info("x")["prompt_tokens"]

    two, four, six = map(num_tokens, (2, 4, 6))
    assert six - four == four - two > 0

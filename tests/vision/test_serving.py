"""Images and video through each public door: HTTP, chat, the offline engine and the launcher."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image

import sapwood
from sapwood.launch_server_llavavid import serve_arguments
from sapwood.models.config import read_config
from sapwood.srt.server_args import prepare_server_args
from tests.server.running import Server
from tests.vision.pictures import as_pngs, data_url, file_of, frames, noise, video_file

GREEDY = {"temperature": 0, "max_new_tokens": 5, "ignore_eos": True}


def assert_as_transformers(oracle, reply, text, media):
    output = reply["output_ids"]
    theirs = oracle.logprobs(text, media, output)
    assert output == theirs.argmax(1).tolist()
    ours = torch.tensor([entry[0] for entry in reply["meta_info"]["output_token_logprobs"]])
    torch.testing.assert_close(ours, theirs.amax(1), atol=5e-4, rtol=0)


@pytest.fixture(scope="module")
def launched(oracle_of, tmp_path_factory):
    """The original format, whose placeholder is in neither its tokenizer nor its embeddings."""
    (folder := tmp_path_factory.mktemp("media")).joinpath("oak.png").write_bytes(
        file_of(noise(40, 50))
    )
    flags = ["--json-model-override-args", '{"num_frames": 4}', "--chunked-prefill-size", "8"]
    flags += ["--allowed-local-media-path", str(folder)]
    command = "-m", "sapwood.launch_server_llavavid"
    with Server(oracle_of("original-video").folder, *flags, command=command) as server:
        yield server


@pytest.fixture
def server(launched):
    yield launched
    launched.assert_unharmed()


@pytest.fixture
def oracle(oracle_of):
    return oracle_of("original-video")


def generate(server, **body):
    return server.post("/generate", **{"sampling_params": GREEDY, "return_logprob": True} | body)


def test_a_batch_with_videos_a_file_and_plain_text(server, oracle):
    texts = ["a<image>b", "<image> and <image>", "the oak"]
    media = [[frames(4)], [[noise(40, 50)], frames(4, 30, 60)], []]
    entries = [as_pngs(media[0][0]), ["oak.png", as_pngs(media[1][1])], None]
    replies = generate(server, text=texts, image_data=entries)
    for reply, text, own in zip(replies, texts, media, strict=True):
        assert_as_transformers(oracle, reply, text, own)
    assert server.http.get("/get_model_info").json()["has_image_understanding"]


def test_token_ids_and_prompt_logprobs(server, oracle):
    ids = oracle.tokenizer.encode("a<image>b").ids
    options = {"logprob_start_len": 0, "sampling_params": GREEDY | {"repetition_penalty": 1.5}}
    reply = generate(server, input_ids=ids, image_data=as_pngs(frames(4)), **options)
    scored = reply["meta_info"]["input_token_logprobs"]
    assert [entry[1] for entry in scored] == [*ids[:2], *[0] * 16, ids[3]]
    theirs = oracle.logprobs("a<image>", [frames(4)], ids[3:])[0, ids[3]]
    assert scored[-1][0] == pytest.approx(theirs.item(), abs=5e-4)


def test_chat_parts_keep_their_order_after_one_bos(server, oracle):
    pytest.importorskip("av")
    video, image = data_url(video_file(frames(6))), data_url(noise(40, 50))
    parts = [
        {"type": "video_url", "video_url": {"url": video}},
        {"type": "text", "text": "the oak"},
        {"type": "image_url", "image_url": {"url": image}},
    ]
    chat = server.openai.chat.completions.create(
        model="default",
        messages=[{"role": "user", "content": parts}],
        temperature=0,
        max_tokens=1,
        logprobs=True,
    )
    native = generate(server, text="<image>\nthe oak<image>\n", image_data=[video, image])
    assert chat.usage.prompt_tokens == native["meta_info"]["prompt_tokens"]
    expected = native["meta_info"]["output_token_logprobs"][0][0]
    assert chat.choices[0].logprobs.content[0].logprob == pytest.approx(expected, abs=1e-4)


def test_odd_images_are_answered_and_bad_ones_hurt_no_neighbour(server, oracle):
    images = [noise(40, 50).convert(mode) for mode in ("L", "RGBA", "P")]
    bad = [data_url(b"oak"), data_url(file_of(images[0])[:99]), "http://127.0.0.1/oak.png"]

    def send(entry):
        body = {"text": "<image>", "sampling_params": GREEDY, "return_logprob": True}
        return server.http.post("/generate", json=body | {"image_data": entry})

    with ThreadPoolExecutor(6) as pool:
        responses = list(pool.map(send, [*map(data_url, images), *bad]))
    for image, response in zip(images, responses, strict=False):
        assert_as_transformers(oracle, response.json(), "<image>", [[image.convert("RGB")]])
    for response in responses[3:]:
        assert response.status_code == 400 and "image_data" in response.text


def test_a_red_square_is_never_taken_for_a_blue_one(server):
    def send(colour, **fields):
        image, before = Image.new("RGB", (30, 30), colour), server.load()["num_encoded_spans"]
        reply = generate(server, text="b<image> green?", image_data=data_url(image), **fields)
        meta = reply["meta_info"]
        num_computed = meta["prompt_tokens"] - meta["cached_tokens"]
        return meta["cached_tokens"], num_computed, server.load()["num_encoded_spans"] - before

    send("red")
    num_cached, _, num_encoded = send("blue")
    assert (num_cached, num_encoded) == (2, 1)
    assert send("red")[1:] == (1, 0)
    assert send("red", cache_salt="another tenant")[::2] == (0, 1)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"text": "<image>"}, "has 0 entries, but the prompt has 1"),
        ({"text": "oak", "image_data": "oak.png"}, "has 1 entries, but the prompt has 0"),
        ({"text": "<image>" * 300, "image_data": [as_pngs(frames(2))] * 300}, "4096"),
        ({"input_ids": [1, 5000]}, "input_ids"),
    ],
)
def test_refusals(body, message, server):
    response = server.http.post("/generate", json=body | {"stream": True})
    assert response.status_code == 400 and message in response.text


def test_the_launcher_stretches_the_context_for_32_frames(oracle_of):
    def config(overrides):
        flags = ["--model-path", str(oracle_of("original").folder)]
        flags += ["--json-model-override-args", json.dumps(overrides)]
        return read_config(prepare_server_args(serve_arguments(flags)).split()[1])

    plain, long = config({}), config({"num_frames": 32})
    assert plain.architecture == "LlavaVidForCausalLM"
    assert (plain.vision.num_video_frames, plain.context_length) == (16, 4096)
    assert (long.vision.num_video_frames, long.context_length, long.rope.factor) == (32, 8192, 2)


def test_the_launcher_knows_the_34b_placeholder_and_keeps_a_config_files_overrides(tmp_path):
    def overrides(*flags):
        return json.loads(prepare_server_args(serve_arguments(flags)).json_model_override_args)

    assert overrides("lmms-lab/LLaVA-NeXT-Video-34B")["image_token_index"] == 64002
    assert "image_token_index" not in overrides("lmms-lab/LLaVA-NeXT-Video-7B")
    (file := tmp_path / "flags.yaml").write_text(
        "model-path: llava-34b\njson-model-override-args: '{\"image_token_index\": 7}'"
    )
    assert overrides("--config", str(file))["image_token_index"] == 7


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_offline_engine_and_a_continuation_with_three_axes(device, oracle_of, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    oracle, image, video = oracle_of("qwen2.5-vl"), noise(70, 50), frames(4)
    settings = {"device": device, "dtype": "float32", "max_total_tokens": 2048}
    with sapwood.Engine(str(oracle.folder), chunked_prefill_size=16, **settings) as engine:

        def ask(text, **fields):
            return engine.generate(text, GREEDY, return_logprob=True, **fields)

        for reply in ask(["a<image>b"] * 2, image_data=[image, file_of(image)]):
            assert_as_transformers(oracle, reply, "a<image>b", [image])

        session = {"id": engine.open_session(1000)}
        first = ask("a<image>b", image_data=image, session_params=session)
        session |= {"rid": first["meta_info"]["id"], "drop_previous_output": True}
        second = ask(" the<video> oak", video_data=as_pngs(video), session_params=session)
        assert_as_transformers(oracle, second, "a<image>b the<video> oak", [image, video])

"""Real weights describe a real picture as transformers does. One tile keeps it quick on a CPU.

SAPWOOD_TEST_VISION_MODEL names a local copy of the model, for a machine that cannot reach the hub.
"""

import json
import os

import pytest
import torch
import transformers as hf
from PIL import Image

import sapwood as sgl
from tests.server.running import Server
from tests.vision.oracles import Idefics3ImageProcessorPil
from tests.vision.pictures import CAT, data_url

MODEL = os.environ.get("SAPWOOD_TEST_VISION_MODEL", "HuggingFaceTB/SmolVLM-256M-Instruct")
QUESTION = "Describe this picture."
NUM_TOKENS = 12
RESIZING = {
    1: {"do_image_splitting": False},
    5: {"size": {"longest_edge": 1024}},
    13: {},
}  # by tiles


def their_reply(device, resizing, output_ids):
    """The prompt's length, and the distribution from which each output was drawn."""
    # AutoTokenizer would rebuild the tokenizer, and lose its splitting of digits.
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(MODEL)
    images = Idefics3ImageProcessorPil.from_pretrained(MODEL, **resizing)
    processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=64)
    text = f"<|im_start|>User:<image>{QUESTION}<end_of_utterance>\nAssistant:"
    given = processor(text=text, images=[Image.open(CAT)], return_tensors="pt").to(device)
    ids = torch.cat([given.input_ids, given.input_ids.new_tensor([output_ids[:-1]])], dim=1)
    model = hf.Idefics3ForConditionalGeneration.from_pretrained(MODEL, dtype=torch.float32)
    with torch.inference_mode():
        logits = model.to(device)(ids, pixel_values=given.pixel_values).logits
    return given.input_ids.shape[1], logits[0, -len(output_ids) :].log_softmax(1).cpu()


@sgl.function
def describe(s, picture):
    s += sgl.user(sgl.image(picture) + QUESTION)
    s += sgl.assistant(sgl.gen("answer", max_tokens=NUM_TOKENS, temperature=0))


@pytest.mark.parametrize(
    ("device", "dtype", "tiles", "atol"),
    [
        ("cpu", "float32", 1, 1e-3),
        pytest.param("cpu", "float32", 5, 1e-3, marks=pytest.mark.long),
        # On a GPU, transformers' first convolution rounds to TF32.
        pytest.param("cuda", "float32", 13, 2e-2, marks=pytest.mark.gpu),
        pytest.param("cuda", "bfloat16", 13, 0.25, marks=pytest.mark.gpu),
    ],
)
def test_a_cat_over_http_and_from_a_program(device, dtype, tiles, atol):
    overrides = json.dumps({"image_processor": RESIZING[tiles]})
    flags = "--device", device, "--dtype", dtype, "--json-model-override-args", overrides
    picture = data_url(CAT.read_bytes())
    with Server(MODEL, *flags, "--enable-cache-report") as server:
        native = server.post(
            "/generate",
            text=f"<|im_start|>User:<image>{QUESTION}<end_of_utterance>\nAssistant:",
            image_data=picture,
            sampling_params={"temperature": 0, "max_new_tokens": NUM_TOKENS},
            return_logprob=True,
        )
        num_tiles = server.load()["num_encoded_spans"]
        parts = [
            {"type": "image_url", "image_url": {"url": picture}},
            {"type": "text", "text": QUESTION},
        ]
        chat = server.openai.chat.completions.create(
            model="default",
            messages=[{"role": "user", "content": parts}],
            temperature=0,
            max_tokens=NUM_TOKENS,
        )
        state = describe.run(str(CAT), backend=sgl.RuntimeEndpoint(str(server.http.base_url)))
        assert server.load()["num_encoded_spans"] == num_tiles == tiles

    output, meta = native["output_ids"], native["meta_info"]
    prompt_len, theirs = their_reply(device, RESIZING[tiles], output)
    ours = torch.tensor([entry[0] for entry in meta["output_token_logprobs"]])
    torch.testing.assert_close(ours, theirs[range(len(output)), output], atol=atol, rtol=0)
    torch.testing.assert_close(ours, theirs.amax(1), atol=atol, rtol=0)
    assert "cat" in native["text"]

    assert meta["prompt_tokens"] == chat.usage.prompt_tokens == prompt_len
    assert chat.usage.prompt_tokens_details.cached_tokens == prompt_len - 1
    assert state.get_meta_info("answer")["cached_tokens"] == prompt_len - 1
    if dtype == "float32":  # in 16 bits, a near tie may fall differently from the cache
        assert chat.choices[0].message.content.strip() == native["text"].strip()
        assert state["answer"].strip() == native["text"].strip()

"""Every family through the real scheduler and step loop, in this process, against transformers."""

from itertools import count

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from sapwood.engine.inputs.media import MediaExpander
from sapwood.engine.inputs.text_files import load_text
from sapwood.protocol.request import Array, LogprobOptions, Sampling
from sapwood.protocol.settings import ModelSettings
from tests.vision.oracles import FAMILIES
from tests.vision.pictures import as_entry, frames, noise
from tests.worker.test_loop import joined, make_request, make_worker, run

TEXT = "the oak and the ash <image> red or green?"
POOL_TOKENS = 256
ALIKE = "gemma3-crops", "gemma4-unified"  # past their towers, to another of the families


class Driver:
    def __init__(self, oracle, device, **settings):
        self.oracle, self.ids = oracle, count()
        tight = {"max_total_tokens": POOL_TOKENS, "schedule_conservativeness": 0}
        settings = tight | {"chunked_prefill_size": 13} | settings
        self.worker = make_worker(oracle.folder, device=device, **settings)
        plain = ModelSettings(oracle.folder)
        self.tokenizer, _ = load_text(plain)
        self.media = MediaExpander.load(plain, self.tokenizer)

    def request(self, text, media, num_new):
        ids = np.array(self.tokenizer.encode([text])[0], np.int32)
        ids, spans, positions, _ = self.media.expand(
            ids, as_entry(media), None, None, 4096, self.media.reader()
        )
        return make_request(
            next(self.ids),
            ids.tolist(),
            num_new,
            sampling=Sampling(temperature=0),
            logprobs=LogprobOptions(),
            spans=tuple(spans),
            rope_positions=None if positions is None else Array.of(positions),
        )

    def check(self, text, all_media, num_new=4):
        """Runs them together. Returns the requests and their events."""
        requests = [self.request(text, media, num_new) for media in all_media]
        assert all(len(each.prompt) // 4 + num_new <= POOL_TOKENS for each in requests)
        results = run(self.worker, requests)
        for media, events in zip(all_media, results, strict=True):
            output = joined(events, "token_ids")
            assert len(output) == num_new, events[-1].error
            theirs = self.oracle.logprobs(text, [media], output)
            ours = torch.tensor([each.logprob for each in joined(events, "logprobs")])
            torch.testing.assert_close(ours, theirs[range(num_new), output], atol=5e-4, rtol=0)
            torch.testing.assert_close(ours, theirs.amax(1), atol=5e-4, rtol=0)
        return requests, results

    @property
    def num_encoded(self):
        return self.worker.load().num_encoded_spans


def media_for(family, seed):
    return frames(4 + seed)[seed:] if family == "original-video" else noise(58, 25, seed)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.mark.parametrize(
    "family", [pytest.param(x, marks=pytest.mark.long if x in ALIKE else ()) for x in FAMILIES]
)
def test_chunks_preemption_and_the_cache(family, device, oracle_of):
    driver = Driver(oracle_of(family), device)

    def send(text, seed):
        before = driver.num_encoded
        (request,), (events,) = driver.check(text, [media_for(family, seed)])
        cached = events[-1].num_cached
        return request, cached, driver.num_encoded - before

    first, cached, num_encoded = send(TEXT, 0)
    assert (cached, num_encoded) == (0, len(first.spans))
    keeps_states = bool(driver.worker.runner.model.config.state_shapes)
    if keeps_states:  # a short prompt leaves one only where it is seen to be asked again
        send(TEXT, 0)
    assert send(TEXT, 0)[1:] == (len(first.prompt) // 4 - 1, 0)
    other, cached, num_encoded = send(TEXT, 5)
    assert cached == (0 if keeps_states else other.spans[0].start)
    assert num_encoded == len(other.spans)
    assert send("b" + TEXT, 0)[2] == 0

    crowd = [media_for(family, seed) for seed in (10, 20, 30, 40)]
    _, results = driver.check("<image>", crowd, num_new=110)
    assert any(events[-1].num_preemptions for events in results)


@pytest.mark.parametrize("family", ["onevision", "qwen2.5-vl"])
def test_a_video(family, device, oracle_of):
    driver = Driver(oracle_of(family), device)
    driver.check("the <image> oak", [frames(4), frames(3)])


def test_an_image_is_embedded_as_transformers_would(oracle_of):
    oracle, image = oracle_of("llava"), noise(58, 25)
    driver = Driver(oracle, "cpu", is_embedding=True)
    (events,) = run(driver.worker, [replace(driver.request(TEXT, image, 0), logprobs=None)])
    inputs, _ = oracle.inputs(TEXT, [image])
    theirs = oracle.model.model(inputs_embeds=inputs[None]).last_hidden_state[0, -1]
    ours = torch.tensor(np.frombuffer(events[-1].states, np.float32))
    torch.testing.assert_close(ours, theirs / theirs.norm(), atol=1e-5, rtol=0)


def test_a_failure_of_the_tower_ends_only_the_requests_with_that_image(oracle_of, monkeypatch):
    driver = Driver(oracle_of("llava"), "cpu", chunked_prefill_size=200)
    images = [noise(58, 25, seed) for seed in (1, 1, 2)]
    requests = [driver.request(TEXT, image, 2) for image in images]
    tower = driver.worker.runner.model.tower
    encode = tower.encode

    def fail_on_the_first(span, updates):
        if span.digest == requests[0].spans[0].digest:
            raise torch.OutOfMemoryError
        return encode(span, updates)

    with monkeypatch.context() as patch:
        patch.setattr(tower, "encode", fail_on_the_first)
        results = run(driver.worker, requests)
    assert [events[-1].finish for events in results] == ["error", "error", "length"]
    driver.check(TEXT, images[1:])  # the cache has kept nothing of the failed one

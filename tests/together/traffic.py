"""Random requests that use a case's features, and their arrival at an engine."""

import json
from dataclasses import dataclass, field
from itertools import count

from sapwood.engine.inputs.job import Selection
from tests.engine.jobs import asked_in
from tests.text import samples
from tests.together.models import ADAPTERS
from tests.vision.pictures import data_url, noise

MAX_REQUEST_TOKENS = 448
IMAGE_TOKENS = 25

_LETTERS = "adko"
_LETTER_IDS = [samples.byte_fallback().token_to_id(each) for each in _LETTERS]
_ORDINARY_IDS = range(3, samples.byte_fallback().get_vocab_size())
_OBJECT = {
    "type": "object",
    "properties": {"is the oak old": {"type": "boolean"}, "kind": {"enum": ["oak", "ash"]}},
    "required": ["is the oak old", "kind"],
    "additionalProperties": False,
}
_GRAMMARS = [
    {"regex": "the tree: [a-z]{3,8}, and the (green|blue) leaves: [0-9]{1,3}"},
    {"regex": "([adko]{1,3} then ){2,9}森(林|木)"},
    {"regex": "[adko]{4,}"},
    {"json_schema": json.dumps(_OBJECT)},
]
_IMAGES = [noise(41, 38, seed) for seed in range(3)]


@dataclass
class Asked:
    """A request, and its replies once they have all come."""

    body: dict
    token_ids: list[int]  # of the whole prompt, with one for each image
    images: list
    is_aborted: bool = False
    job: object = None
    replies: list = field(default_factory=list)

    @property
    def num_positions(self):
        return len(self.token_ids) + len(self.images) * (IMAGE_TOKENS - 1)

    def standing_alone(self):
        """The same request, with no session to continue."""
        whole = {"input_ids": self.token_ids, "image_data": [*map(data_url, self.images)]}
        return self.body | whole | {"session_params": None, "priority": None}


class Traffic:
    def __init__(self, case, rng, vision):
        self.finished = []
        self._case, self._rng, self._vision = case, rng, vision
        self._numbers = count()
        # The first is long enough that attention shares it, and cuts it between threads.
        self._stems = [self._tokens(290), self._tokens(70)]

    def run_wave(self, core, step, size):
        """Requests arrive between steps. Returns them once all have finished."""
        rng, wave, doomed = self._rng, [], []
        while len(wave) < size or core.supervisor.num_unfinished:
            while len(wave) < size and rng.random() < 0.5:
                asked = self._draw()
                asked.job = core.prepare(*asked_in(asked.body))
                wave.append((asked, core.submit(asked.job)))
                doomed += [asked] if asked.is_aborted else []
            if doomed and rng.random() < 0.12:
                core.abort(Selection(doomed.pop(rng.randrange(len(doomed))).body["rid"]))
            if "preemption" in self._case and rng.random() < 0.02:
                core.pause_generation("retract")
                core.continue_generation()
            step()
        for asked, generation in wave:
            asked.replies = generation.results()
            self.finished.append(asked)
        return self.finished[-size:]

    def _uses(self, feature, chance=0.5):
        return feature in self._case and self._rng.random() < chance

    def _tokens(self, length):
        """Text of few letters repeats itself, which gives drafts something to find."""
        return self._rng.choices(self._rng.choice([_ORDINARY_IDS, _LETTER_IDS]), k=length)

    def _draw(self):
        rng = self._rng
        asked = self._repeat() or self._continuation() or self._fresh()
        asked.is_aborted = self._uses("aborts", 0.25)
        asked.body["rid"] = f"r{next(self._numbers):05}"
        if "sampling_params" in asked.body:
            return asked
        asked.body["sampling_params"] = self._sampling(MAX_REQUEST_TOKENS - asked.num_positions)
        if self._uses("adapters", 0.7):
            asked.body["lora_path"] = rng.choice(ADAPTERS)
        if self._uses("preemption", 0.2):
            asked.body["priority"] = rng.choice([-1, 1])
        if self._uses("logprobs", 0.6) or (self._case.is_rough and rng.random() < 0.3):
            asked.body |= {
                "return_logprob": True,
                "logprob_start_len": rng.choice([-1, -1, rng.randrange(asked.num_positions)]),
                "top_logprobs_num": rng.choice([0, 3]),
                "token_ids_logprob": rng.choice([None, [samples.EOS, _LETTER_IDS[0]]]),
            }
        return asked

    def _repeat(self):
        """An earlier request again, perhaps under another adapter: the cache holds all of it."""
        if not self.finished or self._rng.random() > 0.2:
            return None
        earlier = self._rng.choice(self.finished)
        body = earlier.body | ({"lora_path": None} if self._uses("adapters") else {})
        return Asked(body, earlier.token_ids, earlier.images)

    def _continuation(self):
        parents = [each for each in self.finished if each.num_positions < 340]
        if not parents or not self._uses("continuations"):
            return None
        parent, added = self._rng.choice(parents), self._tokens(self._rng.randint(1, 12))
        reply = self._rng.choice(parent.replies)
        session = {"id": "grove", "rid": parent.job.rid_of(reply.index)}
        body = {"input_ids": added, "session_params": session}
        return Asked(body, parent.token_ids + reply.token_ids + added, parent.images)

    def _fresh(self):
        rng, stem = self._rng, self._rng.choice(self._stems)
        token_ids = stem[: rng.choice([0, 64, len(stem), len(stem), rng.randrange(len(stem))])]
        token_ids += self._tokens(rng.randint(1, 12))
        images = rng.choices(_IMAGES, k=rng.randint(1, 2)) if self._uses("images", 0.6) else []
        for _ in images:
            token_ids.insert(rng.choice([0, 20, len(token_ids)]), self._vision.image_id)
        body = {"input_ids": token_ids, "image_data": [*map(data_url, images)]}
        if "continuations" in self._case:
            body["session_params"] = {"id": "grove"}
        return Asked(body, token_ids, images)

    def _sampling(self, room):
        rng = self._rng
        params = {
            "max_new_tokens": min(room, rng.choice([0, 1, 12, 30, 50, 50])),
            "temperature": rng.choice([0, 0, 0.7, 1.2]),
            "top_k": rng.choice([-1, -1, 5]),
            "top_p": rng.choice([1, 1, 0.8]),
            "min_p": rng.choice([0, 0, 0.1]),
            "sampling_seed": rng.getrandbits(62),
            "logit_bias": dict.fromkeys(_LETTER_IDS, 7.0) if rng.random() < 0.4 else {},
            "ignore_eos": True,
        }
        if self._uses("draft head", 0.6):
            # The noise, which a head shares, then decides most tokens. So a random one is right.
            params |= {"temperature": 6.0, "logit_bias": dict.fromkeys(_LETTER_IDS, 60.0)}
        if self._vision:  # in the prompt of a continuation, these would call for more images
            params["logit_bias"] |= {self._vision.image_id: -100.0, self._vision.video_id: -100.0}
        if self._uses("penalties"):
            params["frequency_penalty"] = rng.choice([0, 0.4])
            params["presence_penalty"] = rng.choice([0, -0.5, 0.8])
            params["repetition_penalty"] = rng.choice([0.8, 1.4])
        if self._uses("n", 0.3):
            params["n"] = rng.choice([2, 2, 3, 6])
        if self._uses("stops"):
            params["stop"] = ["".join(rng.choices(_LETTERS, k=rng.randint(2, 3))), "the"]
            params["stop_token_ids"] = rng.sample(_ORDINARY_IDS, 8)
            params["min_new_tokens"] = min(params["max_new_tokens"], rng.choice([0, 8]))
            params["logit_bias"][samples.EOS] = rng.choice([0.0, 3.0])
            params["ignore_eos"] = False
        if self._uses("grammar"):
            params |= rng.choice(_GRAMMARS) | {"ignore_eos": False}
        return params

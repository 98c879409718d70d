"""The judge: one request, alone, through transformers and PEFT, as the manual defines each field.

It has no cache, batch, draft or jump. It reads a reply's tokens in one pass and, at each position,
works out what it would have done there, which is the same as decoding until the first difference.
Where rounding could tip a choice, it accepts either side.
"""

import copy
import math
import struct
from hashlib import blake2b

import torch
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask

from sapwood.grammar.matchers import new_matcher
from sapwood.kernels.reference.sampling import POSITION_STRIDE, _gumbel
from sapwood.protocol.messages import ABORTED, LOGPROB_FLOOR
from tests.text import samples
from tests.together.traffic import IMAGE_TOKENS

TOLERANCE = 2e-3  # of a logprob, and between two scores that count as tied

_TOKENIZER = samples.wrapped(samples.byte_fallback())


class Naive:
    def __init__(self, case, model, asked, reply, grammar_tokenizer):
        self.errors = []  # of each logprob
        self._is_rough = case.is_rough
        self._asked, self._reply = asked, reply
        self._params = params = asked.body["sampling_params"]
        self._stop_ids = {*params.get("stop_token_ids", ())}
        self._stop_ids |= set() if params["ignore_eos"] else {samples.EOS}
        grammar = asked.job.prompts[0].request.grammar
        self._matcher = grammar and new_matcher(grammar_tokenizer, grammar)
        self._image_id = image_id = model.vision and model.vision.image_id
        self._prompt = [
            token
            for token in asked.token_ids
            for _ in range(IMAGE_TOKENS if token == image_id else 1)
        ]
        theirs = model.theirs(case.weight_scheme, asked.body.get("lora_path"))
        self._logits = self._forward(theirs, model.vision)

    def check(self):
        reply, finish = self._reply, None if self._params["max_new_tokens"] else ("length", None)
        assert reply.prompt_tokens == len(self._prompt)
        assert len(reply.logprobs) == len(reply.token_ids) * ("return_logprob" in self._asked.body)
        for index, token in enumerate(reply.token_ids):
            assert finish is None, f"it went on after {finish}"
            scores = self._scores(index)
            assert scores[token] > -math.inf, f"output {index} is forbidden"
            assert self._is_rough or self._may_draw(scores, index, token), f"output {index} differs"
            if reply.logprobs:
                self._check_entry(reply.logprobs[index], scores, token)
            finish = self._finish(reply.token_ids[: index + 1])
        if is_cut := reply.finish in ABORTED:
            assert self._asked.is_aborted and reply.status_code is None, reply.error
        else:
            assert (reply.finish, reply.matched) == finish
            assert reply.text == self._text(finish[1])
        start = self._asked.body.get("logprob_start_len", -1)
        scored = range(start + 1, len(self._prompt)) if start >= 0 else ()
        for position, entry in zip(scored, reply.prompt_logprobs, strict=not is_cut):
            self._check_entry(entry, self._logits[position - 1], self._prompt[position])

    @torch.inference_mode()
    def _forward(self, theirs, vision):
        token_ids = torch.tensor(self._prompt + self._reply.token_ids)
        if vision is None:  # some models look a token up in every layer
            return theirs(input_ids=token_ids[None], use_cache=False).logits[0]
        inputs, positions = theirs.get_input_embeddings()(token_ids), None
        if self._asked.images:
            vision = copy.copy(vision)
            vision.model = theirs.get_base_model() if hasattr(theirs, "peft_config") else theirs
            inputs[token_ids == self._image_id] = torch.cat(
                [*vision.features(self._asked.images, None)]
            )
            positions = vision.positions(self._asked.token_ids + self._reply.token_ids)
        return theirs(inputs_embeds=inputs[None], position_ids=positions, use_cache=False).logits[0]

    def _scores(self, index):
        params, output = self._params, self._reply.token_ids[:index]
        scores = self._logits[len(self._prompt) + index - 1].clone()
        uses = torch.bincount(torch.tensor(output, dtype=torch.long), minlength=len(scores))
        scores -= params.get("frequency_penalty", 0) * uses
        scores -= params.get("presence_penalty", 0) * (uses > 0)
        seen = sorted({*self._prompt, *output} - {self._image_id})
        scores[seen] /= params.get("repetition_penalty", 1) ** scores[seen].sign()
        for token, bias in params["logit_bias"].items():
            scores[token] += bias
        scores[~self._allowed(index, len(scores))] = -math.inf
        return scores / (params["temperature"] or 1)

    def _allowed(self, index, size):
        may_stop, allowed = index >= self._params.get("min_new_tokens", 0), torch.ones(size) > 0
        if self._matcher:
            fill_next_token_bitmask(self._matcher, words := allocate_token_bitmask(1, size))
            token_ids = torch.arange(size)
            allowed = torch.from_numpy(words[0])[token_ids // 32] >> token_ids % 32 & 1 > 0
            may_stop &= self._matcher.is_accepting()
        with_stops = allowed.index_fill(0, torch.tensor([*self._stop_ids]).long(), may_stop)
        return with_stops if with_stops.any() else allowed

    def _may_draw(self, scores, index, token):
        if not self._params["temperature"]:
            return scores[token] >= scores.max() - TOLERANCE
        key = struct.pack("<qq", self._params["sampling_seed"], self._reply.index)
        low, high = torch.frombuffer(
            bytearray(blake2b(key, digest_size=8).digest()), dtype=torch.int32
        )
        position = torch.tensor(len(self._prompt) + index, dtype=torch.int32)
        noisy = scores + _gumbel(low, high + position * POSITION_STRIDE, len(scores))
        rivals = noisy[self._kept(scores, -TOLERANCE)]
        return self._kept(scores, TOLERANCE)[token] and (rivals <= noisy[token] + TOLERANCE).all()

    def _kept(self, scores, lift):
        """Whether each token would pass the filters, if its own score were that much higher."""
        params = self._params
        is_ahead = (scores[None] > scores[:, None] + lift).fill_diagonal_(False).float()
        kept = scores + lift >= scores.max() + math.log(params["min_p"] or math.ulp(0))
        if params["top_k"] > 0:
            kept &= is_ahead.sum(1) < params["top_k"]
        if params["top_p"] < 1:
            kept &= is_ahead @ scores.softmax(0) <= params["top_p"] + lift
        return kept

    def _finish(self, output):
        """(reason, what matched), if the last of these tokens ends the reply."""
        token, matcher = output[-1], self._matcher
        text = self._decode(output)
        found = [each for each in self._params.get("stop", ()) if each in text]
        if found:
            return "stop", min(found, key=text.index)
        if token in self._stop_ids and (not matcher or matcher.is_accepting()):
            return "stop", token
        if matcher:
            assert matcher.consume_token(token)
            if matcher.is_stopped():
                return "stop", None
        return ("length", None) if len(output) == self._params["max_new_tokens"] else None

    def _text(self, matched):
        output = self._reply.token_ids
        text = self._decode(output[:-1] if isinstance(matched, int) else output)
        return text.partition(matched)[0] if isinstance(matched, str) else text

    @staticmethod
    def _decode(token_ids):
        return _TOKENIZER.join_bytes(token_ids, skip_special_tokens=True).decode(errors="replace")

    def _check_entry(self, entry, scores, token):
        body, logprobs = self._asked.body, scores.log_softmax(0).clamp(min=LOGPROB_FLOOR)
        best = logprobs.topk(body["top_logprobs_num"]).values
        expected = torch.cat(
            [logprobs[[token, *entry.top_ids, *(body["token_ids_logprob"] or ())]], best]
        )
        got = [entry.logprob, *entry.top_logprobs, *entry.asked_logprobs, *entry.top_logprobs]
        self.errors.append(error := (torch.tensor(got) - expected).abs().max().item())
        assert self._is_rough or error < TOLERANCE, f"a logprob of token {token} is off by {error}"

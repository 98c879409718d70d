"""A conversation's job, and its deltas read as the parts of each turn, in no API's shape."""

from collections import defaultdict

from sapwood.engine.inputs.job import Job
from sapwood.engine.outputs.delta import Delta
from sapwood.protocol.json import Json
from sapwood.server.common.generating import check_outcome, token_name
from sapwood.text.parts import Part
from sapwood.text.tokenizer import Tokenizer
from sapwood.text.turn import TurnFormat, TurnReader


class Answer:
    def __init__(self, job: Job, layout: TurnFormat, tokenizer: Tokenizer, model: str) -> None:
        self.job, self.layout, self.tokenizer = job, layout, tokenizer
        self.model = model  # the name of what answers
        self._readers: dict[int, TurnReader] = defaultdict(lambda: TurnReader(layout, tokenizer))

    def parts(self, delta: Delta) -> list[Part]:
        """What the delta adds to its choice's turn. Give each once."""
        check_outcome(delta)
        return self._readers[delta.index].add(delta.text, delta.token_ids, delta.finish)

    def ends_in_calls(self, last: Delta) -> bool:
        return last.finish == "stop" and self._readers[last.index].has_called

    @property
    def num_reasoning_tokens(self) -> int:
        return sum(reader.num_reasoning_tokens for reader in self._readers.values())

    def logprobs(self, delta: Delta) -> list[Json]:
        """An entry for each of the delta's tokens, those of markup and reasoning too."""
        return [
            {
                **self._entry(token_id, score.logprob),
                "top_logprobs": list(map(self._entry, score.top_ids, score.top_logprobs)),
                **({"forced": True} if score.is_forced else {}),
            }
            for token_id, score in zip(delta.token_ids, delta.logprobs, strict=True)
        ]

    def _entry(self, token_id: int, logprob: float) -> Json:
        """A special token that the text skips has no bytes, so that the bytes join to the text."""
        skips_special = self.job.prompts[0].params.skips_special_tokens
        spelling = self.tokenizer.join_bytes([token_id], skip_special_tokens=skips_special)
        name = token_name(self.tokenizer, token_id)
        return {"token": name, "logprob": logprob, "bytes": list(spelling)}

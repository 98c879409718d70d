"""A chat job's outcome: as the parts of each turn, and in OpenAI's shapes."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from sapwood.engine.core import Core
from sapwood.engine.inputs.job import Job
from sapwood.engine.outputs.delta import Delta
from sapwood.protocol.json import Json
from sapwood.server.http.body import Body
from sapwood.server.openai.replies import OpenAIReplies, end_of
from sapwood.text.parts import Arguments, CallStart, End, Message, Part, Reasoning, Text
from sapwood.text.turn import TurnFormat, TurnReader


class ChatReplies(OpenAIReplies):
    """Give each delta once, to one of `parts`, `events` and `whole`."""

    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def __init__(self, core: Core, job: Job, body: Body, rid: object, layout: TurnFormat) -> None:
        super().__init__(core, job, body, rid)
        self.layout = layout
        self._is_plain &= layout.is_plain
        self._readers: dict[int, TurnReader] = defaultdict(
            lambda: TurnReader(layout, self._tokenizer)
        )

    def parts(self, delta: Delta) -> list[Part]:
        """What the delta adds to its choice's turn. The last delta's end with an `End`."""
        self._latest[delta.index] = delta
        return self._readers[delta.index].add(delta.text, delta.token_ids, end_of(delta))

    def _num_reasoning_tokens(self) -> int:
        return sum(reader.num_reasoning_tokens for reader in self._readers.values())

    def _opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def _contents(self, delta: Delta, is_first: bool) -> tuple[list[Json], End | None]:
        parts = self.parts(delta)
        end = parts[-1] if parts and isinstance(parts[-1], End) else None
        if not self.job.stream:
            contents: list[Json] = [{"message": _message(Message.of(parts))}]
        else:
            changes = list(_changes(parts))
            if not changes and (end or self._has_logprobs):
                changes = [{"content": ""}]
            contents = [{"delta": change, "logprobs": None} for change in changes]
        if contents:
            logprobs = {"content": self.logprobs(delta)} if self._has_logprobs else None
            contents[-1]["logprobs"] = logprobs
        return contents, end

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
        skips_special = self.job.prompts[0].params.skip_special_tokens
        spelling = self._tokenizer.join_bytes([token_id], skip_special_tokens=skips_special)
        return {"token": self._token_name(token_id), "logprob": logprob, "bytes": list(spelling)}


def _message(message: Message) -> Json:
    calls = [_call(call.id, call.name, call.arguments) for call in message.calls]
    return {
        "role": "assistant",
        "content": message.text or (None if calls else ""),
        "reasoning_content": message.reasoning or None,
        "tool_calls": calls or None,
    }


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _changes(parts: list[Part]) -> Iterator[Json]:
    """One for each event. Many clients read only one kind of change from an event."""

    def kind(part: Part) -> object:
        return part.index if isinstance(part, CallStart | Arguments) else type(part)

    for _, group in groupby(parts, kind):
        run = list(group)
        text = "".join(p.text for p in run if isinstance(p, Reasoning | Text | Arguments))
        match run[0]:
            case Reasoning():
                yield {"reasoning_content": text}
            case Text():
                yield {"content": text}
            case CallStart(index, call_id, name):
                yield {"tool_calls": [{"index": index, **_call(call_id, name, text)}]}
            case Arguments(index):
                yield {"tool_calls": [{"index": index, "function": {"arguments": text}}]}

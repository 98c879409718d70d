"""A call to generate, checked and tokenized: nothing in it can be refused any more."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from sapwood.engine.inputs.context import Context, TokenIds
from sapwood.engine.inputs.sessions import Turn
from sapwood.grammar.constraint import Constraint
from sapwood.protocol.adapters import Adapter
from sapwood.protocol.messages import Vocabulary
from sapwood.protocol.request import Array, LogprobOptions, Request, Sampling
from sapwood.text.stops import Stops

MAX_PRIORITY = 2**62
BACKGROUND = -MAX_PRIORITY - 1  # a priority below any that a request can ask for


@dataclass(frozen=True)
class Dialect:
    """How an API that is translated to the native request differs from it."""

    # Native field -> the name that errors give it. Sampling parameters go by their bare names.
    names: Mapping[str, str] = field(default_factory=dict)
    raw_logprobs: bool = False  # score the output before penalties, bias and temperature
    allows_empty_prompt: bool = False  # only ever with max_new_tokens = 0
    is_trusted: bool = False  # the caller spends its own memory, so a batch may be of any size
    pools: bool = False  # it asks for embeddings or scores, and so of a model that gives them
    preamble: str = ""  # see `Constraint` for these two
    begun: str = ""


NATIVE = Dialect(allows_empty_prompt=True)


@dataclass(frozen=True, slots=True)
class Params:
    """A request's `sampling_params`."""

    n: int
    max_new_tokens: int | None  # None: as many as fit
    min_new_tokens: int
    sampling: Sampling  # its seed is filled in when a sample is submitted
    seed: int | None
    stop_token_ids: frozenset[int]  # EOS ids included
    stops: Stops | None
    no_stop_trim: bool
    skip_special_tokens: bool
    stream_interval: int
    constraint: Constraint | None
    custom_params: str | None  # as JSON


@dataclass(frozen=True, slots=True)
class Prompt:
    """One item of a batch."""

    rid: str
    tenant: str
    context: Context
    params: Params
    max_new_tokens: int  # these two fit beside this prompt, unlike those in `params`
    min_new_tokens: int
    logprobs: LogprobOptions | None
    logprob_start: int  # the first position that a reply lists; len(token_ids) for none
    cache_salt: str
    adapter: Adapter | None = None  # which stays loaded for as long as this holds it
    priority: int = 0
    grammar: str = ""
    processor: str = ""
    wants_states: bool = False
    turns: tuple[Turn, ...] = ()  # in a session, one for each of its samples
    lost_turn: str | None = None  # why it cannot continue its session, and is aborted instead

    @property
    def rids(self) -> list[str]:
        return [self.rid_of(sample) for sample in range(self.params.n)]

    def rid_of(self, sample: int) -> str:
        return self.rid if self.params.n == 1 else f"{self.rid}_{sample}"

    @property
    def token_ids(self) -> TokenIds:
        return self.context.token_ids

    def requests(self, ids: Iterator[int], seed: int) -> list[Request]:
        """One for each sample."""
        context, params = self.context, self.params
        token_bytes = context.token_ids.tobytes()
        positions = None if context.rope_positions is None else Array.of(context.rope_positions)
        return [
            Request(
                id=next(ids),
                prompt=token_bytes,
                max_new_tokens=self.max_new_tokens,
                min_new_tokens=self.min_new_tokens,
                stop_token_ids=params.stop_token_ids,
                sampling=replace(params.sampling, seed=seed, sample_index=sample),
                logprobs=self.logprobs,
                cache_salt=self.cache_salt,
                adapter=self.adapter.id if self.adapter else 0,
                priority=self.priority,
                spans=context.spans,
                rope_positions=positions,
                grammar=self.grammar,
                processor=self.processor,
                custom_params=params.custom_params or "{}",
                wants_states=self.wants_states,
            )
            for sample in range(params.n)
        ]


@dataclass(frozen=True, slots=True)
class Job:
    """Sample j of prompt i is choice i * n + j."""

    prompts: list[Prompt]
    n: int
    is_batch: bool  # several choices, or a list of one prompt: the native reply is a list
    stream: bool
    text_in_logprobs: bool
    log_metrics: bool = True
    vocabulary: Vocabulary | None = None  # if a prompt has a grammar
    rid: str | None = None  # if one was given for the whole batch

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.n

    def prompt_of(self, index: int) -> Prompt:
        return self.prompts[index // self.n]

    def rid_of(self, index: int) -> str:
        return self.prompt_of(index).rid_of(index % self.n)


@dataclass(frozen=True)
class Selection:
    """Which choices an abort is for. By default, all."""

    rid: str | None = None  # of a choice, of its prompt, or of its whole batch
    is_prefix: bool = False
    tenant: str | None = None

    def has(self, job: Job, index: int) -> bool:
        prompt = job.prompt_of(index)
        if self.tenant not in (None, prompt.tenant):
            return False
        if self.rid is not None and self.is_prefix:
            return job.rid_of(index).startswith(self.rid)
        return self.rid in (None, job.rid_of(index), prompt.rid) or self.rid == job.rid


EVERYTHING = Selection()

"""A call to generate, checked and tokenized: nothing in it can be refused any more."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from sapwood.engine.inputs.generate_input import MAX_PRIORITY
from sapwood.engine.inputs.params import SamplingParams
from sapwood.engine.inputs.sessions import SessionTurn
from sapwood.engine.inputs.token_ids import TokenIds
from sapwood.protocol.adapters import Adapter
from sapwood.protocol.messages import Vocabulary
from sapwood.protocol.request import Request, Retention
from sapwood.protocol.tenants import ANONYMOUS
from sapwood.text.stops import Stops

BACKGROUND = -MAX_PRIORITY - 1  # a priority below any that a request can ask for


class JobOptions(Struct, frozen=True, kw_only=True):
    """What holds for every prompt of a job."""

    tenant: str = ANONYMOUS
    stream: bool = False
    retention: Retention = Retention()
    add_special_tokens: bool = True
    text_in_logprobs: bool = False
    raw_logprobs: bool = False  # score the output before penalties, bias and temperature
    log_metrics: bool = True
    allows_empty_prompt: bool = False  # only ever with max_new_tokens = 0
    fits_new_tokens: bool = False  # a limit beyond the context means as many as fit
    is_trusted: bool = False  # the caller spends its own memory, so a batch may be of any size
    pools: bool = False  # it asks for embeddings or scores, and so of a model that gives them


class Prompt(Struct, kw_only=True):
    """One item of a batch: what the worker is asked, and what only the engine needs to know."""

    request: Request  # each sample is a copy, with an id and a seed
    params: SamplingParams  # with the server's defaults filled in
    stops: Stops | None
    token_ids: TokenIds
    rid: str
    batch_rid: str | None
    logprob_start: int  # the first position that a reply lists; len(token_ids) for none
    adapter: Adapter | None  # which stays loaded for as long as this holds it
    turns: tuple[SessionTurn, ...] = ()  # in a session, one for each of its samples
    lost_turn: str | None = None  # why it cannot continue its session, and is aborted instead

    @property
    def n(self) -> int:
        return self.params.n or 1

    def rid_of(self, sample: int) -> str:
        return self.rid if self.n == 1 else f"{self.rid}_{sample}"

    def samples(self, ids: Iterator[int], call: int, seed: int) -> list[Request]:
        samplings = (
            replace(self.request.sampling, seed=seed, sample_index=j) for j in range(self.n)
        )
        return [replace(self.request, id=next(ids), call=call, sampling=each) for each in samplings]


@dataclass(frozen=True, slots=True)
class Job:
    """Sample j of prompt i is choice i * n + j."""

    prompts: list[Prompt]
    n: int
    is_batch: bool  # several choices, or a list of one prompt: the native reply is a list
    options: JobOptions
    vocabulary: Vocabulary | None = None  # if a prompt has a grammar

    @property
    def stream(self) -> bool:
        return self.options.stream

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.n

    def queue_as(self, client: str) -> None:
        """That one gets the fair share, in place of the tenant. All else stays the tenant's."""
        for prompt in self.prompts:
            prompt.request = replace(prompt.request, tenant=client)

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
        if self.tenant not in (None, job.options.tenant):
            return False
        if self.rid is not None and self.is_prefix:
            return job.rid_of(index).startswith(self.rid)
        prompt = job.prompt_of(index)
        return self.rid in (None, job.rid_of(index), prompt.rid, prompt.batch_rid)


EVERYTHING = Selection()

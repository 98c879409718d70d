"""What the engine and its worker say to each other."""

from typing import Any, Literal

from msgspec import Struct

from sapwood.protocol.recipe import Recipe
from sapwood.protocol.request import Request

# "complete": nothing can follow in its grammar. "refused" is the request's fault, "error" ours.
FinishReason = Literal["stop", "complete", "length", "abort", "refused", "error"]
ABORTED = ("abort", "refused", "error")  # the reasons that leave an output cut short
Task = Literal["generate", "embed", "classify"]


class TokenLogprobs(Struct, array_like=True):
    """One position's logprobs. All are finite: an impossible token gets `LOGPROB_FLOOR`."""

    logprob: float  # of the token that stands there
    top_ids: list[int]  # best first
    top_logprobs: list[float]
    asked_logprobs: list[float]  # of `LogprobOptions.token_ids`, in that order
    is_forced: bool = False  # the grammar allowed no other token here


LOGPROB_FLOOR = -9999.0


class Event(Struct, array_like=True, omit_defaults=True, gc=False):
    """What one step did for one request. Its last event, and only that, has `finish`."""

    request_id: int
    token_ids: list[int]  # none, one or several; under "stop" the last is the stop token
    num_cached: int  # prompt tokens that came from the cache when the request first ran
    finish: FinishReason | None = None
    logprobs: list[TokenLogprobs] | None = None  # one per entry of `token_ids`
    # The next scored prompt tokens. All have arrived by the event with the first new token.
    prompt_logprobs: list[TokenLogprobs] | None = None
    num_preemptions: int = 0
    error: str | None = None
    # float32 rows: the next positions' final states, or the one result of a model that pools.
    states: bytes = b""
    num_jumped: int = 0  # the last of `token_ids`, which a grammar forced and nothing sampled
    is_drafted: bool = False  # whether its sample came from an accepted draft, at no step's cost
    # With its first sample: prompt tokens past `num_cached` that the cache had too, but without a
    # state or a window to resume from.
    num_unresumed: int = 0


class WorkerInfo(Struct):
    """What the worker found and chose as it started."""

    architecture: str
    model_type: str
    vocab_size: int
    eos_token_ids: list[int]  # from config.json and generation_config.json
    generation_config: dict[str, Any]
    context_length: int
    max_total_tokens: int  # of one sequence that has the whole pool
    max_request_tokens: int  # prompt + output: the smaller of the two above
    max_running_requests: int
    device: str  # "cpu" or "cuda:0"
    device_name: str
    dtype: str
    attention_backend: str
    sampling_backend: str
    cuda_graphs: bool
    overlap: bool
    hidden_size: int = 0
    needs_token_ids: bool = False  # whether embeddings alone cannot stand for a prompt
    task: Task = "generate"
    is_encoder: bool = False  # and so has no KV cache
    labels: list[str] = []  # of a classifier's scores
    logit_processors: list[str] = []
    recipe: Recipe = Recipe()
    max_host_tokens: int = 0  # of the host tier
    weights_stamp: str = ""  # of their files, if the model is a folder
    num_parameters: int = 0
    memory_bytes: int = 0  # of a rank's weights, working memory and pool
    quantization: str = ""  # its name, unless the weights are plain
    block_types: list[str] = []  # of a quantised GGUF file, the commonest first
    keeps_blocks: bool = False  # whether kernels read those, rather than plain matrices

    @property
    def max_cached_tokens(self) -> int:
        """That this replica alone may have."""
        return self.max_total_tokens + self.max_host_tokens

    draft_head: str | None = None  # its kind, if one runs


class Load(Struct):
    """The scheduler's state. The three token counts are whole pages, and add up to the pool."""

    num_running: int
    num_waiting: int
    used_tokens: int  # held by running requests
    cached_tokens: int  # held by the cache alone, so evictable
    free_tokens: int
    num_steps: int
    num_encoded_spans: int = 0  # images and frames that the tower has worked on
    host_tokens: int = 0  # for which the host tier's entries would have room
    # Prompt tokens that each lower tier has spared requests, since the worker started.
    host_hit_tokens: int = 0
    disk_hit_tokens: int = 0
    remote_hit_tokens: int = 0
    num_store_failures: int = 0
    num_head_tokens_tried: int = 0  # that a draft head drafted, up to each draft's first miss
    num_head_tokens_accepted: int = 0


class Profile(Struct):
    """Where the device's time went, from its first kernel to its last."""

    span_s: float
    busy_s: float
    kernels: list[tuple[str, int, float]]  # name, launches, seconds; longest first


# From the engine. The first message on a channel is the `ModelSettings`.


class Submit(Struct, tag=True):
    requests: list[Request]


class Vocabulary(Struct, tag=True):
    """What grammars need to know of the tokenizer. Sent before the first request that has one."""

    tokenizer_json: str
    size: int  # the model's
    eos_ids: list[int]


class Abort(Struct, tag=True):
    """Each unfinished request gets a last event, "abort". Other ids are passed over."""

    request_ids: list[int]


class Call(Struct, tag=True):
    """Gets one `Reply`, in the order asked, between two steps."""

    method: str  # one of those that `worker.serve` lists
    arguments: tuple[Any, ...] = ()


Command = Submit | Vocabulary | Abort | Call


# From the worker. The first message is `Ready` or `Failed`.


class Ready(Struct, tag=True):
    info: WorkerInfo


class Failed(Struct, tag=True):
    """The worker cannot start or go on, and exits."""

    message: str


class Events(Struct, tag=True):
    events: list[Event]


class Reply(Struct, tag=True):
    value: Any = None  # arrives as plain data: `msgspec.convert` restores its type
    error: str | None = None


Report = Ready | Failed | Events | Reply


# From the other ranks of a group.

LOST_RANK = 75  # the exit status of a rank that only follows another's end


class Joined(Struct, tag=True):
    """The group serves. Rank 0 tells the others, and each tells the process that started it."""

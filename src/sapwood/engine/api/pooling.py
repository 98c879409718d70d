"""Jobs for a model that embeds or classifies: each prompt is read, and gives one vector."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Annotated, Any, TypedDict

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from sapwood.engine.api.bodies import EncodeBody
from sapwood.engine.api.recipe import Framed, RecipeReader
from sapwood.engine.api.score import next_token_fields, next_token_logprobs
from sapwood.engine.core import Core
from sapwood.engine.inputs.checks import MAX_TOTAL_PROMPT_TOKENS
from sapwood.engine.inputs.generate_input import (
    MAX_PROMPT_CHARACTERS,
    AdapterName,
    CutSide,
    Inputs,
    KeptTokens,
    ModelName,
    Priority,
    PromptName,
    PromptText,
    Rid,
    Salt,
    inputs_of,
    listed,
)
from sapwood.engine.inputs.job import Job, JobOptions
from sapwood.engine.outputs.delta import Delta
from sapwood.protocol.errors import RequestError, WorkerError, renamed
from sapwood.protocol.json import Json
from sapwood.protocol.messages import WorkerInfo
from sapwood.protocol.recipe import Similarity
from sapwood.protocol.schema import Positive, doc
from sapwood.protocol.tenants import ANONYMOUS

MAX_DOCUMENTS = 16_384
_FIRST_PART, _LARGEST_PART = 64, 1024  # in prompts
MAX_INSTRUCTION_CHARACTERS = 1 << 13

Floats = NDArray[np.float32]
_Kept = Annotated[int, doc("Cuts each to so many, and then to what fits.", ge=1, le=1 << 30)]

# The documents' vectors and the query's -> their scores
_SIMILARITIES: dict[Similarity, Callable[[Floats, Floats], Floats]] = {
    "cosine": lambda documents, query: unit(documents) @ unit(query),
    "dot": lambda documents, query: documents @ query,
    "euclidean": lambda documents, query: -np.linalg.norm(documents - query, axis=1),
    "manhattan": lambda documents, query: -np.abs(documents - query).sum(1),
}
_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda scores: scores,
    "Tanh": np.tanh,
    "Sigmoid": lambda scores: np.exp(-np.logaddexp(0, -scores)),
}


class PoolingBody(EncodeBody, kw_only=True):
    """Give text, input_ids or input_embeds: one prompt, or a list of them for a batch."""

    prompt_name: PromptName | None = None
    truncate_prompt_tokens: KeptTokens | None = None
    truncation_side: CutSide | None = None

    def job(self, core: Core, *, tenant: str = ANONYMOUS, is_trusted: bool = False) -> Job:
        options = self.options(tenant=tenant, is_trusted=is_trusted, pools=True)
        return pooling_job(core, inputs_of(self, is_trusted=is_trusted), options, self.prompt_name)

    def jobs(self, core: Core) -> Iterator[Job]:
        """A trusted caller's batch in growing parts, so that each runs while the next is read."""
        inputs, options = (
            inputs_of(self, is_trusted=True),
            self.options(is_trusted=True, pools=True),
        )
        if not isinstance(inputs, list) or len(inputs) <= _FIRST_PART:
            yield pooling_job(core, inputs, options, self.prompt_name)
            return
        first = 0
        while part := inputs[first : first + min(_FIRST_PART + first, _LARGEST_PART)]:
            try:
                job = pooling_job(core, part, options, self.prompt_name)
            except RequestError:
                self.job(core, is_trusted=True)  # which names the item by its place in the whole
                raise
            yield job
            first += len(part)


class RerankBody(Struct, kw_only=True):
    query: Annotated[str, Meta(min_length=1, max_length=MAX_PROMPT_CHARACTERS)]
    documents: Annotated[list[PromptText], Meta(min_length=1, max_length=MAX_DOCUMENTS)]
    top_n: Positive | None = None
    return_documents: bool = True
    instruction: (
        Annotated[
            str,
            doc(
                "In place of the model's prompt for queries.", max_length=MAX_INSTRUCTION_CHARACTERS
            ),
        ]
        | None
    ) = None
    max_tokens_per_doc: _Kept | None = None
    max_tokens_per_query: _Kept | None = None
    truncate_prompt_tokens: KeptTokens | None = None
    truncation_side: CutSide | None = None
    model: ModelName | None = None
    rid: Rid | None = None
    cache_salt: Salt | None = None
    priority: Priority | None = None
    lora_path: AdapterName | None = None


class EncodeReply(TypedDict):
    embedding: list[float]
    meta_info: Json


class Ranked(TypedDict):
    score: float
    document: str | None
    index: int
    meta_info: Json


def pooling_job(
    core: Core, given: Inputs, options: JobOptions, prompt_name: str | None = None
) -> Job:
    """`core.prepare`, with texts read as the checkpoint says. Token ids stay as they are."""
    recipe, inputs = core.info.recipe, listed(given)
    texts = [each.text for each in inputs if each.text is not None]
    kept, side = inputs[0].truncate_prompt_tokens, inputs[0].truncation_side
    is_read = texts and options.add_special_tokens and core.info.task != "generate"
    if prompt_name is not None and prompt_name not in recipe.prompts:
        names = ", ".join(recipe.prompts) or "none, so leave it out"
        raise RequestError("prompt_name", f"is not one of the model's prompts, which are {names}")
    if prompt_name is not None and not is_read:
        raise RequestError("prompt_name", "goes only with texts and their special tokens")
    if not is_read or (recipe.uses_template is None and not kept):
        return core.prepare(given, options)
    prompt = recipe.prompt if prompt_name is None else recipe.prompts[prompt_name]
    prompts = RecipeReader(core, "text", kept, side).texts(texts, prompt)
    for each, framed in zip(inputs, _gathered(prompts, "text", options), strict=True):
        each.text, each.input_ids, each.truncate_prompt_tokens = None, framed.token_ids, 0
        each.pooled_start = framed.pooled_start
    with renamed({"input_ids": "text"}):
        return core.prepare(given, options)


def unit(vectors: Floats) -> Floats:
    units: Floats = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)
    return units


def vector_of(result: Delta) -> NDArray[np.float32]:
    """Raises WorkerError if the choice did not get that far."""
    if not result.states:
        raise WorkerError(result.error)
    return np.frombuffer(result.states, np.float32)


def encoded(job: Job, results: Iterable[Delta]) -> EncodeReply | list[EncodeReply]:
    """The reply of /encode and /classify. Each result is taken as it comes, in any order."""
    replies: dict[int, EncodeReply] = {
        each.index: {"embedding": vector_of(each).tolist(), "meta_info": _meta_info(job, each)}
        for each in results
    }
    return [replies[index] for index in range(len(replies))] if job.is_batch else replies[0]


def joined(parts: list[Any]) -> Any:
    """The replies of `PoolingBody.jobs` as one."""
    return parts[0] if len(parts) == 1 else [*chain.from_iterable(parts)]


class Reranking:
    """An embedder compares the documents' vectors with the query's. Any other model reads each
    with the query: a classifier scores the pair, and a model that generates answers yes or no."""

    def __init__(
        self, core: Core, body: RerankBody, tenant: str, *, is_trusted: bool = False
    ) -> None:
        self._body, self._task, self._recipe = body, core.info.task, core.info.recipe
        _check_ranks(core.info)
        if len(body.query) * len(body.documents) > 1 << 28:
            raise RequestError("documents", "are too many for so long a query: split them")
        pools = self._task != "generate"
        options = JobOptions(tenant=tenant, is_trusted=is_trusted, pools=pools, raw_logprobs=True)
        prompts = _gathered(self._prompts(core), "documents", options)
        fields: dict[str, Any] = {
            "input_ids": [each.token_ids for each in prompts],
            "second_start": [each.second_start for each in prompts],
            "pooled_start": [each.pooled_start for each in prompts],
            "truncate_prompt_tokens": 0,
            "lora_path": core.adapters.named_in(body.model, body.lora_path),
        }
        if not pools:
            fields |= next_token_fields(list(self._recipe.answer_ids))
        with renamed({"input_ids": "documents"}):
            self.job = core.prepare(inputs_of(body, is_trusted=is_trusted, **fields), options)

    def _prompts(self, core: Core) -> Iterable[Framed]:
        body, recipe = self._body, self._recipe
        is_cut = body.max_tokens_per_doc or body.max_tokens_per_query
        kept = body.truncate_prompt_tokens or (-1 if is_cut else None)
        of_query, reader = (
            RecipeReader(core, field, kept, body.truncation_side)
            for field in ("query", "documents")
        )
        (query,) = of_query.starts([body.query], body.max_tokens_per_query)
        documents = reader.starts(body.documents, body.max_tokens_per_doc)
        if self._task != "embed":
            return reader.pairs(query, documents, body.instruction or recipe.prompt)
        asked = list(of_query.texts([query], body.instruction or recipe.prompts.get("query", "")))
        return chain(reader.texts(documents, recipe.prompts.get("document", "")), asked)

    def whole(self, results: list[Delta]) -> list[Ranked]:
        read = next_token_logprobs if self._task == "generate" else vector_of
        vectors = np.array([read(result) for result in results], np.float32)
        if self._task == "embed":
            scores = _SIMILARITIES[self._recipe.similarity](vectors[:-1], vectors[-1])
        else:  # of two labels or answers, the second means relevant
            scores = vectors[:, -1] - vectors[:, :-1].sum(1)
        shown = _ACTIVATIONS[self._recipe.score_activation](scores)  # which may round to ties
        return [
            {
                "score": float(shown[index]),
                "document": self._body.documents[index] if self._body.return_documents else None,
                "index": index,
                "meta_info": _meta_info(self.job, results[index]),
            }
            for index in np.argsort(-scores, kind="stable")[: self._body.top_n].tolist()
        ]


def _check_ranks(info: WorkerInfo) -> None:
    if info.task == "generate" and not info.recipe.answer_ids:
        raise RequestError("model", "generates text: start it with --is-embedding to embed")
    if len(info.recipe.answer_ids) == 1:
        raise RequestError("model", "has no token for no in its LogitScore: use /v1/score")
    if len(info.labels) > 2:
        raise RequestError("model", "has over two labels, so no one score ranks: use /classify")


def _gathered(prompts: Iterable[Framed], field: str, options: JobOptions) -> list[Framed]:
    """With their ids in arrays, which take far less memory."""
    gathered, num_tokens = [], 0
    for each in prompts:
        gathered.append(each._replace(token_ids=np.array(each.token_ids, np.int32)))
        num_tokens += len(each.token_ids)
        if num_tokens > MAX_TOTAL_PROMPT_TOKENS and not options.is_trusted:
            raise RequestError(field, f"has over {MAX_TOTAL_PROMPT_TOKENS} tokens in all: split it")
    return gathered


def _meta_info(job: Job, result: Delta) -> dict[str, Any]:
    return {
        "id": job.rid_of(result.index),
        "prompt_tokens": result.prompt_tokens,
        "cached_tokens": result.cached_tokens,
        "finish_reason": {"type": "length", "length": 0},
        "e2e_latency": result.latency_s,
    }

"""/v1/score."""

import asyncio

from fastapi import APIRouter, Request, Response

from sapwood.engine.api.score import SCORE_FIELDS, Scoring
from sapwood.engine.core import Core
from sapwood.server.common.unknown import warn_of_unknown
from sapwood.server.http.body import read_body
from sapwood.server.http.description import described
from sapwood.server.http.guard import caller_of
from sapwood.server.http.responses import json_response, results_of
from sapwood.server.openai import shapes
from sapwood.server.openai.fields import model_name


def routes(core: Core) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/score")
    @described(
        "Gives, for each item, the probability of each label as the token after query and item.",
        body={
            "query!": (str, [int]),
            "items!": (str, [str], [[int]]),
            "label_token_ids!": [int],
            **dict.fromkeys(("apply_softmax", "item_first"), bool),
            **dict.fromkeys(("model", "cache_salt", "lora_path"), str),
        },
        example={"query": "A tree: ", "items": ["oak", "owl"], "label_token_ids": [5, 6]},
        reply={"object!": "scoring", "model!": str, "scores!": [[float]], "usage!": shapes.USAGE},
    )
    async def score(request: Request) -> Response:
        body = await read_body(request)
        warn_of_unknown(body, SCORE_FIELDS | {"model"})
        model = model_name(core, body)
        scoring = await asyncio.to_thread(Scoring, core, body, caller_of(request).tenant)
        results = await results_of(request, core.submit(scoring.job))
        scores = await asyncio.to_thread(scoring.scores, results)
        count = sum(result.prompt_tokens for result in results)
        usage = {"prompt_tokens": count, "completion_tokens": 0, "total_tokens": count}
        return json_response(
            {"object": "scoring", "model": model, "scores": scores, "usage": usage}
        )

    return router

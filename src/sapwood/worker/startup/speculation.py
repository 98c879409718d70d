"""Chooses the drafters, and the longest drafts."""

from sapwood.protocol.messages import WorkerInfo
from sapwood.protocol.plan import CacheShape
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.drafts.costs import costs_of, pass_cost, relative_cost
from sapwood.worker.drafts.drafter import Drafter
from sapwood.worker.drafts.ngram import NgramDrafter
from sapwood.worker.drafts.speculator import Speculator
from sapwood.worker.drafts.standalone import ModelDrafter
from sapwood.worker.drafts.trained import HeadDrafter
from sapwood.worker.loop import Worker

_MAX_HEAD_DRAFT = 5  # each has graphs of its own, and heads are trained for about this many


def speculator_for(
    settings: ModelSettings, worker: Worker, draft_model: tuple[Worker, WorkerInfo] | None
) -> Speculator | None:
    model, config = worker.runner.model, worker.runner.model.config
    if settings.speculative_algorithm == "none" or config.task != "generate":
        return None
    drafters: list[Drafter] = [NgramDrafter(worker.scheduler.cache)]
    if draft_model:
        cost = relative_cost(draft_model[0].runner.model, model)
        drafters.append(ModelDrafter(*draft_model, config, cost))
    if (head := model.draft_head) and (head_runner := worker.runner.head):
        cost, enrol = pass_cost(head, model), worker.head.sampler.enrol
        drafters.append(HeadDrafter(head_runner.num_passes, cost, enrol))
    longest = worker.scheduler.cache.shape.max_draft(settings.speculative_num_draft_tokens)
    return Speculator(drafters, costs_of(model), longest)


def max_head_draft(settings: ModelSettings, shape: CacheShape) -> int:
    asked = settings.speculative_num_steps or _MAX_HEAD_DRAFT
    return shape.max_draft(min(asked, settings.speculative_num_draft_tokens))

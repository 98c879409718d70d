"""Runs a decoder by hand, and transformers beside it."""

import json
import warnings

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from sapwood.kernels.backend import reference_backend
from sapwood.kernels.interface import StepLimits
from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.models.config import read_config
from sapwood.models.linear import Stack
from sapwood.models.loader import load_model
from sapwood.protocol.plan import NO_STATE, Plan, StateTables, WindowTables, offsets_of
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.execution.cache_layout import CacheLayout
from sapwood.worker.execution.encoder_cache import SpanInputs
from sapwood.worker.execution.pool import CachePool
from sapwood.worker.execution.runner import ModelRunner

CPU = torch.device("cpu")
PAGE_SIZE = 16
PAGES_PER_SEQUENCE = 8


def load(model_path, dtype=torch.float32, ops=None, **keywords):
    settings = ModelSettings(model_path, **keywords)
    return load_model(read_config(settings), settings, ops or ReferenceOps(), CPU, dtype)


def loaded_weights(model_path, dtype=torch.float32, **keywords):
    """Every tensor that loading makes, by its name in a checkpoint."""
    weights, tensors = load(model_path, dtype, **keywords).weights, {}
    for holder in weights.linears + weights.stacks:
        whole = holder.tensor if isinstance(holder, Stack) else holder.matrix
        whole = whole.flatten(0, 1) if whole.ndim == 3 else whole
        pieces = whole.split([len(part.rows) for part in holder.parts])
        tensors.update(zip((part.name for part in holder.parts), pieces, strict=True))
    return tensors


def stored(folder):
    return {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}


def store(folder, tensors):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_json(path, *, drop=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: content[key] for key in content if key not in drop}))


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


class Sequences:
    """A few sequences, each with pages of its own, that step through a model together."""

    def __init__(self, model, prompt_lens, dtype=torch.float32):
        self.model = model
        self.prompt_lens = prompt_lens
        self.num_computed = np.zeros(count := len(prompt_lens), np.int32)
        head = model.draft_head
        layout = CacheLayout.of(model.config, PAGE_SIZE, dtype, dtype, head and head.spec)
        self.shape = shape = layout.shape
        widths = np.array([PAGES_PER_SEQUENCE, PAGES_PER_SEQUENCE * shape.window_pages])
        every = np.arange(count * (widths.sum() + shape.state_pages), dtype=np.int32)
        self.pages, self.window_pages, self.state_pages = np.split(every, count * widths.cumsum())
        pool = CachePool(layout, len(every), device := model.weights.device)
        pool.pages.fill_(0xFF)  # NaN in every dtype
        limits = StepLimits(count * PAGES_PER_SEQUENCE * PAGE_SIZE, count, PAGES_PER_SEQUENCE)
        self.runner = ModelRunner(model, reference_backend(device), pool, limits)

    def step(self, *chunks, outputs=None):
        return self.model.logits(self.forward(*chunks, outputs=outputs))

    def forward(self, *chunks, outputs=None, features=None):
        """Adds a chunk of token ids to each sequence."""
        counts = np.array([len(chunk) for chunk in chunks], np.int32)
        plan = Plan(
            page_size=PAGE_SIZE,
            token_ids=np.concatenate(chunks, dtype=np.int32),
            rows=np.arange(len(chunks), dtype=np.int32),
            starts=self.num_computed,
            counts=counts,
            prompt_lens=np.array(self.prompt_lens, np.int32),
            pages=self.pages,
            table_offsets=offsets_of(np.full_like(counts, PAGES_PER_SEQUENCE)),
            prefix_groups=[],
            copies=[],
        )
        if width := self.shape.window_pages:
            plan.windows = WindowTables(self.window_pages, plan.table_offsets * width, width, [])
        if self.shape.state_pages:
            sources = np.where(plan.starts > 0, plan.rows, NO_STATE).astype(np.int32)
            stores = np.stack([plan.rows, counts, plan.rows], axis=1)[counts > 0]
            plan.states = StateTables(self.state_pages.reshape(len(chunks), -1), sources, stores)
        self.num_computed = self.num_computed + counts
        outputs = None if outputs is None else np.array(outputs, np.int32)
        return self.runner.forward(plan, outputs, SpanInputs(plan.positions, features))


def our_logits(model, token_ids, prompt_len=None, chunk_size=11, dtype=torch.float32):
    """In chunks that line up with neither pages nor the prompt's end."""
    sequences = Sequences(model, [prompt_len or len(token_ids)], dtype)
    starts = range(0, len(token_ids), chunk_size)
    return torch.cat([sequences.step(token_ids[start : start + chunk_size]) for start in starts])


def their_model(model_path, auto=AutoModelForCausalLM):
    # The other implementations of attention leave out a soft cap.
    return auto.from_pretrained(model_path, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def their_logits(model_path, token_ids, prompt_len=None):
    """As `generate` computes them on a fresh model: the prompt at once, then token by token."""
    model = their_model(model_path)
    prompt_len = prompt_len or len(token_ids)
    logits, cache = [], None
    for chunk in [token_ids[:prompt_len], *([token] for token in token_ids[prompt_len:])]:
        # Newer releases of transformers warn that the keyword will be renamed.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            output = model(torch.tensor([chunk]), past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        logits.append(output.logits[0])
    return torch.cat(logits)


def assert_same_logits(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def assert_matches_transformers(folder, num_tokens=40, prompt_len=None):
    token_ids = random_ids(num_tokens)
    assert_same_logits(
        our_logits(load(folder), token_ids, prompt_len), their_logits(folder, token_ids, prompt_len)
    )

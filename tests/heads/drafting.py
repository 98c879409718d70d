"""Runs a head by hand, at the positions at which it was trained, and its oracle beside it."""

from dataclasses import replace
from types import SimpleNamespace

import torch

from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.models.config import read_config
from sapwood.models.heads.loading import find_head, load_head, read_head
from sapwood.models.loader import load_model
from sapwood.protocol.settings import ModelSettings
from tests.heads.making import causal_mask
from tests.models.driving import CPU, Sequences, their_model

NUM_DRAFTS = 3


def load_with_head(folder, ops=None, shard=None, device=CPU, dtype=torch.float32, **keywords):
    settings = ModelSettings(folder, **keywords)
    config = read_config(settings)
    spec = find_head(settings, config)
    head = spec and read_head(spec, settings, device, dtype)
    model = load_model(config, settings, ops or ReferenceOps(), device, dtype, shard)
    model.draft_head = head and load_head(head, model)
    return model


def batches(model, length):
    """A function from a sequence's next tokens to their batch."""
    sequences = Sequences(model, [length], model.weights.dtype)
    sequences.runner.model = SimpleNamespace(forward=lambda batch: batch)
    return sequences.forward


def our_drafts(model, token_ids, outputs=None):
    """[drafts, logits]. The last tokens stand for drafts, and so are paired with states."""
    head, known = model.draft_head, len(token_ids) - NUM_DRAFTS
    batch = batches(model, len(token_ids))(token_ids[:known])
    wanted = None if outputs is None else batch.token_ids.new_tensor(outputs)
    _, features = model.forward_tapped(replace(batch, output_indices=wanted))
    next_batch = batches(model, len(token_ids))
    head.store(features[:-1], next_batch(token_ids[1:known]))
    states, logits = features[-1:], []
    for token_id in token_ids[known:]:
        states = head.forward(states, next_batch([token_id]))
        logits.append(head.logits(states))
    return torch.cat(logits)


@torch.no_grad()
def their_mtp_drafts(folder, layer, token_ids):
    model, ids = their_model(folder), torch.tensor([token_ids])
    features, logits = model.model(ids[:, :-NUM_DRAFTS]).last_hidden_state, []
    for _ in range(NUM_DRAFTS):
        length = features.shape[1]
        positions = torch.arange(length)[None]
        is_mrope = model.config.model_type.startswith("qwen3_5")
        axes = positions.expand(3, 1, -1) if is_mrope else positions
        rotation = model.model.rotary_emb(features, axes)
        embedded = model.model.embed_tokens(ids[:, 1 : length + 1])
        state = layer(embedded, features, rotation, causal_mask(length), positions, None)[:, -1:]
        features = torch.cat([features, state], dim=1)
        logits.append(model.lm_head(state[0]))
    return torch.cat(logits)


@torch.no_grad()
def their_eagle3_drafts(folder, head, token_ids, taps, embedding=None, window=None):
    model, ids, residuals = their_model(folder), torch.tensor([token_ids]), []
    for module in (*model.model.layers, model.model.norm):
        module.register_forward_pre_hook(lambda _, inputs: residuals.append(inputs[0]))
    model(ids[:, :-NUM_DRAFTS])
    features, logits = head.fuse([residuals[tap] for tap in taps]), []
    table = model.model.embed_tokens.weight if embedding is None else embedding
    for _ in range(NUM_DRAFTS):
        states, scores = head(table[ids[:, 1 : features.shape[1] + 1]], features, window)
        features = torch.cat([features, states[:, -1:]], dim=1)
        logits.append(scores[0, -1:])
    return torch.cat(logits)

"""Fits a small EAGLE-3 head to a model, then measures it on text that it was not fitted to.

    python benchmarks/fit_head.py HuggingFaceTB/SmolLM2-135M-Instruct /tmp/head

The model explains passages of the Python Language Reference (© Python Software Foundation, under
the PSF License), which comes with Python. A head that is already in the folder is only measured.

Fitting takes minutes on one core, and 27 thousand tokens. Published heads see hundreds of millions,
and accept far more. This one shows that the whole path works on real weights.
"""

import argparse
import json
import random
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import sapwood

PASSAGE_TOKENS, REPLY_TOKENS = 24, 128
NUM_LOGITS, MLP_WIDTH, HEAD_SIZE, ROPE_THETA = 2560, 1024, 64, 10_000.0
NUM_DRAFTS = 2  # that training unrolls


def read_prompts(tokenizer):
    """Equally long ones, to fit to and to measure on. No passage is among both."""
    paragraphs = {" ".join(each.split()) for text in topics.values() for each in text.split("\n\n")}
    prose = sorted(each for each in paragraphs if len(each) > 200 and each[0].isupper())
    passages = {
        tuple(tokenizer.encode(f" {each}", add_special_tokens=False)[:PASSAGE_TOKENS])
        for each in prose
    }
    turns = [
        {"role": "system", "content": "Be clear."},
        {"role": "user", "content": "Explain:@..."},
    ]
    text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    before, after = (tokenizer.encode(each, add_special_tokens=False) for each in text.split("@"))
    prompts = [[*before, *each, *after] for each in sorted(passages) if len(each) == PASSAGE_TOKENS]
    random.Random(0).shuffle(prompts)
    return prompts[64:], prompts[:64]


@torch.no_grad()
def record(model, prompts):
    """The model's replies: ids [sequences, tokens], and for each its 3 taps and final state."""
    layers, seen, results = model.model.layers, [[], [], [], []], []
    tapped = layers[2], layers[len(layers) // 2], layers[-3]
    hooks = [
        layer.register_forward_pre_hook(lambda _, inputs, own=own: own.append(inputs[0]))
        for layer, own in zip(tapped, seen, strict=False)
    ]
    hooks.append(model.model.norm.register_forward_hook(lambda _, __, x: seen[3].append(x)))
    lengths = {"min_new_tokens": REPLY_TOKENS, "max_new_tokens": REPLY_TOKENS}
    for batch in torch.tensor(prompts).split(56):
        sampling = {"do_sample": True, "temperature": 0.5, "top_k": 20}
        ids = model.generate(batch, attention_mask=torch.ones_like(batch), **lengths, **sampling)
        results.append((ids[:, :-1], torch.stack([torch.cat(own, 1) for own in seen], 2)))
        for own in seen:
            own.clear()
    for hook in hooks:
        hook.remove()
    return [torch.cat(each) for each in zip(*results, strict=True)]


class TrainedHead(nn.Module):
    """Its names are SpecForge's. It norms each tap and its own states, which helps a short fit."""

    def __init__(self, size, eps):
        super().__init__()

        def linears(**shapes):
            return {name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()}

        wide, up = (2 * size, size), (size, MLP_WIDTH)
        attention = linears(q_proj=wide, k_proj=wide, v_proj=wide, o_proj=(size, size))
        mlp = linears(gate_proj=up, up_proj=up, down_proj=up[::-1])
        norms = "input_layernorm", "hidden_norm", "post_attention_layernorm"
        self.fc_norm = nn.ModuleList(nn.RMSNorm(size, eps) for _ in range(3))
        self.fc = nn.Linear(3 * size, size, bias=False)
        self.midlayer = nn.ModuleDict({name: nn.RMSNorm(size, eps) for name in norms})
        self.midlayer.update({"self_attn": nn.ModuleDict(attention), "mlp": nn.ModuleDict(mlp)})
        self.norm = nn.RMSNorm(size, eps)
        # The token reaches the residual only through attention, which therefore starts by passing
        # each position's own.
        with torch.no_grad():
            attention["k_proj"].weight.copy_(attention["q_proj"].weight.mul_(2))
            nn.init.eye_(attention["v_proj"].weight)
            nn.init.eye_(attention["o_proj"].weight)

    def forward(self, embedded, taps):
        """Yields each draft's states. Row i of draft d predicts the token at i + d + 2."""
        layer, attention, mlp = self.midlayer, self.midlayer.self_attn, self.midlayer.mlp
        normed = [norm(tap) for norm, tap in zip(self.fc_norm, taps.unbind(2), strict=True)]
        length = embedded.shape[1] - NUM_DRAFTS
        x = self.fc(F.dropout(torch.cat(normed, -1)[:, :length], 0.2, self.training))
        keys, values, mask = [], [], torch.ones(length, length, dtype=torch.bool).tril()
        for draft in range(NUM_DRAFTS):
            tokens = layer.input_layernorm(embedded[:, 1 + draft :][:, :length])
            both = torch.cat([tokens, layer.hidden_norm(x)], -1)
            query, key, value = (
                attention[f"{of}_proj"](both).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)
                for of in "qkv"
            )
            keys.append(rotated(key, draft))
            values.append(value)
            every = torch.cat(keys, 2), torch.cat(values, 2)
            mixed = F.scaled_dot_product_attention(rotated(query, draft), *every, mask)
            x = x + attention.o_proj(mixed.transpose(1, 2).flatten(2))
            y = layer.post_attention_layernorm(x)
            x = self.norm(x + mlp.down_proj(F.silu(mlp.gate_proj(y)) * mlp.up_proj(y)))
            yield x
            mask = torch.cat([mask, torch.eye(length, dtype=torch.bool)], 1)  # and its own drafts


def rotated(x, first):
    frequencies = ROPE_THETA ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    angles = torch.arange(first, first + x.shape[2])[:, None] * frequencies
    (low, high), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def fit(model, ids, states, folder, num_epochs):
    config, table = model.config, model.get_input_embeddings().weight.detach()
    # Among equally rare tokens, lower ids are the commoner elsewhere.
    counts = ids.flatten().bincount(minlength=config.vocab_size)
    token_ids = counts.sort(descending=True, stable=True).indices[:NUM_LOGITS].sort().values
    projection = model.lm_head.weight.detach()[token_ids]
    projection = projection - projection.mean(0)
    targets = (states[:, :, 3] @ projection.T).mul_(1.5).softmax(-1).half()

    head = TrainedHead(config.hidden_size, config.rms_norm_eps)
    with torch.no_grad():  # a few of the model's numbers are far larger than the rest
        inputs = [*states[:, :, :3].unbind(2), table[ids]]
        for norm, x in zip([*head.fc_norm, head.midlayer.input_layernorm], inputs, strict=True):
            norm.weight.div_(norm(x[:16]).square().mean((0, 1)).sqrt())
    batches = [x for _ in range(num_epochs) for x in torch.randperm(len(ids)).split(2)]
    optimizer = torch.optim.AdamW(
        head.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1.5e-3, len(batches), pct_start=0.05, anneal_strategy="linear"
    )
    for batch in batches:
        loss = 0
        for draft, x in enumerate(head(table[ids[batch]], states[batch, :, :3])):
            wanted = targets[batch, 1 + draft :][:, : x.shape[1]].flatten(0, 1).float()
            loss += F.cross_entropy(x.flatten(0, 1) @ projection.T, wanted) / (1 + draft)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    save(head, projection, token_ids, config, folder)
    return head.eval(), projection, token_ids


def save(head, projection, token_ids, config, folder):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = head.state_dict() | {"lm_head.weight": projection}
    tensors = {name: x.bfloat16() for name, x in tensors.items()}
    tensors["d2t"] = token_ids - torch.arange(NUM_LOGITS)
    tensors["t2d"] = torch.isin(torch.arange(config.vocab_size), token_ids)
    save_file(tensors, folder / "model.safetensors")
    written = {key: getattr(config, key) for key in ("vocab_size", "hidden_size", "rms_norm_eps")}
    written |= {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "num_attention_heads": config.hidden_size // HEAD_SIZE,
        "intermediate_size": MLP_WIDTH,
        "rope_theta": ROPE_THETA,
        "draft_vocab_size": NUM_LOGITS,
        "fc_norm": True,
        "norm_output": True,
    }
    (folder / "config.json").write_text(json.dumps(written, indent=2))


@torch.no_grad()
def report_agreement(model, fitted, ids, states):
    """By this file's own code, so that the engine's acceptance has something to be held against."""
    (head, projection, token_ids), held = fitted, True
    best = model.lm_head(states[:, :, 3]).argmax(-1)
    for draft, x in enumerate(head(model.get_input_embeddings()(ids), states[:, :, :3])):
        is_right = token_ids[(x @ projection.T).argmax(-1)] == best[:, 1 + draft :][:, : x.shape[1]]
        held = held & is_right[:, -REPLY_TOKENS + NUM_DRAFTS + 1 :]
        print(f"Drafts up to number {draft + 1} are the model's best {held.float().mean():.1%}")


def measure(model_path, folder, prompts, num_rounds):
    """Greedy replies, one at a time. The engines take turns."""
    drafters = {
        "no drafts": {"speculative_algorithm": "none"},
        "n-grams": {"speculative_algorithm": "ngram"},
        "head and n-grams": {"speculative_draft_model_path": folder},
    }
    engines = {
        name: sapwood.Engine(model_path, max_total_tokens=4096, **settings)
        for name, settings in drafters.items()
    }
    params, rates, replies = {"temperature": 0, "max_new_tokens": REPLY_TOKENS}, {}, {}
    for _ in range(num_rounds):
        for name, engine in engines.items():
            engine.flush_cache()
            start_s = time.perf_counter()
            replies[name] = [engine.generate(None, params, prompt) for prompt in prompts]
            num_tokens = sum(len(each["output_ids"]) for each in replies[name])
            rates.setdefault(name, []).append(num_tokens / (time.perf_counter() - start_s))
    for name, own in replies.items():
        (load,) = engines[name].get_server_info()["internal_states"]
        engines[name].shutdown()
        lengths = [len(each["output_ids"]) for each in own]
        steps = [x["meta_info"].get("spec_verify_ct", n) for x, n in zip(own, lengths, strict=True)]
        pairs = zip(own, replies["no drafts"], strict=True)
        print(
            f"{name}: {statistics.median(rates[name]):.1f} tokens a second, "
            f"{sum(lengths) / sum(steps):.2f} a step; "
            f"{sum(a['output_ids'] == b['output_ids'] for a, b in pairs)} of {len(own)} replies "
            "are the same"
        )
        if num_tried := load["num_head_tokens_tried"]:
            print(f"  {load['num_head_tokens_accepted'] / num_tried:.1%} of its {num_tried} held")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("folder", type=Path, help="of the head")
    parser.add_argument("--sequences", type=int, default=160, help="to fit to")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--held-out", type=int, default=8, help="prompts to measure on, up to 64")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    fitting, held_out = read_prompts(AutoTokenizer.from_pretrained(args.model))
    held_out = held_out[: args.held_out]
    if not (args.folder / "config.json").exists():
        torch.manual_seed(0)
        target = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        ids, states = record(target, held_out + fitting[: args.sequences])
        count = len(held_out)
        fitted = fit(target, ids[count:], states[count:], args.folder, args.epochs)
        report_agreement(target, fitted, ids[:count], states[:count])
    measure(args.model, args.folder, held_out, args.rounds)

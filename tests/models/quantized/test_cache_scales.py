"""Calibrated scales, on models whose keys and values lie far outside fp8's range without them."""

import pytest
import torch
from transformers import DynamicCache

import sapwood
from sapwood.models.refill import Refill
from sapwood.protocol.errors import StartupError
from sapwood.protocol.request import LogprobOptions
from sapwood.protocol.settings import ModelSettings
from tests.checkpoints import tiny_checkpoint
from tests.models.driving import load, random_ids, store, stored, their_model
from tests.models.variants import DEEPSEEK, VARIANTS
from tests.worker.test_loop import joined, make_request, make_worker, run

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

PROMPT = random_ids(40)
FP8 = {"kv_cache_dtype": "fp8_e4m3"}
LAYERS = [f"model.layers.{index}.self_attn" for index in range(2)]
BACKENDS = [
    {"attention_backend": "torch_native", "device": "cpu"},
    {"device": "cpu"},
    pytest.param({"device": "cuda"}, marks=pytest.mark.gpu),
]


class RoundingCache(DynamicCache):
    def __init__(self, *scales):
        super().__init__()
        self.scales = [torch.tensor(each).view(-1, 1, 1) for each in scales]

    def update(self, keys, values, *args, **options):
        rounded = [
            (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for x, scale in zip((keys, values), self.scales, strict=True)
        ]
        return super().update(*rounded, *args, **options)


def ours(folder, **settings):
    request = make_request(0, PROMPT, 0, logprobs=LogprobOptions(prompt_start=0))
    (events,) = run(make_worker(folder, chunked_prefill_size=16, **settings), [request])
    return torch.tensor([entry.logprob for entry in joined(events, "prompt_logprobs")])


@torch.no_grad()
def theirs(model, cache):
    ids = torch.tensor([PROMPT])
    logprobs = model(ids, past_key_values=cache).logits[0, :-1].log_softmax(1)
    return logprobs.gather(1, ids[0, 1:, None])[:, 0]


def edit(folder, factors, scales):
    tensors = stored(folder)
    for layer in LAYERS:
        for name, factor in factors.items():
            tensors[f"{layer}.{name}"] *= factor
        tensors |= {f"{layer}.{name}": torch.tensor(x) for name, x in scales.items()}
    store(folder, tensors)


@pytest.mark.parametrize("settings", BACKENDS)
@pytest.mark.parametrize(
    ("family", "scales"),
    [
        ("llama", {"k_scale": 70.0, "v_scale": 23.0}),
        ("llama", {"kv_scale": [51.0]}),
        ("llama", {"k_proj.output_scale": 70.0, "v_proj.output_scale": 23.0}),
        ("qwen3", {"k_scale": [[[70.0]], [[45.0]]], "v_proj.v_scale": [23.0, 90.0]}),
    ],
)
def test_keys_and_values_are_rounded_in_the_checkpoints_units(tmp_path, family, scales, settings):
    folder, on = tiny_checkpoint(tmp_path, family), "norm" if family == "qwen3" else "proj"
    large = {f"k_{on}.weight": 2e3, "v_proj.weight": 2e3}
    edit(folder, large | {f"q_{on}.weight": 5e-4, "o_proj.weight": 5e-4}, {})
    model, listed = their_model(folder), list(scales.values())
    expected = theirs(model, RoundingCache(listed[0], listed[-1]))
    exact = theirs(model, None)
    assert (theirs(model, RoundingCache(1.0, 1.0)) - expected).abs().mean() > 0.3
    edit(folder, {}, scales)
    # On average, since a number at a tie may round the other way.
    assert (ours(folder, **FP8, **settings) - expected).abs().mean() < 0.01
    torch.testing.assert_close(ours(folder, **settings), exact, atol=1e-3, rtol=0)


@pytest.mark.parametrize("settings", BACKENDS)
def test_a_latent_is_scaled_too(tmp_path, settings):
    """A power of two changes no rounding, so the twin with small numbers is the oracle."""
    folder = tiny_checkpoint(tmp_path, "deepseek_v3", **DEEPSEEK)
    expected = ours(folder, **FP8, **settings)
    edit(folder, {"kv_a_layernorm.weight": 1024, "kv_b_proj.weight": 1 / 1024}, {})
    tensors, rank = stored(folder), DEEPSEEK["kv_lora_rank"]
    plain, rotary = DEEPSEEK["qk_nope_head_dim"], DEEPSEEK["qk_rope_head_dim"]
    for layer in LAYERS:
        tensors[f"{layer}.kv_a_proj_with_mqa.weight"][rank:] *= 1024
        tensors[f"{layer}.q_b_proj.weight"].unflatten(0, (-1, plain + rotary))[:, plain:] /= 1024
    store(folder, tensors)
    assert (ours(folder, **FP8, **settings) - expected).abs().mean() > 0.1
    edit(folder, {}, {"k_scale": 1024.0, "v_scale": 1024.0})
    assert (ours(folder, **FP8, **settings) - expected).abs().mean() < 0.01


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4_moe", "gemma4_small"])
def test_scales_leave_gates_normed_values_and_shared_keys_as_they_were(tmp_path, name):
    """A power of two changes no rounding, where numbers stay as far inside the range as e5m2's."""
    folder, settings = VARIANTS[name](tmp_path)[0], {"device": "cpu", "kv_cache_dtype": "fp8_e5m2"}
    expected, tensors = ours(folder, **settings), stored(folder)
    layers = [x.removesuffix("o_proj.weight") for x in tensors if x.endswith("attn.o_proj.weight")]
    for index, layer in enumerate(layers):
        tensors[f"{layer}k_scale"] = torch.tensor(0.5 ** (1 + index % 3))
        tensors[f"{layer}v_scale"] = torch.tensor(0.5 ** (1 + index % 4))
    store(folder, tensors)
    assert load(folder, **settings).config.cache_scales
    assert (ours(folder, **settings) - expected).abs().mean() < 1e-3


def test_each_rank_takes_its_own_heads_scales(tmp_path):
    folder = tiny_checkpoint(tmp_path, "qwen3")
    edit(folder, {}, {"k_scale": [0.003, 70.0], "v_scale": [30.0, 0.002]})
    settings = {"device": "cpu", "dtype": "float32", "skip_tokenizer_init": True, **FP8}
    with sapwood.Engine(folder, tp_size=2, **settings) as engine:
        reply = engine.generate(
            input_ids=PROMPT,
            sampling_params={"max_new_tokens": 0},
            return_logprob=True,
            logprob_start_len=0,
        )
    found = torch.tensor([entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]])
    assert (found - ours(folder, device="cpu", **FP8)).abs().mean() < 0.01


@pytest.mark.parametrize("scales", [{"k_scale": 0.0}, {"v_scale": [1.0] * 3}, {"k_zero_point": 2}])
def test_scales_that_cannot_be_used_refuse_only_an_fp8_cache(tmp_path, scales):
    edit(tiny_checkpoint(tmp_path), {}, scales)
    load(tmp_path)
    with pytest.raises(StartupError, match=f"{min(scales)}.*--kv-cache-dtype"):
        load(tmp_path, **FP8)


def test_an_update_cannot_bring_other_scales(tmp_path):
    edit(tiny_checkpoint(tmp_path), {}, {"kv_scale": 2.0})
    refill = Refill(load(tmp_path, **FP8), settings := ModelSettings(tmp_path, **FP8))
    refill.checkpoint(settings)
    edit(tmp_path, {}, {"kv_scale": 3.0})
    with pytest.raises(ValueError, match="scales differ"):
        refill.checkpoint(settings)

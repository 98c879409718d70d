"""Each family against transformers: by hand on the reference, and in a worker on the others."""

from functools import cache

import pytest
import torch

from sapwood.kernels.backend import triton_backend
from sapwood.kernels.cpu.extension import is_built
from sapwood.models.loader import weight_shapes
from tests.models.driving import (
    Sequences,
    assert_same_logits,
    load,
    our_logits,
    random_ids,
    their_logits,
    their_model,
)
from tests.models.serving import PROMPT, logprob_errors
from tests.models.variants import FAMILIES, VARIANTS

# The interpreter is slow, so it runs one step of a few families that have little in common.
INTERPRETED = ["gemma2", "stablelm", "gpt2", "qwen2_moe", "deepseek_v3", "qwen3_5"]
INTERPRETED += [pytest.param(x, marks=pytest.mark.long) for x in ("gemma4_moe", "gemma4_small")]
INTERPRETED += [pytest.param(x, marks=pytest.mark.long) for x in ("lfm2", "nemotron_h")]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return cache(lambda name: VARIANTS[name](tmp_path_factory.mktemp("family")))


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_and_size_match_transformers(build, name):
    (ours, oracle), token_ids = build(name), random_ids(40)
    model = load(ours)
    assert_same_logits(our_logits(model, token_ids, 37), their_logits(oracle, token_ids, 37))
    matrices = [shape for shape in weight_shapes(model.config).values() if len(shape) == 2]
    assert model.config.num_parameters == sum(shape.numel() for shape in matrices)


@pytest.mark.parametrize("model_impl", ["sapwood", "transformers"])
@pytest.mark.parametrize("name", ["gemma", "gemma3", "minicpm3", "gpt2"])
@torch.no_grad()
def test_given_embeddings_mean_what_they_do_to_transformers(build, name, model_impl):
    """These families scale their own embeddings, or add positions to them."""
    folder, rows = build(name)[0], torch.randn(9, 64, generator=torch.Generator().manual_seed(0))
    model = load(folder, model_impl=model_impl)
    hidden = Sequences(model, [9]).forward([0] * 9, features=(torch.arange(9), rows))
    theirs = their_model(folder)(inputs_embeds=rows[None]).logits[0]
    assert_same_logits(model.logits(hidden), theirs)


@pytest.mark.skipif(not is_built(), reason="needs the CPU kernels")
@pytest.mark.parametrize("name", VARIANTS)
def test_on_the_cpu_kernels(build, name):
    assert logprob_errors(*build(name), device="cpu").max() < 3e-4


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run on the GPU instead")
@pytest.mark.parametrize("name", INTERPRETED)
def test_in_tritons_interpreter(build, name):
    from tests.kernels.harness import DEVICE, launcher

    ours, oracle = build(name)
    backend = triton_backend(launcher(), DEVICE, torch.float32)
    errors = logprob_errors(ours, oracle, [PROMPT[:9]], 1, backend=backend, device="cpu")
    assert errors.max() < 3e-4


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_on_a_gpu(build, name):
    assert logprob_errors(*build(name), device="cuda", graphs=True).max() < 3e-4


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [
        "gemma2",
        "gpt2",
        "qwen3_moe",
        "deepseek_v3",
        "minimax_m2",
        "qwen3_5_moe",
        "lfm2",
        "granitemoehybrid",
        "glm4_moe_lite with published heads",
    ],
)
def test_on_a_gpu_in_16_bits(build, name):
    """The median, since rounding may give a token another expert. Wrong maths gives about 1."""
    errors = logprob_errors(*build(name), device="cuda", graphs=True, dtype="bfloat16")
    assert errors.median() < 0.06


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["llama with heads of 128", "qwen3 of width 512", "glm4_moe_lite with published heads"]
)
def test_a_large_step_on_a_gpu(build, name):
    """No graph holds it, so its latents are expanded."""
    prompt = random_ids(2400)
    prompts = [prompt, *([*prompt[:2300], *random_ids(count, seed=count)] for count in (3, 40))]
    sizes = {"max_total_tokens": 4096, "chunked_prefill_size": 2200, "cuda_graph_max_bs": 8}
    errors = logprob_errors(
        *build(name), prompts, device="cuda", graphs=True, dtype="bfloat16", **sizes
    )
    assert errors.median() < 0.06


@pytest.mark.gpu
@pytest.mark.parametrize("num_shared", [640, 70])
def test_a_crowd_decodes_on_a_gpu(build, num_shared):
    """With tails of many lengths. The shorter prefix makes no group, so its steps are flat."""
    prompt = random_ids(700)
    prompts = [prompt, *([*prompt[:num_shared], *random_ids(n, seed=n)] for n in range(1, 480, 12))]
    sizes = {"max_total_tokens": 16384, "chunked_prefill_size": 2048, "cuda_graph_max_bs": 64}
    errors = logprob_errors(
        *build("qwen3 of width 512"),
        prompts,
        8,
        device="cuda",
        graphs=True,
        dtype="float16",
        **sizes,
    )
    assert errors.max() < 0.05

"""A tiny checkpoint for each mix of a model's features, with adapters, and transformers' copy."""

import shutil
from functools import cache

import torch
from transformers import AutoModelForCausalLM, LlavaForConditionalGeneration

from sapwood.kernels.interface import Quantized
from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.kernels.reference.rounding import dequantize
from sapwood.models.config import read_config
from sapwood.models.loader import arrange, load_model
from sapwood.protocol.settings import ModelSettings
from tests.adapters.making import PROJECTIONS, adapted_model, make_adapter, speaking_checkpoint
from tests.models import driving
from tests.models.variants import DEEPSEEK, LATENT, QWEN_MOE
from tests.together.cases import HAS_GPU
from tests.vision.oracles import Llava

ADAPTERS = "ash", "elm", "oak"

# Two ranks can cut every matrix between its groups of 32.
_SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32}
_WINDOW = {"sliding_window": 40}
_LATENT = {"head_dim": 16, "q_lora_rank": 64, "v_head_dim": 32, "tie_word_embeddings": False}
_EXPERTS = {"moe_intermediate_size": 64}
_ATTENTION = [*PROJECTIONS[:4], "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]
# By whether it has a sliding window, latent attention and experts.
_FAMILIES = {
    (False, False, False): ("llama", {}),
    (True, False, False): ("mistral", _WINDOW),
    (False, True, False): ("minicpm3", LATENT | _LATENT | {"dim_model_base": 128}),
    (False, False, True): (
        "qwen2_moe",
        QWEN_MOE | _EXPERTS | {"shared_expert_intermediate_size": 64},
    ),
    (True, False, True): ("gpt_oss", _WINDOW | {"num_local_experts": 8, "num_experts_per_tok": 2}),
    (False, True, True): ("deepseek_v3", DEEPSEEK | _LATENT | _EXPERTS),
}


class _Llava(Llava):
    def build(self):
        self.text |= _SIZES | self.options["sizes"]
        return super().build()


class Model:
    def __init__(self, root, sees, window, latent, experts):
        family, config = _FAMILIES[window, latent, experts]
        self._root, self.folder = root, root / "model"
        self.vision = _Llava(self.folder, text=family, sizes=config) if sees else None
        if not sees:
            speaking_checkpoint(self.folder, family, **_SIZES | config)
        self._auto = LlavaForConditionalGeneration if sees else AutoModelForCausalLM
        self._inner = [*_ATTENTION, *PROJECTIONS[4:], "w1", "w2", "w3", "fc1"]
        router = "router.weight" if family == "gpt_oss" else "gate.weight"
        self._routers = {"target_parameters": [router]} if experts else {}
        self.theirs, self._rounded = cache(self._theirs), cache(self._round)
        self.adapters = cache(self._adapters)

    def _adapters(self):
        configs = [
            (
                [*self._inner, "embed_tokens", "lm_head"],
                {"r": 16, "use_rslora": True} | self._routers,
            ),
            (["o_proj"], {"r": 1, "lora_alpha": 2}),
            (self._inner, {"r": 4, "rank_pattern": {"o_proj": 9}} | self._routers),
        ]
        return {
            name: make_adapter(
                self._root / name,
                self.folder,
                seed,
                auto=self._auto,
                has_base_copies=False,
                target_modules=rf"(.*\.)?({'|'.join(modules)})",
                **config,
            )
            for seed, (name, (modules, config)) in enumerate(zip(ADAPTERS, configs, strict=True))
        }

    def _theirs(self, scheme, adapter):
        folder = self._rounded(scheme) if scheme else self.folder
        return adapted_model(folder, adapter and self.adapters()[adapter], self._auto)

    def _round(self, scheme):
        """A plain checkpoint of the values that the quantised weights stand for."""
        flag = "quantization" if scheme == "fp8" else "torchao_config"
        settings, stored = ModelSettings(self.folder, **{flag: scheme}), driving.stored(self.folder)
        device = torch.device("cuda" if HAS_GPU else "cpu")  # each breaks ties in its own way
        model = load_model(read_config(settings), settings, ReferenceOps(), device, torch.float32)
        views = arrange(stored, model.config)
        for linear in model.weights.linears:
            if isinstance(linear.matrix, Quantized):
                rows = dequantize(linear.matrix).flatten(0, -2).cpu()
                pieces = rows.split([len(part.rows) for part in linear.parts])
                for part, piece in zip(linear.parts, pieces, strict=True):
                    views[part.name][list(part.rows)] = piece
        folder = shutil.copytree(self.folder, self._root / scheme)
        driving.store(folder, stored)
        return folder


class Shelf:
    """Makes each model once."""

    def __init__(self, make_folder):
        self._model = cache(lambda *traits: Model(make_folder(), *traits))

    def model_of(self, features):
        traits = "images", "sliding window", "latent attention", "experts"
        return self._model(*(each in features for each in traits))

"""A tiny checkpoint for each mix of a model's features, with adapters, and transformers' copy."""

import shutil
from functools import cache

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from sapwood.kernels.interface import Quantized
from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.kernels.reference.rounding import dequantize
from sapwood.models.config import read_config
from sapwood.models.loader import arrange, load_model
from sapwood.protocol.settings import ModelSettings
from tests.adapters.making import PROJECTIONS, adapted_model, make_adapter, speaking_checkpoint
from tests.heads.making import eagle3_head, with_mtp
from tests.models import driving
from tests.models.variants import (
    DEEPSEEK,
    DELTA,
    FIRST_SLIDES,
    GEMMA4_MOE,
    GEMMA4_SMALL,
    GRANITE4,
    LATENT,
    LFM2,
    NEMOTRON,
    QWEN_MOE,
)
from tests.text import samples
from tests.together.cases import HAS_GPU, TRAITS
from tests.vision.oracles import Llava, Qwen35

ADAPTERS = "ash", "elm", "oak"

# Two ranks can cut every matrix between its groups of 32.
_SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32}
_WINDOW = {"sliding_window": 40}
_MIXED_WINDOWS = _WINDOW | {"use_sliding_window": True, "layer_types": FIRST_SLIDES}
_LATENT = {"head_dim": 16, "q_lora_rank": 64, "v_head_dim": 32, "tie_word_embeddings": False}
_EXPERTS = {"moe_intermediate_size": 64}
_ATTENTION = [*PROJECTIONS[:4], "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]
_MIXERS = ["in_proj", "out_proj", *(f"in_proj_{x}" for x in ("qkv", "z", "a", "qkvz", "ba"))]
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 64}
_DELTA = DELTA | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_ROUTERS = {"gpt_oss": "router.weight", "granitemoehybrid": "router.weight", "gemma4_text": None}
_GEMMA4 = _WINDOW | {"global_head_dim": 64, "final_logit_softcapping": 30.0}
_PER_LAYER = {"vocab_size_per_layer_input": samples.byte_fallback().get_vocab_size()}
# By their traits other than images. A case's seed picks among them.
_FAMILIES = {
    (): [("llama", {})],
    ("sliding window",): [
        ("mistral", _WINDOW),
        ("qwen3", _MIXED_WINDOWS),
        ("gemma4_text", GEMMA4_SMALL | _GEMMA4 | _PER_LAYER),
    ],
    ("latent attention",): [("minicpm3", LATENT | _LATENT | {"dim_model_base": 128})],
    ("experts",): [("qwen2_moe", QWEN_MOE | _SHARED)],
    ("sliding window", "experts"): [
        ("gpt_oss", _WINDOW | {"num_local_experts": 8, "num_experts_per_tok": 2}),
        ("gemma4_text", GEMMA4_MOE | _GEMMA4 | _EXPERTS),
    ],
    ("latent attention", "experts"): [("deepseek_v3", DEEPSEEK | _LATENT | _EXPERTS)],
    ("states",): [
        ("qwen3_5_text", _DELTA),
        ("lfm2", LFM2 | {"block_multiple_of": 64}),
        ("nemotron_h", NEMOTRON),
    ],
    ("experts", "states"): [
        ("qwen3_next", _DELTA | QWEN_MOE | _SHARED),
        ("lfm2_moe", LFM2 | QWEN_MOE | _EXPERTS | {"num_dense_layers": 1}),
        ("granitemoehybrid", GRANITE4),
    ],
}


class _Llava(Llava):
    def build(self):
        self.text |= _SIZES | self.options["sizes"]
        return super().build()

    def positions(self, token_ids):
        return None


class _Qwen35(Qwen35):
    def positions(self, token_ids):
        """Each image is 5 by 5, and is one of these ids."""
        square, runs, start = torch.from_numpy(np.indices((1, 5, 5))).flatten(1), [], 0
        for token in token_ids:
            runs.append(start + (square if token == self.image_id else square[:, :1]))
            start = runs[-1].max() + 1
        return torch.cat(runs, 1)[:, None]


class Model:
    def __init__(self, root, sees, traits, number):
        family, config = _FAMILIES[traits][number]
        self._root, self.folder, self.vision = root, root / "model", None
        if not sees:
            speaking_checkpoint(self.folder, family, **_SIZES | config)
        elif "states" in traits:
            self.vision = _Qwen35(self.folder, **_SIZES | _DELTA)
        else:
            self.vision = _Llava(self.folder, text=family, sizes=config)
        self._auto = AutoModelForImageTextToText if sees else AutoModelForCausalLM
        self._inner = [*_ATTENTION, *_MIXERS, *PROJECTIONS[4:], "w1", "w2", "w3", "(linear_)?fc1"]
        if family in ("nemotron_h", "granitemoehybrid"):  # PEFT will not train Mamba's
            self._inner.remove("out_proj")
        if family == "gemma4_text":
            self._inner += ["proj", "per_layer_(input_gate|(model_)?projection)"]
        router = _ROUTERS.get(family, "gate.weight") if "experts" in traits else None
        self._routers = {"target_parameters": [router]} if router else {}
        self.theirs, self._rounded = cache(self._theirs), cache(self._round)
        self.adapters, self.head = cache(self._adapters), cache(self._head)
        self._has_mtp = family in ("qwen3_5_text", "qwen3_next", "deepseek_v3") and not sees

    def _head(self):
        """The folder of a random one: MTP if the family has that, and otherwise EAGLE-3."""
        folder = self._root / "head"
        if self._has_mtp:
            with_mtp(shutil.copytree(self.folder, folder))
        else:
            vocab_size = read_config(ModelSettings(self.folder)).vocab_size
            sizes = {"intermediate_size": 128, "head_dim": 32}
            eagle3_head(folder, self.folder, num_logits=vocab_size - 2, **sizes)
        return folder

    def _adapters(self):
        configs = [
            (
                [*self._inner, "embed_tokens", "lm_head"],
                {"r": 16, "use_rslora": True} | self._routers,
            ),
            (["o_proj", "v_proj"], {"r": 1, "lora_alpha": 2}),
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

    def model_of(self, features, seed=0):
        traits = tuple(each for each in TRAITS[1:] if each in features)
        sees = "images" in features  # through LLaVA's tower, which Gemma 4 cannot have
        count = sum(not (sees and family == "gemma4_text") for family, _ in _FAMILIES[traits])
        return self._model(sees, traits, seed % count)

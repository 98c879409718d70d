"""A model of transformers behind the decoder's methods.

A step is one row of tokens to it. Only attention looks across that row, and attention is ours.
"""

import logging
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sapwood.kernels.interface import Ops
from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.models.batch import Batch
from sapwood.models.config import ModelConfig
from sapwood.models.decoder import Decoder
from sapwood.models.fallback.adapting import ForwardContext, adapt
from sapwood.models.families.foreign.probe import ATTENTION, Foreign
from sapwood.models.families.foreign.source import load_source
from sapwood.models.linear import Kind, Linear, Part, Stack, is_router
from sapwood.models.pooling import Pool
from sapwood.models.quantizer import Quantizer, rounding
from sapwood.models.weights import Weights
from sapwood.protocol.errors import StartupError
from sapwood.protocol.recipe import Normalize
from sapwood.protocol.settings import ModelSettings

logger = logging.getLogger(__name__)


class _BackendLinear(nn.Module):
    """The backend's product in place of PyTorch's, which on a CPU has been left one thread."""

    def __init__(self, linear: nn.Linear, packed: Linear, call: ForwardContext) -> None:
        super().__init__()
        self.packed, self._call = packed, call
        self.bias = linear.bias
        self.weight = nn.Parameter(linear.weight.new_empty(0))  # some models ask for its dtype

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self.weight.dtype).contiguous()
        return self.packed.apply(rows, self._call.adapter_slots).view(*x.shape[:-1], -1)


class ForeignDecoder(Decoder):
    def __init__(
        self,
        config: ModelConfig,
        family: Foreign,
        model: Any,
        weights: Weights,
        call: ForwardContext,
    ) -> None:
        self.config = config
        self.weights = weights
        self.ops = weights.ops
        self.tower = self.head = None
        # transformers' mixtures may wait for the device to learn which experts were chosen.
        self.replayable = not any("expert" in name for name, _ in model.named_parameters())
        self._pool = Pool(config, weights)
        self._looks = family.looks
        self._slot_holders: list[Linear] = []
        for name, site in family.modules.items():
            if site and not isinstance(module := model.get_submodule(name), _BackendLinear):
                linears = site.linears(name, self.ops)
                adapt(module, site, linears, call)
                self._slot_holders += linears
        self._model = model
        self._call = call
        self._embedding = model.get_input_embeddings()
        # The trunk is run here. To the model it now hands back what it is given, so that calling
        # the model applies just the head, with whatever scale or cap it has.
        trunk = model.get_decoder()
        self._run_trunk = trunk.forward
        trunk.forward = lambda *_, inputs_embeds, **__: family.trunk_output(inputs_embeds)

    @property
    def linears(self) -> list[Linear]:
        return [*self.weights.linears, *self._slot_holders]

    def forward(self, batch: Batch) -> Tensor:
        """Unlike the shared decoder's, these states have been through the final norm."""
        layers = zip(self._looks, batch.paged.values(), strict=True)

        def attend(queries: Tensor, keys: Tensor, values: Tensor, *__: object) -> Tensor:
            (heads, scale, _, soft_cap), paged = next(layers)
            value_size = values.shape[-1]
            if value_size < heads.size:
                values = F.pad(values, (0, heads.size - value_size))
            qkv = torch.cat([x[0].transpose(0, 1) for x in (queries, keys, values)], dim=1)
            qkv = qkv.flatten(1).to(self._embedding.weight.dtype).contiguous()
            stored = self.ops.rope_and_store(qkv, None, paged.cache, paged.kv_slots)
            mixed = paged.attend(stored, paged.cache, scale, soft_cap)
            return mixed.view(1, -1, heads.num_query, heads.size)[..., :value_size].contiguous()

        self._call.adapter_slots = batch.adapter_slots
        with self._embedding.register_forward_hook(partial(_put_features, batch)):
            states: Tensor = self._run_trunk(
                input_ids=batch.token_ids[None].long(),
                position_ids=batch.positions[None].long(),
                use_cache=False,
                sapwood_attend=attend,
            )[0][0]
        wanted = batch.output_indices
        return states if wanted is None else states.index_select(0, wanted)

    def final_states(self, hidden: Tensor) -> Tensor:
        return hidden

    def logits(self, hidden: Tensor, adapter_slots: Tensor | None = None) -> Tensor:
        self._call.adapter_slots = adapter_slots
        logits: Tensor = self._model(inputs_embeds=hidden[None]).logits[0]
        return logits[:, : self.config.vocab_size].contiguous()


def _put_features(batch: Batch, module: nn.Module, inputs: object, embeddings: Tensor) -> None:
    if batch.features is not None:
        indices, features = batch.features
        embeddings.view(-1, embeddings.shape[-1]).index_copy_(0, indices, features.to(embeddings))


def load_foreign(
    config: ModelConfig,
    settings: ModelSettings,
    ops: Ops,
    device: torch.device,
    dtype: torch.dtype,
    quantizer: Quantizer | None,
) -> Decoder:
    family = config.family
    assert isinstance(family, Foreign)
    if any(not isinstance(stage, Normalize) for stage in config.recipe.pooling.stages):
        raise StartupError(
            f"{config.architecture} runs on transformers' code, where the modules with weights "
            "in its modules.json are not supported"
        )
    logger.info("Running %s with transformers' code, on Sapwood's attention", config.architecture)
    model = load_source(family.model_class, family.source, settings, ATTENTION, dtype)
    unpacked: dict[str, Tensor] = {}
    weights = Weights(
        ops,
        device,
        dtype,
        lambda part, out: out.copy_(unpacked.pop(part.name)),
        rounding(quantizer),
    )
    first_names = {x: name for name, x in model.named_parameters()}
    every_name = model.named_parameters(remove_duplicate=False)
    weights.aliases = {name: first_names[x] for name, x in every_name if first_names[x] != name}
    del first_names  # or it would keep every plain matrix
    call = ForwardContext(weights.activation_dtype())
    for name, site in family.modules.items():
        module = model.get_submodule(name)
        if type(module) is nn.Linear and module.weight.dtype == dtype:
            own = weights.aliases.get(f"{name}.weight", f"{name}.weight")
            unpacked[own] = module.weight.detach()
            kind = _kind_of(name, module is model.get_output_embeddings())
            packed = weights.linear(kind, Part.whole(own, *module.weight.shape))
            packed.module = name
            model.set_submodule(name, _BackendLinear(module, packed, call))
        elif settings.enable_deterministic_inference and site and site.role != "table":
            raise StartupError(
                f"{config.architecture} runs on transformers' code, where {name} rounds by the "
                "batch, which --enable-deterministic-inference forbids: drop the flag"
            )
    model.to(device)
    if call.dtype != dtype:
        model.float()
    for module in model.modules():
        if isinstance(module, _BackendLinear):
            module.packed.bias = module.bias  # where it has come to lie
    for name, x in model.state_dict().items():
        if x.is_floating_point() and x.ndim and x.numel() and name not in weights.aliases:
            weights.add(Stack([Part.whole(name, *x.shape)], x))
    weights.finish()
    return ForeignDecoder(config, family, model.requires_grad_(False), weights, call)


def outline_linears(config: ModelConfig) -> list[Linear]:
    """Those that can take adapters, without their matrices."""
    assert isinstance(config.family, Foreign)
    sites, ops = config.family.modules.items(), ReferenceOps()
    return [linear for name, site in sites if site for linear in site.linears(name, ops)]


def _kind_of(name: str, is_head: bool) -> Kind:
    return "head" if is_head else "exact" if is_router(name) else "projection"

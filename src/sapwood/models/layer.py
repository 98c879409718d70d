"""One layer: a mixer and an MLP, each with its norms and its residual."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from sapwood.kernels.interface import Junction, Norm
from sapwood.models.attention import Attention, LatentAttention
from sapwood.models.batch import Batch
from sapwood.models.config import ModelConfig
from sapwood.models.encoder_attention import EncoderAttention
from sapwood.models.layer_inputs import InputGate
from sapwood.models.layer_spec import AttentionSpec, DeltaSpec, ShortConvSpec, SsdSpec
from sapwood.models.linear import Linear
from sapwood.models.mlp import MixtureMlp, Mlp
from sapwood.models.recurrent import DeltaMixer, ShortConvMixer, SsdMixer
from sapwood.models.weights import Weights


class Mixer(Protocol):
    """The half of a layer in which tokens see each other."""

    output: Linear

    def mix(self, x: Tensor, rotations: Sequence[Tensor | None], batch: Batch) -> Tensor:
        """[tokens, hidden] -> this rank's inputs of `output`. It applies the layer's norm.

        `rotations` are those of `ModelConfig.ropes`.
        """


class Layer(ABC):
    """The kinds differ in how the mixer's output and the MLP's reach the residual."""

    mixer: Mixer | None

    def mix(self, x: Tensor, rotations: Sequence[Tensor | None], batch: Batch) -> Tensor:
        return self.mixer.mix(x, rotations, batch) if self.mixer else x

    @abstractmethod
    def update(self, x: Tensor, mixed: Tensor, batch: Batch) -> Tensor:
        """All that follows `mix`, in which each token is alone. It may overwrite `x`."""


class PreNormLayer(Layer):
    """Each half norms its input, and its last product adds to the residual."""

    def __init__(self, config: ModelConfig, index: int, weights: Weights) -> None:
        own, name = config.layers[index], f"model.layers.{index}"
        self.parallel = config.spec.parallel
        self.mixer = None
        self.mlp: Mlp | MixtureMlp | None = None
        norm = None
        if own.mixer:
            if index or not config.spec.embedding_norm:
                norm = residual_norm(config, f"{name}.input_layernorm", weights)
            self.mixer = _mixer(config, index, norm, weights)
        if not (own.mixture or own.mlp_width):
            return
        if not self.parallel:
            norm = residual_norm(config, f"{name}.post_attention_layernorm", weights)
        self.mlp = (
            MixtureMlp(config, own.mixture, f"{name}.mlp", norm, weights)
            if own.mixture
            else Mlp(config, f"{name}.mlp", own.mlp_width, norm, weights)
        )

    def update(self, x: Tensor, mixed: Tensor, batch: Batch) -> Tensor:
        mixer, mlp, slots, adapters = self.mixer, self.mlp, batch.kv_slots, batch.adapter_slots
        if mixer and mlp and self.parallel:
            return mixer.output.apply(mixed, adapters, None, mlp.apply(x, x, slots, adapters))
        if mixer:
            x = mixer.output.apply(mixed, adapters, None, x)
        return mlp.apply(x, x, slots, adapters) if mlp else x


class PostNormLayer(Layer):
    """BERT's, in which each half's sum with the residual is normed."""

    mixer: Mixer

    def __init__(self, config: ModelConfig, index: int, weights: Weights) -> None:
        name = f"model.layers.{index}"
        self.ops = weights.ops
        self.mixer = _mixer(config, index, None, weights)
        self.mixer_norm = residual_norm(config, f"{name}.post_attention_layernorm", weights)
        self.mlp = Mlp(config, f"{name}.mlp", config.layers[index].mlp_width, None, weights)
        self.mlp_norm = residual_norm(config, f"{name}.post_mlp_layernorm", weights)

    def update(self, x: Tensor, mixed: Tensor, batch: Batch) -> Tensor:
        post_norm, adapters = self.ops.post_norm, batch.adapter_slots
        x = post_norm(self.mixer.output.apply(mixed, adapters), x, self.mixer_norm)
        return post_norm(self.mlp.apply(x, None, batch.kv_slots, adapters), x, self.mlp_norm)


class SandwichLayer(Layer):
    """Gemma's, which norms what it adds too. All its norms but the first lie in junctions:

    mixer -> junction -> MLP, and any experts beside it -> junction [-> input gate -> junction]
    """

    mixer: Mixer

    def __init__(self, config: ModelConfig, index: int, weights: Weights) -> None:
        own, name, eps = config.layers[index], f"model.layers.{index}", config.norm_eps

        def norms(*parts: str) -> tuple[Tensor, ...]:
            return tuple(residual_norm(config, f"{name}.{x}", weights).weight for x in parts)

        self.ops = weights.ops
        input_norm = residual_norm(config, f"{name}.input_layernorm", weights)
        self.mixer = _mixer(config, index, input_norm, weights)
        self.mlp = Mlp(config, f"{name}.mlp", own.mlp_width, None, weights)
        self.experts = self.input_gate = None
        next_norms, branch_norms = norms("pre_feedforward_layernorm"), norms()
        if own.mixture:
            self.experts = MixtureMlp(config, own.mixture, name, None, weights)
            next_norms += norms("pre_feedforward_layernorm_2", "router_norm")
            branch_norms = norms("post_feedforward_layernorm_1", "post_feedforward_layernorm_2")
        after_mixer, after_mlp = norms("post_attention_layernorm", "post_feedforward_layernorm")
        self.junctions = [
            Junction(after_mixer, eps, next_norms=next_norms),
            Junction(after_mlp, eps, branch_norms),
        ]
        if config.spec.layer_inputs:
            self.input_gate = InputGate(config, index, weights)
            self.junctions.append(Junction(norms("post_per_layer_input_norm")[0], eps))
        if config.spec.layer_scalars:
            scalar = weights.stack({f"{name}.layer_scalar": 1}, dtype=torch.float32)
            self.junctions[-1] = self.junctions[-1]._replace(scale=scalar)

    def update(self, x: Tensor, mixed: Tensor, batch: Batch) -> Tensor:
        add, junctions = self.ops.add_branches, self.junctions
        slots, adapters = batch.kv_slots, batch.adapter_slots
        x, *normed = add(x, junctions[0], self.mixer.output.apply(mixed, adapters))
        branches = [self.mlp.apply(normed[0], None, slots, adapters)]
        if self.experts:
            branches.append(self.experts.apply(normed[1], None, slots, adapters, normed[2]))
        (x,) = add(x, junctions[1], *branches)
        if self.input_gate:
            (x,) = add(x, junctions[2], self.input_gate.apply(x, batch))
        return x


def build_layer(config: ModelConfig, index: int, weights: Weights) -> Layer:
    if config.spec.norms_after:
        return PostNormLayer(config, index, weights)
    return (SandwichLayer if config.spec.post_norms else PreNormLayer)(config, index, weights)


def _mixer(config: ModelConfig, index: int, norm: Norm | None, weights: Weights) -> Mixer:
    spec = config.layers[index].mixer
    if config.is_encoder and isinstance(spec, AttentionSpec):
        return EncoderAttention(config, spec, index, norm, weights)
    assert norm is not None
    match spec:
        case ShortConvSpec():
            return ShortConvMixer(config, spec, index, norm, weights)
        case DeltaSpec():
            return DeltaMixer(config, spec, index, norm, weights)
        case SsdSpec():
            return SsdMixer(config, spec, index, norm, weights)
    assert isinstance(spec, AttentionSpec)
    return (LatentAttention if spec.latent else Attention)(config, spec, index, norm, weights)


def residual_norm(config: ModelConfig, name: str, weights: Weights) -> Norm:
    """Rather than scale all that the layers add, the decoder divides what it starts from.

    Only these norms read the sum, and with their epsilon divided too they give the same result.
    """
    eps = config.norm_eps / config.spec.residual_scale**2
    return weights.norm(name, config.hidden_size, eps, config.spec.norm)

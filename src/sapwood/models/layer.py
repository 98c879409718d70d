"""One layer: a mixer and an MLP, each with its norms and its residual."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from sapwood.kernels.interface import Norm
from sapwood.models.attention import Attention, LatentAttention
from sapwood.models.batch import Batch
from sapwood.models.config import ModelConfig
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


class Layer:
    def __init__(self, config: ModelConfig, index: int, weights: Weights) -> None:
        spec, own, name = config.spec, config.layers[index], f"model.layers.{index}"

        def norm(part: str) -> Norm:
            return residual_norm(config, f"{name}.{part}_layernorm", weights)

        self.ops = weights.ops
        self.parallel = spec.parallel
        self.mixer: Mixer | None = None
        self.mlp: Mlp | MixtureMlp | None = None
        self.post_norms = None
        if own.mixer:
            input_norm = norm("input")
            self.mixer = _mixer(config, index, input_norm, weights)
        if not (own.mixture or own.mlp_width):
            return
        if spec.post_norms:
            self.post_norms = norm("post_attention"), norm("post_feedforward")
            mlp_norm = norm("pre_feedforward")
        else:
            mlp_norm = input_norm if spec.parallel else norm("post_attention")
        self.mlp = (
            MixtureMlp(config, own.mixture, f"{name}.mlp", mlp_norm, weights)
            if own.mixture
            else Mlp(config, f"{name}.mlp", own.mlp_width, mlp_norm, weights)
        )

    def mix(self, x: Tensor, rotations: Sequence[Tensor | None], batch: Batch) -> Tensor:
        return self.mixer.mix(x, rotations, batch) if self.mixer else x

    def update(
        self, x: Tensor, mixed: Tensor, slots: Tensor | None, adapters: Tensor | None
    ) -> Tensor:
        """All that follows `mix`, in which each token is alone. It may overwrite `x`."""
        mixer, mlp = self.mixer, self.mlp
        if mixer and mlp and self.post_norms:
            x = self.ops.norm(mixer.output.apply(mixed, adapters), self.post_norms[0], x)
            return self.ops.norm(mlp.apply(x, None, slots, adapters), self.post_norms[1], x)
        if mixer and mlp and self.parallel:
            return mixer.output.apply(mixed, adapters, None, mlp.apply(x, x, slots, adapters))
        if mixer:
            x = mixer.output.apply(mixed, adapters, None, x)
        return mlp.apply(x, x, slots, adapters) if mlp else x


def _mixer(config: ModelConfig, index: int, norm: Norm, weights: Weights) -> Mixer:
    match spec := config.layers[index].mixer:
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

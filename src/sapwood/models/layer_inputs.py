"""Per-layer embeddings: beside the residual, a token gives each layer a small input of its own."""

from torch import Tensor

from sapwood.models.batch import Batch
from sapwood.models.config import ModelConfig
from sapwood.models.linear import Part
from sapwood.models.weights import Weights


class LayerEmbeddings:
    """Half comes from a table, by the token's id, and half from its ordinary embedding."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        hidden, width = config.hidden_size, config.spec.layer_inputs
        self.ops = weights.ops
        self.width = width
        total = config.num_layers * width
        table = Part.whole("model.embed_tokens_per_layer.weight", config.vocab_size, total)
        self.table = weights.linear("embedding", table)
        projection = Part.whole("model.per_layer_model_projection.weight", total, hidden)
        self.projection = weights.linear("projection", projection)
        # The projection is to be divided by the root of `hidden`, which only this epsilon notices.
        self.norm = weights.norm("model.per_layer_projection_norm", width, config.norm_eps * hidden)

    def apply(self, x: Tensor, batch: Batch) -> Tensor:
        """`Batch.layer_inputs`. An image's tokens have the id 0, which is that of padding."""
        width, adapters = self.width, batch.adapter_slots
        looked_up = self.table.embed(batch.token_ids, adapters).mul_(width**0.5).view(-1, width)
        both = self.ops.norm(
            self.projection.apply(x, adapters).view(-1, width), self.norm, looked_up
        )
        return both.mul_(0.5**0.5).view(len(x), -1)


class InputGate:
    """Lets as much of a layer's own input through as the residual asks. Every rank has it whole."""

    def __init__(self, config: ModelConfig, index: int, weights: Weights) -> None:
        hidden, width, name = config.hidden_size, config.spec.layer_inputs, f"model.layers.{index}"
        self.ops = weights.ops
        self.columns = slice(index * width, (index + 1) * width)
        gate = Part.whole(f"{name}.per_layer_input_gate.weight", width, hidden)
        self.gate = weights.linear("projection", gate, activation=config.spec.activation)
        output = Part.whole(f"{name}.per_layer_projection.weight", hidden, width)
        self.output = weights.linear("projection", output)

    def apply(self, x: Tensor, batch: Batch) -> Tensor:
        assert batch.layer_inputs is not None
        gates, inputs = self.gate.apply(x, batch.adapter_slots), batch.layer_inputs[:, self.columns]
        return self.output.apply(self.ops.multiply(gates, inputs), batch.adapter_slots)

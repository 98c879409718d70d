"""The ways in which a family may differ from Llama. Each default is Llama's."""

from typing import Literal, NamedTuple

from sapwood.kernels.interface import Activation, Routing
from sapwood.protocol.errors import StartupError

NormKind = Literal["rms", "rms_plus_one", "layer", "layer_unbiased"]


class Latent(NamedTuple):
    """Attention whose keys and values are all projections of one short vector for each token."""

    rank: int
    query_rank: int | None  # None: queries are projected in one step
    plain_size: int  # the part of a query or a key that is not rotated
    rotary_size: int
    value_size: int
    interleaved: bool = False  # whether rope's pairs are neighbours, rather than half apart


class Mixture(NamedTuple):
    """Routed experts in place of the MLP."""

    layers: frozenset[int]
    num_experts: int
    width: int  # of each expert
    routing: Routing
    biased: bool = False  # whether the checkpoint has a bias for choosing experts
    shared_width: int = 0  # of an MLP that every token also passes through
    shared_gate: bool = False  # whether a learned sigmoid weighs that one
    has_biases: bool = False  # on the router's logits, and on both products of each expert
    has_scales: bool = False  # whether each expert's weight has a learned factor
    latent_width: int = 0  # if the routed experts work on a projection of their input

    def num_parameters(self, hidden: int, gated: bool) -> tuple[int, int]:
        """Of its matrices: those that every token uses, and the routed experts'."""
        rows = self.num_experts + self.shared_gate + 2 * self.latent_width
        routed = self.num_experts * (2 + gated) * self.width * (self.latent_width or hidden)
        return hidden * (rows + (2 + gated) * self.shared_width), routed

    def check(self) -> None:
        routing = self.routing
        group_size, left_over = divmod(self.num_experts, routing.num_groups)
        if left_over or routing.num_chosen_groups > routing.num_groups:
            raise StartupError(
                f"the model's n_group ({routing.num_groups}) must divide its {self.num_experts} "
                f"experts, and be at least its topk_group ({routing.num_chosen_groups})"
            )
        if routing.num_chosen > (num_open := group_size * routing.num_chosen_groups):
            raise StartupError(
                f"the model's config gives each token {routing.num_chosen} experts, "
                f"but only {num_open} to choose from"
            )


class ArchitectureSpec(NamedTuple):
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False

    norm: NormKind = "rms"
    head_norms: bool = False  # on each query and key, before it is rotated
    joint_norms: bool = False  # instead, one on all of a token's queries, and one on all its keys
    post_norms: bool = False  # on the output of attention and of the MLP
    layer_scalars: bool = False  # with those, whether a learned number scales each layer's result
    layer_inputs: int = 0  # and the width of the input that a token gives each layer of its own
    embedding_norm: bool = False  # which stands in for the first layer's own
    norms_after: bool = False  # on each sum with the residual, in place of all others
    parallel: bool = False  # whether the MLP reads attention's input, rather than its result

    activation: Activation = "silu"
    gated: bool = True
    learned_positions: int = 0  # the rows of a table that is added to the embeddings
    padding_position: int | None = None  # the padding's id and row. Other tokens' rows follow it.
    token_types: int = 0  # the rows of another such table, whose second marks a pair's second text
    distance_buckets: int = 0  # of a learned bias on attention's scores

    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what attention and the MLP add
    logit_scale: float = 1.0
    attention_cap: float | None = None
    logit_cap: float | None = None

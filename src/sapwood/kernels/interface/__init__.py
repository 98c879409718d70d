"""What a backend provides. `reference` defines the right results; the others are tested on it."""

from sapwood.kernels.interface.attention import (
    PLAIN_QKV,
    Attend,
    AttentionBackend,
    FusedAttend,
    Heads,
    LatentProjections,
    LayerCache,
    Projected,
    QkvLayout,
    StepLimits,
    at_column,
)
from sapwood.kernels.interface.ops import Ops
from sapwood.kernels.interface.sampling import DRAW, NO_TOKEN, Sample, SamplerState, SampleUploaded
from sapwood.kernels.interface.uploads import upload
from sapwood.kernels.interface.weights import (
    Activation,
    ExpertAdapters,
    Experts,
    Junction,
    LoraSlots,
    Matrix,
    Norm,
    Quantized,
    Routing,
    SharedExpert,
    by_rows,
)

__all__ = [
    "DRAW",
    "NO_TOKEN",
    "PLAIN_QKV",
    "Activation",
    "Attend",
    "AttentionBackend",
    "ExpertAdapters",
    "Experts",
    "FusedAttend",
    "Heads",
    "Junction",
    "LatentProjections",
    "LayerCache",
    "LoraSlots",
    "Matrix",
    "Norm",
    "Ops",
    "Projected",
    "QkvLayout",
    "Quantized",
    "Routing",
    "Sample",
    "SampleUploaded",
    "SamplerState",
    "SharedExpert",
    "StepLimits",
    "at_column",
    "by_rows",
    "upload",
]

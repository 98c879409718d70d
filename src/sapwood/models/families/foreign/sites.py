"""Finds the modules of a model of transformers whose matrices an adapter can change."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from sapwood.kernels.interface import Ops
from sapwood.models.linear import Kind, Linear, Part

_LAYERS = nn.Linear, Conv1D, nn.Embedding  # what PEFT's `target_modules` can name
_CASTS = Tensor.float, Tensor.to, Tensor.type


class Site(NamedTuple):
    """A module that takes each token as one row, and so can give each its own adapter."""

    # A router is a module that multiplies by its own matrix, and goes on to choose.
    role: Literal["linear", "head", "table", "router", "experts"]
    shape: tuple[int, ...]  # [outputs, inputs]; [entries, outputs]; [experts, hidden, width]
    is_gated: bool = False  # for experts

    def linears(self, name: str, ops: Ops) -> list[Linear]:
        """Without matrices. Those of experts have the parts that the shared decoder's would."""
        if self.role != "experts":
            kinds: dict[str, Kind] = {"head": "head", "table": "embedding"}
            part = Part.whole(f"{name}.weight", *self.shape)
            return [Linear(ops, kinds.get(self.role, "projection"), [part])]
        count, hidden, width = self.shape

        def stack(projections: list[str], *shape: int) -> Linear:
            names = (f"{name}.{i}.{each}.weight" for i in range(count) for each in projections)
            return Linear(ops, "experts", [Part.whole(x, *shape) for x in names], num_stacked=count)

        ups = ["gate_proj", "up_proj"] if self.is_gated else ["up_proj"]
        return [stack(ups, width, hidden), stack(["down_proj"], hidden, width)]


class ProductsOf(TorchFunctionMode):
    """Shows the input and the result of each `F.linear` by a module's weight, cast or not."""

    def __init__(self, module: nn.Module, show: Callable[[Tensor, Tensor], object]) -> None:
        self._weights, self._show = [getattr(module, "weight", object())], show

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        are_weights = [any(x is weight for weight in self._weights) for x in args[:2]]
        if func in _CASTS and are_weights[0]:
            self._weights.append(result)
        elif func is F.linear and are_weights == [False, True]:
            self._show(args[0], result)
        return result


class Survey:
    """Watches a model while it runs once, on `num_tokens`."""

    def __init__(self, model: Any, num_tokens: int) -> None:
        self._model, self._num_tokens = model, num_tokens
        self.ran: dict[str, Site | None] = {}  # each module that has a matrix of its own
        for name, module in model.named_modules():
            if any(x.ndim > 1 for x in module.parameters(recurse=False)):
                module.forward = partial(self._run, name, module, module.forward)

    @property
    def idle(self) -> frozenset[str]:
        """The layers that were never called."""
        layers = (name for name, x in self._model.named_modules() if isinstance(x, _LAYERS))
        return frozenset(layers).difference(self.ran)

    def _run(self, name: str, module: Any, forward: Any, *args: Any, **options: Any) -> Any:
        products: list[Tensor] = []
        with ProductsOf(module, lambda _, y: products.append(y)):
            y = forward(*args, **options)
        site = self._read_call(module, args, y, products) if args else None
        self.ran[name] = site if self.ran.get(name, site) == site else None
        return y

    def _read_call(self, module: Any, args: Any, y: Any, products: list[Tensor]) -> Site | None:
        x = args[0]

        def has_row_each(*tensors: Any) -> bool:
            return all(
                isinstance(each, Tensor) and each.shape[:-1].numel() == self._num_tokens
                for each in tensors
            )

        if hasattr(module, "has_gate"):  # it follows transformers' interface for experts
            stack = module.down_proj.mT if module.is_transposed else module.down_proj
            is_plain = has_row_each(x) and not module.has_bias
            return Site("experts", stack.shape, module.has_gate) if is_plain else None
        if isinstance(module, nn.Embedding):
            # OPT's positions take a mask first, which PEFT would look up as if it were ids.
            is_lookup = len(args) == 1 and isinstance(x, Tensor) and has_row_each(x[..., None], y)
            return Site("table", module.weight.shape) if is_lookup else None
        if isinstance(module, _LAYERS) and has_row_each(x, y):
            is_head = module is self._model.get_output_embeddings()
            return Site("head" if is_head else "linear", (y.shape[-1], x.shape[-1]))
        is_router = len(products) == 1 and has_row_each(*products)
        return Site("router", module.weight.shape) if is_router else None

"""This module routes one layer through gemmgen, by methods that are set on the layer and not on its class.

The layer keeps its type, by which quantizers and adapters recognize it. A method that is set on an instance
would stay bound to the original in a copy, so the layer also gets its own ways to be copied and replicated.
A module of experts, and a causal model whose loss is fused, get their methods in the same way.
"""

import functools
import inspect
import weakref
from typing import Any

import torch
import torch.nn.functional as F  # TorchScript looks up this name of `Linear.forward` here.
from torch import Tensor, nn

from gemmgen.errors import UsageError
from gemmgen.torch.layer_calls import run_layer
from gemmgen.torch.loss_models import is_model, run_model
from gemmgen.torch.moe.models import is_experts, run_experts

CONV1D_HOME = "transformers.pytorch_utils"

# These are the attributes that a routed layer gets, and the methods of `_RouteBase` that they hold.
_METHODS = {"forward": "forward", "__reduce_ex__": "reduce", "_replicate_for_data_parallel": "replicate"}


class _RouteBase:
    """This holds one layer's methods. It refers to the layer weakly, so a deleted model is freed at once.

    They must be ordinary bound methods. torch.compile knows any other callable by its identity, and would
    compile each of a model's equal blocks anew.
    """

    def __init__(self, layer: nn.Module) -> None:
        self._layer = weakref.ref(layer)

    def layer(self) -> nn.Module:
        layer = self._layer()
        if layer is None:
            raise UsageError("this is a method of a patched layer that is gone; keep the layer itself")
        return layer

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        """`copy` and `pickle` call this for the layer."""
        layer = self.layer()
        state = {name: value for name, value in layer.__getstate__().items() if not _is_ours(name, value)}
        return new_routed, (type(layer),), state

    def replicate(self) -> nn.Module:
        """`torch.nn.DataParallel` calls this for each GPU."""
        layer = self.layer()
        replica = type(layer)._replicate_for_data_parallel(layer)
        route(replica)
        return replica

    def __reduce__(self) -> tuple[Any, ...]:
        return new_route, (self.layer(),)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


def _conv1d(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.addmm(bias, x.view(-1, x.size(-1)), weight).view(x.size()[:-1] + weight.shape[1:])


@functools.cache
def _route_class(base: Any) -> type[_RouteBase]:
    formula, k_axis, keyword = (_linear, 1, "input") if base is nn.Linear else (_conv1d, 0, "x")

    class Route(_RouteBase):
        # `inspect` and TorchScript find the signature and the source of the class's own method.
        @functools.wraps(base.forward, assigned=())
        def forward(self, *arguments: Any, **keywords: Any) -> Any:
            layer = self.layer()
            kind, parameters = type(layer), layer._parameters
            x = arguments[0] if arguments else keywords.get(keyword)
            is_sound = x is not None and len(arguments) + len(keywords) == 1
            # A tool may have given the layer another class since, or kept this method after `unpatch`.
            if not (is_sound and (kind is base or kind.forward is base.forward) and is_routed(layer)):
                return kind.forward(layer, *arguments, **keywords)
            if kind is base and "weight" in parameters and "bias" in parameters:
                # This is ten times as fast as `Module.__getattr__`.
                return run_layer(formula, k_axis, x, parameters["weight"], parameters["bias"])
            return run_layer(formula, k_axis, x, layer.weight, layer.bias)

    return Route


@functools.cache
def _model_route_class(original: Any) -> type[_RouteBase]:
    position = list(inspect.signature(original).parameters).index("labels") - 1

    class ModelRoute(_RouteBase):
        # transformers reads the signature, to know which of a batch's columns and options to pass.
        @functools.wraps(original, assigned=("__doc__",))
        def forward(self, *arguments: Any, **keywords: Any) -> Any:
            # For mixed precision, accelerate binds this function to the model itself.
            model = self.layer() if isinstance(self, _RouteBase) else self
            labels = arguments[position] if position < len(arguments) else keywords.get("labels")
            return run_model(type(model).forward, model, labels is not None, arguments, keywords)

    return ModelRoute


@functools.cache
def _experts_route_class(original: Any) -> type[_RouteBase]:
    names = list(inspect.signature(original).parameters)[1:]

    class ExpertsRoute(_RouteBase):
        @functools.wraps(original, assigned=("__doc__",))
        def forward(self, *arguments: Any, **keywords: Any) -> Any:
            layer = self.layer()
            inputs = [*arguments, *[keywords[name] for name in names[len(arguments) :] if name in keywords]]
            is_sound = len(inputs) == len(arguments) + len(keywords) == 3 and is_routed(layer)
            result = run_experts(layer, *inputs) if is_sound and type(layer).forward is original else None
            return type(layer).forward(layer, *arguments, **keywords) if result is None else result

    return ExpertsRoute


def new_route(layer: nn.Module) -> _RouteBase:
    """Return the holder of the layer's methods. Pickles of patched models may name this function."""
    if is_model(layer):
        return _model_route_class(type(layer).forward)(layer)
    if is_experts(layer):
        return _experts_route_class(type(layer).forward)(layer)
    base = next((kind for kind in type(layer).__mro__ if kind.__module__ == CONV1D_HOME), nn.Linear)
    return _route_class(base)(layer)


def _is_ours(name: str, value: object) -> bool:
    return name in _METHODS and isinstance(getattr(value, "__self__", None), _RouteBase)


def is_routed(layer: nn.Module) -> bool:
    return "__reduce_ex__" in layer.__dict__


def has_foreign_forward(layer: nn.Module) -> bool:
    """Return whether something other than gemmgen has set a `forward` on the layer itself."""
    return "forward" in vars(layer) and not _is_ours("forward", layer.forward)


def route(layer: nn.Module) -> None:
    """Route a linear layer, experts or a causal model. A later wrapper of its `forward` stays in place."""
    holder = new_route(layer)
    for name, method in _METHODS.items():
        if name != "forward" or not has_foreign_forward(layer):
            vars(layer)[name] = getattr(holder, method)


def unroute(layer: nn.Module) -> None:
    for name in [name for name, value in vars(layer).items() if _is_ours(name, value)]:
        del vars(layer)[name]


def new_routed(kind: type[nn.Module]) -> nn.Module:
    """Return a routed layer that has no state yet. Pickles of patched models name this function."""
    layer = object.__new__(kind)
    route(layer)
    return layer

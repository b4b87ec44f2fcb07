"""This module runs transformers' modules of experts, for `patch` and for `experts_implementation`."""

import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from gemmgen.torch.moe.activations import GPT_OSS
from gemmgen.torch.moe.importing import when_imported
from gemmgen.torch.moe.layer import experts_objection, run_kernels
from gemmgen.torch.private import has_autocast
from gemmgen.torch.support import is_exporting, is_plain

_HOME = "transformers.integrations.moe"
_CURVE_HOMES = ("transformers.activations", "torch.nn.modules.activation")
# These are the activations for each class of `act_fn`, without a gate and with one.
_CURVES = {
    "SiLU": ("silu", "swiglu"),
    "SiLUActivation": ("silu", "swiglu"),
    "GELUActivation": ("gelu", "geglu"),
    "GELUTanh": ("gelu_tanh", "geglu_tanh"),
    "NewGELUActivation": ("gelu_tanh", "geglu_tanh"),
    "ReLU": ("relu", "reglu"),
    "ReLUSquaredActivation": ("relu2", ""),
}


def is_experts(module: nn.Module) -> bool:
    """Return whether the module's `forward` is the one that chooses among transformers' implementations."""
    return getattr(type(module).forward, "__globals__", {}).get("__name__") == _HOME


def _has_gate(module: nn.Module) -> bool:
    return bool(getattr(module, "has_gate", True))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _class_activation(kind: Any, curve: type, has_gate: bool) -> str:
    gate = getattr(kind._apply_gate, "__qualname__", "")
    if has_gate and gate != "_default_apply_gate":
        return "gpt_oss" if gate == "GptOssExperts._apply_gate" else ""
    return _CURVES.get(curve.__name__, ("", ""))[has_gate] if curve.__module__ in _CURVE_HOMES else ""


def activation_of(module: nn.Module) -> str:
    """Return the name of the module's activation, or an empty string if `experts` has none like it."""
    act_fn = getattr(module, "act_fn", None)
    curve = nn.SiLU if act_fn is nn.functional.silu else type(act_fn)
    name = _class_activation(type(module), curve, _has_gate(module))
    if name == "gpt_oss" and (module.alpha != GPT_OSS.alpha or module.limit != GPT_OSS.limit):
        return ""
    return "" if "_apply_gate" in module.__dict__ else name


def weight_names(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if _has_gate(module) else "up_proj", "down_proj"


def _parameters(module: nn.Module) -> tuple[Any, ...]:
    """Return the two weights and the two biases, as the module holds them."""
    first = weight_names(module)[0]
    weights = getattr(module, first, None), getattr(module, "down_proj", None)
    biases = (getattr(module, f"{first}_bias"), module.down_proj_bias) if module.has_bias else (None, None)
    return *weights, *biases


def _kind_objection(module: nn.Module, activation: str, parameters: tuple[Any, ...]) -> str:
    if getattr(module, "has_post_expert_norm", False):
        return "it normalizes each expert's result"
    if not activation:
        return f"{type(module).__name__} has an activation or a gate that gemmgen lacks"
    for number, tensor in enumerate(parameters):
        if (tensor is not None or number < 2) and not (isinstance(tensor, Tensor) and is_plain(tensor)):
            return f"its weights are not plain dense tensors ({type(tensor).__name__})"
    return ""


def structure_objection(module: nn.Module) -> str:
    """Return why gemmgen cannot run the module on any device and in any type, or an empty string."""
    return _kind_objection(module, activation_of(module), _parameters(module))


def _objection(module: nn.Module, activation: str, parameters: tuple[Any, ...]) -> str:
    return _kind_objection(module, activation, parameters) or experts_objection(
        parameters[1], parameters[1].dtype
    )


def module_objection(module: nn.Module) -> str:
    """Return why gemmgen cannot run the module as it is now, or an empty string."""
    return _objection(module, activation_of(module), _parameters(module))


def run_experts(module: nn.Module, x: Tensor, index: Tensor, weights: Tensor) -> Tensor | None:
    """Return the module's result, or None to leave the call to transformers."""
    activation, parameters = activation_of(module), _parameters(module)
    if _objection(module, activation, parameters) or is_exporting():
        return None
    gate_up, down, gate_up_bias, down_bias = parameters
    if x.dtype is not down.dtype and not has_autocast():
        return None
    if module.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    result = run_kernels((x, gate_up, down, index, weights, gate_up_bias, down_bias), activation)
    return result if result is None or result.dtype is x.dtype else result.to(x.dtype)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn(reason: str) -> None:
    warnings.warn(f"gemmgen leaves these experts to transformers' grouped_mm, since {reason}", stacklevel=2)


def _implementation(otherwise: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def gemmgen_experts_forward(
        self: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        if (result := run_experts(self, hidden_states, top_k_index, top_k_weights)) is not None:
            return result
        if reason := module_objection(self):
            _warn(reason)
        return otherwise(self, hidden_states, top_k_index, top_k_weights)

    return gemmgen_experts_forward


def _register(home: ModuleType) -> None:
    if functions := getattr(home, "ALL_EXPERTS_FUNCTIONS", None):
        functions.register("gemmgen", _implementation(functions["grouped_mm"]))


def register() -> None:
    """Offer `experts_implementation="gemmgen"`, without importing transformers for those who never do."""
    when_imported(_HOME, _register)

"""These are the classes that a layer takes on when its weights are quantized in place."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gemmgen.runtime.weights import PackedWeight
from gemmgen.torch.quantized.experts import StoredWeight, quantized_experts
from gemmgen.torch.quantized.forms import form_text, read_form
from gemmgen.torch.quantized.linear import quantized_linear
from gemmgen.torch.routing import unroute

_FORM = "_form"  # after a weight's name in a state dict


class QuantizedModule(nn.Module):  # type: ignore[misc]
    """Each packed weight is a frozen int8 parameter, so a change of the model's type leaves it alone.

    A state dict has each one's form beside it, as the bytes of a line of text.
    """

    forms: dict[str, str]  # by the parameter's name

    @classmethod
    def take_over(cls, layer: nn.Module, weights: Mapping[str, PackedWeight]) -> Any:
        unroute(layer)
        layer.__class__ = cls
        layer.forms = {name: form_text(weight.form) for name, weight in weights.items()}
        for name, weight in weights.items():
            setattr(layer, name, nn.Parameter(weight.data, requires_grad=False))
        return layer

    def weight_count(self) -> int:
        sizes = (
            (getattr(self, name).shape[:-2].numel(), read_form(form)) for name, form in self.forms.items()
        )
        return sum(matrices * form.n * form.k for matrices, form in sizes)

    def extra_repr(self) -> str:
        forms = {name: read_form(form) for name, form in self.forms.items()}
        return "; ".join(f"{name}: {x.n} x {x.k} of {x.quantization}" for name, x in forms.items())

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, form in self.forms.items():
            destination[prefix + name + _FORM] = torch.tensor(
                list(form.encode()), dtype=torch.uint8, device="cpu"
            )

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Bytes of another form may have the same shape, so they are refused before any is copied."""
        *_, errors = others
        for name, form in self.forms.items():
            saved = state.pop(prefix + name + _FORM, None)
            text = "not quantized" if saved is None else bytes(saved.tolist()).decode(errors="replace")
            if prefix + name in state and text != form:
                errors.append(f"{prefix}{name} is {text} in the state dict, but {form} in the model")
                return
        super()._load_from_state_dict(state, prefix, *others)


class QuantizedLinear(QuantizedModule, nn.Linear):  # type: ignore[misc]
    """It is a `Linear`, so that adapters such as LoRA know it."""

    @classmethod
    def adopt(cls, layer: nn.Module, weight: PackedWeight, input_order: Tensor | None = None) -> None:
        """The layer will multiply `x[..., input_order]` by the weight."""
        layer = cls.take_over(layer, {"weight": weight})
        layer.out_features, layer.in_features = weight.shape
        layer.register_buffer("input_order", input_order)

    def forward(self, input: Tensor) -> Tensor:
        x = input if self.input_order is None else input.index_select(-1, self.input_order)
        return quantized_linear(x, self.weight, self.bias, self.forms["weight"])


class QuantizedExperts(QuantizedModule):
    """It stands for one of transformers' modules of experts, and keeps the names of its parameters."""

    @classmethod
    def adopt(cls, module: nn.Module, weights: Mapping[str, PackedWeight], activation: str) -> None:
        """`weights` are the first projection's and then `down_proj`, each experts x outputs x inputs."""
        module = cls.take_over(module, weights)
        module.activation, module.shapes = activation, [weight.shape for weight in weights.values()]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        first, second = [
            StoredWeight(getattr(self, name), self.forms[name], self.shapes[number])
            for number, name in enumerate(self.forms)
        ]
        biases = [getattr(self, f"{name}_bias") if self.has_bias else None for name in self.forms]
        result = quantized_experts(
            hidden_states, first, second, (top_k_index, top_k_weights, *biases), self.activation
        )
        return result.to(hidden_states.dtype)

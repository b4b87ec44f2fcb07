"""These are the classes that a layer takes on when its weights are quantized in place."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from gemmgen.errors import UsageError
from gemmgen.quantized.layer import LayerTensors, QuantizedLayer
from gemmgen.quantized.saved import read_saved, saved_arrays, saved_name
from gemmgen.runtime.weights import packed_from
from gemmgen.torch.quantized.blocks import BlockForm, BlockWeight
from gemmgen.torch.quantized.experts import StoredWeight, quantized_experts
from gemmgen.torch.quantized.forms import (
    Weight,
    as_weight,
    describe,
    fits_blocks,
    form_text,
    read_form,
    unpacked,
)
from gemmgen.torch.quantized.linear import quantized_linear
from gemmgen.torch.routing import unroute


class QuantizedModule(nn.Module):  # type: ignore[misc]
    """Each packed weight is a frozen int8 parameter, so a change of the model's type leaves it alone.

    A state dict has the plain arrays in its place. They are copies in host memory, so that saving a model
    needs no room on the GPU.
    """

    forms: dict[str, str]  # by the parameter's name
    input_order: Tensor | None  # the first weight multiplies `x[..., input_order]`

    @classmethod
    def take_over(cls, layer: nn.Module, weights: Mapping[str, Weight], input_order: Tensor | None) -> Any:
        unroute(layer)
        layer.__class__ = cls
        layer.forms = {name: form_text(weight.form) for name, weight in weights.items()}
        for name, weight in weights.items():
            setattr(layer, name, nn.Parameter(weight.data, requires_grad=False))
        layer.register_buffer("input_order", input_order, persistent=False)
        return layer

    def _weight(self, name: str) -> Weight:
        return as_weight(getattr(self, name).detach(), self.forms[name])

    def _order_of(self, name: str) -> Tensor | None:
        return self.input_order if name == next(iter(self.forms)) else None

    def weight_count(self) -> int:
        return sum(math.prod(self._weight(name).shape) for name in self.forms)

    def extra_repr(self) -> str:
        return "; ".join(f"{name}: {describe(read_form(form))}" for name, form in self.forms.items())

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Tracers pass `keep_vars`, to get the parameters themselves."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self.forms:
            if not (keep_vars or getattr(self, name).is_meta):
                del destination[prefix + name]
                for suffix, array in saved_arrays(unpacked(self._weight(name), self._order_of(name))).items():
                    destination[saved_name(prefix + name) + suffix] = array.to("cpu", copy=True)

    def _packed_alike(self, name: str, layer: QuantizedLayer) -> Tensor:
        """Return a saved weight's bytes, if it is of this one's form. Another form's may have their shape."""
        own = self._weight(name)
        takes_blocks = isinstance(own.form, BlockForm) and fits_blocks(layer)
        weight = BlockWeight.of(layer.weight) if takes_blocks else packed_from(layer.weight)
        if weight.form != own.form or weight.shape != own.shape:
            saved, wanted = (" x ".join([*map(str, x.shape[:-2]), describe(x.form)]) for x in (weight, own))
            raise UsageError(f"it is {saved}, but the model's is {wanted}")
        if (layer.permutation is None) != (self._order_of(name) is None):
            raise UsageError("only one of it and the model's has an activation order")
        return weight.data

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """PyTorch's own method copies the packed bytes, so a captured graph sees the new weights."""
        *_, unexpected, errors = others
        for name in self.forms:
            key, stem, device = prefix + name, saved_name(prefix + name), getattr(self, name).device
            found = {
                each.removeprefix(stem): state.pop(each) for each in [*state] if each.startswith(f"{stem}.")
            }
            try:
                if key in state:
                    raise UsageError(
                        "the model's is quantized, and takes the arrays that its state_dict() gives"
                    )
                if found:
                    tensors = LayerTensors({suffix: array.to(device) for suffix, array in found.items()})
                    state[key] = self._packed_alike(name, layer := read_saved(tensors))
                    unexpected += [stem + suffix for suffix in sorted(tensors.unread)]
                    if (order := self._order_of(name)) is not None:
                        order.copy_(layer.permutation)
            except UsageError as error:
                errors.append(f"cannot load {key}: {error}")
                return
        super()._load_from_state_dict(state, prefix, *others)


class QuantizedLinear(QuantizedModule, nn.Linear):  # type: ignore[misc]
    """It is a `Linear`, so that adapters such as LoRA know it."""

    @classmethod
    def adopt(cls, layer: nn.Module, weight: Weight, input_order: Tensor | None = None) -> None:
        layer = cls.take_over(layer, {"weight": weight}, input_order)
        layer.out_features, layer.in_features = weight.shape

    def forward(self, input: Tensor) -> Tensor:
        order = self.input_order
        # An input of another width goes on as it is, to be refused.
        x = input if order is None or input.shape[-1] != self.in_features else input.index_select(-1, order)
        return quantized_linear(x, self.weight, self.bias, self.forms["weight"])


class QuantizedExperts(QuantizedModule):
    """It stands for one of transformers' modules of experts, and keeps the names of its parameters."""

    @classmethod
    def adopt(
        cls,
        module: nn.Module,
        weights: Mapping[str, Weight],
        activation: str,
        input_order: Tensor | None = None,
    ) -> None:
        """`weights` are the first projection's and then `down_proj`, each experts x outputs x inputs."""
        module = cls.take_over(module, weights, input_order)
        module.activation, module.shapes = activation, [weight.shape for weight in weights.values()]

    def _run(self, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        first, second = [
            StoredWeight(getattr(self, name), self.forms[name], self.shapes[number])
            for number, name in enumerate(self.forms)
        ]
        biases = [getattr(self, f"{name}_bias") if self.has_bias else None for name in self.forms]
        return quantized_experts(x, first, second, (index, weights, *biases), self.activation)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self.input_order is None:
            return self._run(hidden_states, top_k_index, top_k_weights).to(hidden_states.dtype)
        # Each expert has its own order of inputs, so each of a token's choices becomes a token itself.
        orders = self.input_order[top_k_index.long().clamp(0, len(self.input_order) - 1)].long()
        rows = hidden_states[:, None].expand(orders.shape).gather(2, orders).flatten(0, 1)
        results = self._run(rows, top_k_index.reshape(-1, 1), top_k_weights.reshape(-1, 1))
        return results.view(orders.shape).sum(1).to(hidden_states.dtype)

"""This module quantizes a model's layers in place, for `patch`."""

from collections import Counter
from collections.abc import Iterable

from torch import nn

from gemmgen.errors import UsageError
from gemmgen.quantized.formats import format_named
from gemmgen.runtime.weights import quantize
from gemmgen.torch.loss_models import is_causal_model
from gemmgen.torch.moe.models import activation_of, is_experts, structure_objection, weight_names
from gemmgen.torch.quantized.modules import QuantizedExperts, QuantizedLinear
from gemmgen.torch.support import is_plain


class Quantizer:
    def __init__(self, model: nn.Module, format: str, group_size: int | None, keeps_heads: bool) -> None:
        """A group size must suit every layer, so it cannot be a layer's K."""
        row = format_named(format)
        row.check_group_size(group_size, k=None)
        self._format, self._group_size = row.name, group_size
        self.left: dict[str, str] = {}
        self._holders = Counter(id(each) for module in model.modules() for each in module.parameters(False))
        causal = (each for each in model.modules() if keeps_heads and is_causal_model(each))
        self._heads = {id(each.get_output_embeddings()) for each in causal}

    def _objection(self, layer: nn.Module, names: Iterable[str]) -> str:
        if is_experts(layer) and (reason := structure_objection(layer)):
            return reason
        for weight in (getattr(layer, name) for name in names):
            if (
                not (is_plain(weight) and weight.is_floating_point() and weight.itemsize > 1)
                or weight.is_meta
            ):
                return "its weight is not a plain tensor of real numbers"
            if not isinstance(weight, nn.Parameter):
                return "its weight is computed from other parameters"
            if self._holders[id(weight)] > 1:
                return "its weight is tied to another module's, which would keep its memory"
        return "the fused loss needs its weight as it is" if id(layer) in self._heads else ""

    def convert(self, name: str, layer: nn.Module) -> None:
        """Quantize a layer on its device, or else note why it stays as it is."""
        names = weight_names(layer) if is_experts(layer) else ("weight",)
        if reason := self._objection(layer, names):
            self.left[name] = reason
            return
        is_transposed = layer.is_transposed if is_experts(layer) else not isinstance(layer, nn.Linear)
        tensors = {each: getattr(layer, each).detach() for each in names}
        try:
            weights = {
                each: quantize(x.mT if is_transposed else x, self._format, group_size=self._group_size)
                for each, x in tensors.items()
            }
        except UsageError as error:
            # Raising here would leave the caller half a model, with no report of which half.
            self.left[name] = f"its {error}"
            return
        if is_experts(layer):
            QuantizedExperts.adopt(layer, weights, activation_of(layer))
        else:
            QuantizedLinear.adopt(layer, weights["weight"])


def turn_off_fast_paths(model: nn.Module) -> None:
    """In inference, PyTorch's encoder reads its layers' weights itself, and cannot read packed ones."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and _has_quantized_layers(module):
            module.activation_relu_or_gelu = 0  # which only the fast path reads
        elif isinstance(module, nn.TransformerEncoder) and _has_quantized_layers(module):
            module.use_nested_tensor = False


def _has_quantized_layers(module: nn.Module) -> bool:
    return any(isinstance(each, QuantizedLinear) for each in module.modules())

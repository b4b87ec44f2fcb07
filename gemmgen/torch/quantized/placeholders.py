"""Placeholders carry a checkpoint's quantized weights through transformers' loader.

transformers loads the model as if it were not quantized, but gets a placeholder for each quantized weight:
one NaN, repeated to the weight's shape. So it renames the tensors and checks their shapes as it always does,
and no 16-bit weight ever exists. Each placeholder is then found by its address, and replaced.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gemmgen.errors import UsageError
from gemmgen.language.messages import abridged
from gemmgen.quantized import saved
from gemmgen.quantized.checkpoint import Checkpoint
from gemmgen.torch.moe.models import activation_of, is_experts, structure_objection, weight_names
from gemmgen.torch.quantized.forms import Weight, packed, unpacked
from gemmgen.torch.quantized.modules import QuantizedExperts, QuantizedLinear
from gemmgen.torch.quantized.stacking import read_weights
from gemmgen.torch.routing import CONV1D_HOME

# These methods store stacked experts as outputs x inputs, however the model holds them.
_OUTPUTS_FIRST = ("mxfp4", saved.METHOD)


@dataclass(frozen=True)
class Loaded:
    name: str
    weight: Weight
    input_order: Tensor | None
    placeholder: Tensor
    is_transposed: bool  # of the placeholder
    bias: Tensor | None


def _is_conv1d(module: nn.Module) -> bool:
    return type(module).__module__ == CONV1D_HOME and type(module).__name__ == "Conv1D"


def _transposed_endings(outline: nn.Module, method: str) -> tuple[str, ...]:
    """Return how the names of the weights end that the model holds as inputs x outputs."""
    endings = set()
    for name, module in outline.named_modules():
        if _is_conv1d(module):
            endings.add(".".join([*name.split(".")[-2:], "weight"]))
        elif is_experts(module) and module.is_transposed and method in _OUTPUTS_FIRST:
            endings.update(weight_names(module))
    return tuple(endings)


def load_weights(
    checkpoint: Checkpoint, outline: nn.Module, state: dict[str, Tensor], like: Tensor
) -> dict[int, Loaded]:
    """Pack each weight, and put its placeholder into `state`. Return them by the placeholders' addresses.

    `outline` is the model on the meta device. `like` has the weights' device and the placeholders' type.
    """
    found, endings = {}, _transposed_endings(outline, checkpoint.method)
    for name, layer in read_weights(checkpoint, like):
        weight, is_transposed = packed(layer), name.endswith(endings)
        shape = weight.mT.shape if is_transposed else weight.shape
        state[name] = torch.full((), torch.nan, dtype=like.dtype, device="cpu").expand(shape)
        bias = state.get(f"{name.removesuffix('.weight')}.bias")
        found[state[name].data_ptr()] = Loaded(
            name, weight, layer.permutation, state[name], is_transposed, bias
        )
    return found


def _replace_linear(module: nn.Module, loaded: Loaded) -> None:
    """GPTQ's writers give every layer a bias, which is usually zero if the model has none."""
    if loaded.is_transposed != _is_conv1d(module):
        raise UsageError(f"{loaded.name} does not lie as a {type(module).__name__} holds its weight")
    if module.bias is None and loaded.bias is not None and loaded.bias.any():
        module.bias = nn.Parameter(loaded.bias.to(loaded.placeholder.dtype))
    QuantizedLinear.adopt(module, loaded.weight, loaded.input_order)


def _replace_experts(module: nn.Module, own: dict[str, Loaded]) -> None:
    names = weight_names(module)
    if reason := structure_objection(module) or ("" if {*names} == {*own} else "only some are quantized"):
        raise UsageError(f"gemmgen cannot run the experts of {next(iter(own.values())).name}: {reason}")
    first, down = (own[name] for name in names)
    if module.is_transposed != down.is_transposed or down.input_order is not None:
        raise UsageError(f"{down.name} does not lie as {type(module).__name__} holds its experts")
    weights = {name: own[name].weight for name in names}
    QuantizedExperts.adopt(module, weights, activation_of(module), first.input_order)


def _replace_by_values(module: nn.Module, name: str, loaded: Loaded) -> None:
    """Embeddings and routers read their weights themselves, so those are decoded."""
    if not isinstance(module, nn.Embedding) and not type(module).__name__.endswith(("Router", "Gate")):
        raise UsageError(f"{loaded.name} is quantized, and gemmgen cannot run a {type(module).__name__}")
    values = unpacked(loaded.weight).weight.dequantize().to(loaded.placeholder.dtype)
    values = values if loaded.input_order is None else values[:, loaded.input_order.argsort()]
    setattr(module, name, nn.Parameter(values))


def replace_placeholders(model: nn.Module, weights: dict[int, Loaded]) -> None:
    unplaced = set(weights)
    for module in model.modules():
        addresses = {name: each.data_ptr() for name, each in module.named_parameters(recurse=False)}
        if not (own := {name: weights[address] for name, address in addresses.items() if address in weights}):
            continue
        unplaced -= set(addresses.values())
        if type(module) is nn.Linear or _is_conv1d(module):
            _replace_linear(module, own["weight"])
        elif is_experts(module):
            _replace_experts(module, own)
        else:
            for name, loaded in own.items():
                _replace_by_values(module, name, loaded)
    # A model may have no use for a weight, as for those that predict further tokens. But if transformers has
    # cut, joined or converted a placeholder, the NaN shows where.
    tensors = (*model.named_parameters(), *model.named_buffers()) if unplaced else ()
    if spoilt := [name for name, each in tensors if each.is_floating_point() and each.isnan().any()]:
        raise UsageError(
            f"{type(model).__name__} makes {abridged(spoilt, 3)} by converting weights that are quantized, "
            "which gemmgen cannot do"
        )

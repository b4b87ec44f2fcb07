"""This module gathers a checkpoint's layers into the weights that a model of transformers holds.

A checkpoint may store each expert's projections as layers of their own, where the model has two stacks.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gemmgen.errors import UsageError
from gemmgen.quantized import saved
from gemmgen.quantized.checkpoint import Checkpoint
from gemmgen.quantized.layer import QuantizedLayer
from gemmgen.quantized.weight import PlainWeight

_OF_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<number>\d+)\.(?P<projection>\w+)")
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}  # Mixtral's names


def _joined(name: str, parts: Sequence[PlainWeight], experts: int) -> PlainWeight:
    """The parts follow one another along N, and then from expert to expert."""
    first = parts[0]
    if len({(x.format.name, x.group_size, x.shape, x.scales.dtype) for x in parts}) > 1:
        raise UsageError(f"the experts of {name} differ in their format, groups or sizes")
    zeros = None
    if any(each.zero_points is not None for each in parts):
        usual = torch.full_like(first.scales, first.format.default_zero_point, dtype=torch.uint8)
        zeros = [usual if each.zero_points is None else each.zero_points for each in parts]

    def join(arrays: Sequence[Tensor]) -> Tensor:
        whole = torch.cat([each.contiguous().view(torch.uint8) for each in arrays]).view(arrays[0].dtype)
        return whole.unflatten(0, (experts, -1))

    return replace(
        first,
        codes=join([each.codes for each in parts]),
        scales=join([each.scales for each in parts]),
        zero_points=zeros and join(zeros),
        global_scale=None if first.global_scale is None else join([each.global_scale for each in parts]),
    )


def _read_expert(checkpoint: Checkpoint, name: str, like: Tensor) -> QuantizedLayer:
    if f"{name}.bias" in checkpoint.tensors and checkpoint.tensors[f"{name}.bias"].any():
        raise UsageError(f"{name} is an expert with a bias of its own, which gemmgen cannot load")
    return checkpoint.read(name, like=like)


def _order(layer: QuantizedLayer) -> Tensor:
    if layer.permutation is not None:
        return layer.permutation
    return torch.arange(layer.weight.shape[1], dtype=torch.int32, device=layer.weight.codes.device)


def _feeding(first: QuantizedLayer, down: QuantizedLayer) -> QuantizedLayer:
    """Put the first projection's rows into the order in which `down` takes its inputs, which is then free."""
    weight, order = first.weight, down.permutation
    if order is None or len(order) != weight.shape[0]:  # the model's shapes refuse the second
        return first
    arrays = {name: getattr(weight, name) for name in ("codes", "scales", "zero_points", "global_scale")}
    rows = {name: array[order] for name, array in arrays.items() if array is not None}
    return QuantizedLayer(replace(weight, **rows), first.permutation)


def _stacked(name: str, experts: Sequence[Sequence[QuantizedLayer]]) -> QuantizedLayer:
    """Each expert has one projection, or a gate's two."""
    parts = [part for expert in experts for part in expert]
    weight, rows = _joined(name, [part.weight for part in parts], len(experts)), parts[0].block_rows
    has_blocks = all(part.block_rows == rows for part in parts) and parts[0].weight.shape[0] % rows == 0
    orders = None
    if any(part.permutation is not None for part in parts):
        if not all(torch.equal(_order(expert[0]), _order(expert[-1])) for expert in experts):
            raise UsageError(f"the two halves of {name} differ in activation order, which gemmgen cannot run")
        orders = torch.stack([_order(expert[0]) for expert in experts])
    return QuantizedLayer(weight, orders, rows if has_blocks else 1)


def _read_experts(
    checkpoint: Checkpoint, prefix: str, names: Mapping[tuple[int, str], str], like: Tensor
) -> Iterator[tuple[str, QuantizedLayer]]:
    """`names` are those of one module's layers, by their expert and projection."""
    count, is_gated = 1 + max(number for number, _ in names), any(key[1] == "gate_proj" for key in names)
    projections = (*("gate_proj",) * is_gated, "up_proj", "down_proj")
    if unknown := next((name for (_, each), name in names.items() if each not in projections), None):
        raise UsageError(f"gemmgen does not know what to do with {unknown}")
    firsts, downs = [], []
    for number in range(count):
        if missing := next((each for each in projections if (number, each) not in names), None):
            raise UsageError(f"{prefix} has no quantized {missing} for expert {number}")
        *first, down = (_read_expert(checkpoint, names[number, each], like) for each in projections)
        firsts.append([_feeding(each, down) for each in first])
        downs.append([replace(down, permutation=None)])
    for stack, experts in (("gate_up_proj" if is_gated else "up_proj", firsts), ("down_proj", downs)):
        layer = _stacked(f"{prefix}.{stack}", experts)
        experts.clear()  # which frees the parts
        yield f"{prefix}.{stack}", layer


def read_weights(checkpoint: Checkpoint, like: Tensor) -> Iterator[tuple[str, QuantizedLayer]]:
    """Yield each quantized parameter of the model by its name, one at a time, on the device of `like`."""
    groups: dict[str, dict[tuple[int, str], str]] = {}
    for name in checkpoint.layers:
        if checkpoint.method == saved.METHOD:
            yield saved.parameter_name(name), checkpoint.read(name, like=like)
        elif found := _OF_EXPERT.fullmatch(name):
            projection = _PROJECTIONS.get(found["projection"], found["projection"])
            groups.setdefault(found["experts"], {})[int(found["number"]), projection] = name
        else:
            layer = checkpoint.read(name, like=like)
            yield (name if len(layer.weight.shape) == 3 else f"{name}.weight"), layer
    for prefix, names in groups.items():
        yield from _read_experts(checkpoint, prefix, names, like)


def other_tensors(checkpoint: Checkpoint) -> Iterator[str]:
    """Name the tensors that transformers loads itself. The bias of a quantized layer is one."""
    layers = set(checkpoint.layers)
    taken = {name for layer in layers for name in checkpoint.names_of(layer)}
    biases = {f"{layer}.bias" for layer in layers if not _OF_EXPERT.fullmatch(layer)}
    return (name for name in checkpoint.tensors if name not in taken or name in biases)

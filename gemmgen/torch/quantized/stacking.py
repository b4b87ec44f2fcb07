"""This module gathers a checkpoint's layers into the weights that a model of transformers holds.

A checkpoint may store each expert's projections as layers of their own, where the model has two stacks.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gemmgen.errors import UsageError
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


def _read_stack(
    checkpoint: Checkpoint, name: str, layers: Sequence[str], experts: int, like: Tensor
) -> PlainWeight:
    parts = [checkpoint.read(each, like=like) for each in layers]
    for layer, part in zip(layers, parts, strict=True):
        if part.permutation is not None:
            raise UsageError(
                f"{layer} is an expert with an activation order of its own, which gemmgen cannot run"
            )
        if f"{layer}.bias" in checkpoint.tensors and checkpoint.tensors[f"{layer}.bias"].any():
            raise UsageError(f"{layer} is an expert with a bias of its own, which gemmgen cannot load")
    return _joined(name, [part.weight for part in parts], experts)


def read_weights(checkpoint: Checkpoint, like: Tensor) -> Iterator[tuple[str, QuantizedLayer]]:
    """Yield each quantized parameter of the model by its name, one at a time, on the device of `like`."""
    groups: dict[str, dict[tuple[int, str], str]] = {}
    for name in checkpoint.layers:
        if found := _OF_EXPERT.fullmatch(name):
            projection = _PROJECTIONS.get(found["projection"], found["projection"])
            groups.setdefault(found["experts"], {})[int(found["number"]), projection] = name
        else:
            layer = checkpoint.read(name, like=like)
            yield (name if len(layer.weight.shape) == 3 else f"{name}.weight"), layer
    for prefix, layers in groups.items():
        experts, is_gated = 1 + max(number for number, _ in layers), (0, "gate_proj") in layers
        first = {"gate_up_proj": ("gate_proj", "up_proj")} if is_gated else {"up_proj": ("up_proj",)}
        for stack, projections in (first | {"down_proj": ("down_proj",)}).items():
            keys = [(number, each) for number in range(experts) for each in projections]
            if missing := next((key for key in keys if key not in layers), None):
                raise UsageError(f"{prefix} has no quantized {missing[1]} for expert {missing[0]}")
            name = f"{prefix}.{stack}"
            yield (
                name,
                QuantizedLayer(_read_stack(checkpoint, name, list(map(layers.pop, keys)), experts, like)),
            )
        if layers:
            raise UsageError(f"gemmgen does not know what to do with {next(iter(layers.values()))}")


def other_tensors(checkpoint: Checkpoint) -> Iterator[str]:
    """Name the tensors that transformers loads itself. The bias of a quantized layer is one."""
    layers = set(checkpoint.layers)
    taken = {name for layer in layers for name in checkpoint.names_of(layer)}
    biases = {f"{layer}.bias" for layer in layers if not _OF_EXPERT.fullmatch(layer)}
    return (name for name in checkpoint.tensors if name not in taken or name in biases)

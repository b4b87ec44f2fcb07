"""This module launches the layer's grouped products."""

from typing import Any

from torch import Tensor

from gemmgen.manifest.signature import OFFSETS
from gemmgen.runtime.taken import Taken, unwrap
from gemmgen.torch.launch import launch_into
from gemmgen.torch.quantized.blocks import with_block_scales


def by_slot(matrix: Tensor, tokens: Tensor | None) -> Any:
    """Return an operand with a row for each slot. With `tokens`, the matrix has a row for each token."""
    return matrix if tokens is None else Taken(matrix, tokens)


def launch_grouped(epilogue: str, a: Any, b: Any, offsets: Tensor, out: Tensor, **operands: Any) -> Tensor:
    operands[OFFSETS] = offsets
    a, b, named = unwrap(*with_block_scales(a, b, operands))
    launch_into(epilogue, a, b, out, **named)
    return out


def launch_biased(a: Any, b: Tensor, bias: Tensor | None, offsets: Tensor, out: Tensor) -> Tensor:
    return launch_grouped("acc" if bias is None else "acc + bias[group, n]", a, b, offsets, out, bias=bias)

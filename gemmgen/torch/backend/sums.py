"""The sums of a stored matrix's columns, as in a bias's gradient, are its product with a row of ones.

That is one launch, where Inductor takes two. A sum that an epilogue has taken never comes here.
"""

from typing import Any

import torch
from torch.fx import Node

from gemmgen.torch.backend.graphs import is_in_memory
from gemmgen.torch.backend.inductor import insert_op, is_dense, likely, share_storage, value_of
from gemmgen.torch.backend.operations import aten

LEAST_ROWS = 1024  # Inductor sums fewer in one launch.
_TYPES = (torch.bfloat16, torch.float16)  # whose products the tensor cores sum in fp32
_ALIGNMENT = 8  # elements of a row, or the kernel would first copy the matrix


def is_column_sum(node: Node) -> bool:
    if node.target is not aten.sum.dim_IntList or not node.users:
        return False
    source, axes = node.args[:2]
    matrix, result = value_of(source), value_of(node)
    if matrix.ndim < 2 or sorted(axis % matrix.ndim for axis in axes or ()) != list(range(matrix.ndim - 1)):
        return False
    columns = matrix.shape[-1]
    if not isinstance(columns, int) or not columns or columns % _ALIGNMENT:
        return False
    is_typed = matrix.dtype in _TYPES and result.dtype in (matrix.dtype, torch.float32)
    is_long = likely(matrix.numel()) >= LEAST_ROWS * columns
    return is_typed and is_long and is_dense(matrix) and is_in_memory(source)


class Ones:
    """The sums of one graph share their rows of ones, each of which takes a launch to fill."""

    def __init__(self) -> None:
        self._rows: dict[tuple[Any, ...], Node] = {}

    def _for(self, matrix: Node, place: Node) -> Node:
        value = value_of(matrix)
        rows = value.shape[0]
        key = str(rows), value.dtype, value.device, str(place.meta.get("custom"))
        if key not in self._rows or not self._rows[key].users:
            size = rows if isinstance(rows, int) else insert_op(place, aten.sym_size.int, matrix, 0)
            options = {"dtype": value.dtype, "device": value.device}
            self._rows[key] = insert_op(place, aten.full.default, [1, size], 1, **options)
        return self._rows[key]

    def multiply(self, node: Node) -> tuple[Node, Node]:
        """Add a product before a column sum. Return it, and its result in the sum's shape."""
        source, result = node.args[0], value_of(node)
        matrix = insert_op(node, aten.reshape.default, source, [-1, result.shape[-1]])
        factors = self._for(matrix, node), matrix
        if result.dtype is value_of(source).dtype:
            product = insert_op(node, aten.mm.default, *factors)
        else:
            product = insert_op(node, aten.mm.dtype, *factors, result.dtype)
        share_storage(product, node)
        return product, insert_op(node, aten.reshape.default, product, list(result.shape))

"""A problem's arrays in device memory: where each lies, and what it is filled with."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmgen.dtypes import DTYPES
from gemmgen.manifest.signature import INDEX, MATRICES
from gemmgen.measure.inputs import Inputs, block_scales, distribution, group_ends, taken_lines
from gemmgen.measure.kernels import ArrayExtent, ElementView, Queue, Type
from gemmgen.measure.problem import MatrixStack, Problem
from gemmgen.measure.weights import quantize_twin
from gemmgen.quantized.packed import WeightForm
from gemmgen.runtime import driver
from gemmgen.runtime.device_array import DeviceArray
from gemmgen.runtime.taken import take
from gemmgen.runtime.views import numpy_dtype
from gemmgen.runtime.weights import PackedWeight

GUARD_BYTES = 16_384  # on each side of an array
_TWIN = "the twin of b"  # which holds a quantized weight in A's type
_ALIGNMENT = 1024
_PADDED_LINE_BYTES = 16


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def poisons(dtype: str) -> tuple[int, ...]:
    """Lists words for memory that no kernel has written. If one could be a result, a second follows."""
    if dtype not in DTYPES or not DTYPES[dtype].saturates:
        return (0xFFF5FFF5,)  # a NaN in each of these types, and one that no arithmetic produces
    return 0xA5A5A5A5 if DTYPES[dtype].is_integer else 0xFFFFFFFF, 0x5A5A5A5A


def scalars(problem: Problem) -> dict[str, float]:
    """The values are distinct, neither 0 nor 1, and so short that products with integers stay exact."""
    return {spec.name: 0.5 + 0.75 * index for index, spec in enumerate(problem.signature.with_role("scalar"))}


@dataclass(frozen=True)
class Placed:
    array: MatrixStack
    address: int
    ld: int
    batch_stride: int

    @property
    def start(self) -> int:
        """The leading guard starts at this address."""
        return self.address - GUARD_BYTES

    @property
    def size(self) -> int:
        """It takes so many bytes, with padding and both guards."""
        return aligned(self.array.batch * self.batch_stride * self.array.itemsize) + 2 * GUARD_BYTES

    @property
    def strides(self) -> tuple[int, int, int]:
        """These lie between the matrices of a batch, rows and columns."""
        return (
            (self.batch_stride, self.ld, 1) if self.array.layout == "row" else (self.batch_stride, 1, self.ld)
        )

    @property
    def extent(self) -> ArrayExtent:
        return ArrayExtent(self.array.batch, self.array.lines, self.array.length)

    def view(self, layout: str) -> ElementView:
        """The view's lines are rows ("row") or columns ("col"), and it repeats along each axis of size 1."""
        sizes = self.array.batch, self.array.rows, self.array.columns
        batch, row, column = (stride * (size > 1) for stride, size in zip(self.strides, sizes, strict=True))
        line, step = (row, column) if layout == "row" else (column, row)
        return ElementView(self.address, Type.of(self.array.dtype), batch, line, step)

    def part(
        self, batch: range | None = None, rows: range | None = None, columns: range | None = None
    ) -> "Placed":
        """A part gives a view and an extent. It has no guards of its own."""
        array, address = self.array, self.address
        for axis, kept, stride in zip(
            ("batch", "rows", "columns"), (batch, rows, columns), self.strides, strict=True
        ):
            if kept is not None:
                sizes: dict[str, Any] = {axis: len(kept)}
                array, address = replace(array, **sizes), address + kept.start * stride * array.itemsize
        return replace(self, array=array, address=address)

    def upload(self, queue: Queue, values: NDArray[Any]) -> None:
        """Rounds [batch, rows, columns] values to the array's type, and puts poison between the lines."""
        element = numpy_dtype(self.array.dtype)
        count = -(-self.array.batch * self.batch_stride * element.itemsize // 4)
        words = np.full(count, poisons(self.array.dtype)[0], np.uint32)
        strides = [stride * element.itemsize for stride in self.strides]
        np.ndarray(values.shape, element, words.data, strides=strides)[...] = values.astype(element)
        driver.copy(self.address, words.ctypes.data, words.nbytes, queue.stream)
        queue.wait()


@dataclass(frozen=True)
class OperandSet:
    """Holds all the arrays of one call, side by side."""

    problem: Problem
    arrays: dict[str, Placed]

    @classmethod
    def lay_out(cls, problem: Problem, *, padded: bool) -> "OperandSet":
        """Starts at address 0. Padded lines are aligned for TMA, and padded matrices get a spare line."""
        arrays, start = {}, 0
        twin = {_TWIN: problem.decoded.arrays["b"]} if problem.quantization else {}
        for name, array in (problem.arrays | twin).items():
            if (
                padded and name not in twin and problem.signature.arrays[name].scaled
            ):  # one kernel takes them in either order
                array = replace(array, layout="row")
            unit = _PADDED_LINE_BYTES // array.itemsize
            ld = (array.length // unit + 1) * unit if padded and not (twin and name == "b") else array.length
            arrays[name] = Placed(array, start + GUARD_BYTES, ld, (array.lines + padded) * ld)
            start += arrays[name].size
        return cls(problem, arrays)

    @property
    def start(self) -> int:
        return self.arrays["a"].start

    @property
    def size(self) -> int:
        return sum(placed.size for placed in self.arrays.values())

    @property
    def decoded(self) -> "OperandSet":
        """In this set, a quantized weight's twin stands in its place."""
        arrays = dict(self.arrays)
        if self.problem.quantization:
            arrays["b"] = arrays.pop(_TWIN)
        return OperandSet(self.problem.decoded, arrays)

    def moved(self, distance: int) -> "OperandSet":
        arrays = {name: replace(each, address=each.address + distance) for name, each in self.arrays.items()}
        return OperandSet(self.problem, arrays)

    def fill(self, queue: Queue, seed: int, inputs: Inputs) -> None:
        """Writes random inputs, with poison everywhere else. The values do not depend on the padding."""
        if quantization := self.problem.quantization:
            decoded, packed = self.decoded, self.arrays["b"]
            decoded.fill(queue, seed, inputs)
            queue.set_words(packed.start, packed.size, poisons(self.problem.dtype.a)[0])
            numbers = distribution(decoded.problem, inputs, "b")
            quantize_twin(queue, quantization, decoded.arrays["b"], packed, numbers, seed)
            return
        for index, (name, placed) in enumerate(self.arrays.items()):
            array, role = placed.array, self.problem.signature.arrays[name].role
            queue.set_words(placed.start, placed.size, poisons(array.dtype)[0])
            if role == "offsets":
                placed.upload(queue, group_ends(self.problem, inputs, seed)[None, None])
            elif role == "index":
                placed.upload(queue, taken_lines(self.problem, inputs, seed)[None, None])
            elif role == "scales":
                placed.upload(queue, block_scales(self.problem, inputs, name, (seed << 16) + index))
            elif role != "output":
                numbers = distribution(self.problem, inputs, name)
                lines = replace(array, layout="row") if numbers.is_single else array
                view, extent = placed.view(lines.layout), ArrayExtent(lines.batch, lines.lines, lines.length)
                queue.launch_over(
                    "fill", array.bytes // array.itemsize, view, extent, (seed << 16) + index, numbers
                )

    def arguments(self, device: int) -> dict[str, Any]:
        """Returns the keywords of a call to a kernel, or to `matmul` or `grouped_matmul`."""
        problem, signature, arrays = self.problem, self.problem.signature, {}
        is_stack = problem.groups or problem.batch > 1 or any(x.batched for x in problem.epilogue.operands)
        for name, spec in signature.arrays.items():
            placed = self.arrays[name]
            axes = [0] * bool(is_stack and spec.batched) + [1 + axis for axis in spec.axes]
            sizes = placed.array.batch, placed.array.rows, placed.array.columns
            shape, strides = [sizes[axis] for axis in axes], [placed.strides[axis] for axis in axes]
            arrays[name] = DeviceArray(placed.address, shape, spec.dtype, strides, device=device)
        keywords: dict[str, Any] = {name: arrays.pop(name) for name in MATRICES if name in arrays}
        if problem.quantization:
            keywords["b"] = PackedWeight(
                keywords["b"].T, WeightForm(problem.quantization, *problem.shape[1:])
            ).T
        if name := signature.gather or "":
            matrix, index = keywords[name], arrays.pop(INDEX)
            keywords[name] = (
                take(matrix, index) if signature.arrays[name].layout == "row" else take(matrix.T, index).T
            )
        for side in signature.side_inputs:
            given = tuple(arrays.pop(spec.name) for spec in side.arrays)
            keywords[side.keyword] = given if len(given) > 1 else given[0]
        return keywords | {"operands": arrays | scalars(problem)}

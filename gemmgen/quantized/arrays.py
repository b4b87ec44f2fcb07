"""These adapters let one piece of code compute on NumPy arrays, CuPy arrays and PyTorch tensors.

The libraries already agree on operators, indexing, `reshape`, `clip`, `round`, `max` and `all`, and on the
functions that are called through `module`. An adapter covers only what they spell differently.
"""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import ml_dtypes  # noqa: F401 - it teaches NumPy the names of bf16 and the 8-bit floats
import numpy as np

from gemmgen.dtypes import DTYPES, dtype_name
from gemmgen.errors import UsageError

Array = Any
Shape = tuple[int, ...]

BYTE_FLOATS = ("e4m3", "e5m2", "e8m0")
_SLICE_ELEMENTS = 1 << 22


def array_name(dtype: str) -> str:
    return DTYPES[dtype].array_name if dtype in DTYPES else dtype


def type_of(array: Array) -> str:
    return dtype_name(str(array.dtype).removeprefix("torch."))


def row_slices(shape: Shape) -> Iterator[tuple[int | slice, ...]]:
    """Cut a weight into runs of rows, so that the temporaries of a huge one stay small."""
    *experts, rows, columns = shape
    if columns:
        step = max(_SLICE_ELEMENTS // columns, 1)
        for expert in np.ndindex(*experts):
            yield from ((*expert, slice(row, row + step)) for row in range(0, rows, step))


class NumPyArrays:
    """The other adapters derive from this one. Each stands for one library on one device."""

    module: Any = np
    has_byte_floats = True  # if not, those are held as uint8

    def __str__(self) -> str:
        return "a NumPy array"

    def computing(self) -> AbstractContextManager[object]:
        """Return the context to compute in. Infinities and NaN propagate there without a warning."""
        return np.errstate(all="ignore")

    def dtype(self, name: str) -> Any:
        return np.dtype(array_name(name))

    def from_numpy(self, array: Array) -> Array:
        """Return a contiguous copy on this device."""
        return np.array(array, order="C")

    def constant(self, values: float | Sequence[float], dtype: str = "fp32") -> Array:
        return self.from_numpy(np.array(values, array_name(dtype)))

    def zeros(self, shape: Shape, dtype: str) -> Array:
        return self.module.zeros(shape, self.dtype(dtype))

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(self.dtype(dtype), copy=False)

    def contiguous(self, array: Array) -> Array:
        return self.module.ascontiguousarray(array)

    def view(self, array: Array, dtype: str) -> Array:
        """Reinterpret the bits. The last axis grows if the new type is narrower."""
        if dtype in BYTE_FLOATS and not self.has_byte_floats:
            dtype = "uint8"
        return self.contiguous(array).view(self.dtype(dtype))

    def permute(self, array: Array, axes: Sequence[int]) -> Array:
        return array.transpose(axes)

    def repeat(self, array: Array, times: int, axis: int) -> Array:
        return self.module.repeat(array, times, axis)

    def stable_argsort(self, array: Array) -> Array:
        return self.module.argsort(array, kind="stable")

    def look_up(self, table: Sequence[float], codes: Array, dtype: str = "fp32") -> Array:
        return self.constant(table, dtype)[self.cast(codes, "int32")]


class _CuPyArrays(NumPyArrays):
    has_byte_floats = False

    def __init__(self, cupy: Any, device: Any) -> None:
        self.module, self._index = cupy, device.id

    def __str__(self) -> str:
        return f"a CuPy array on GPU {self._index}"

    def computing(self) -> AbstractContextManager[object]:
        return self.module.cuda.Device(self._index)  # type: ignore[no-any-return]

    def from_numpy(self, array: Array) -> Array:
        host = super().from_numpy(array)
        return self.module.asarray(host.view(np.uint8) if type_of(host) in BYTE_FLOATS else host)

    def stable_argsort(self, array: Array) -> Array:
        return self.module.argsort(array)  # it is always stable


class _TorchArrays(NumPyArrays):
    def __init__(self, torch: Any, device: Any) -> None:
        self.module, self._device = torch, device

    def __str__(self) -> str:
        return f"a tensor on {self._device}"

    def computing(self) -> AbstractContextManager[object]:
        return self.module.no_grad()  # type: ignore[no-any-return]

    def dtype(self, name: str) -> Any:
        return getattr(self.module, array_name(name))

    def from_numpy(self, array: Array) -> Array:
        # PyTorch cannot import the types of ml_dtypes, so the bytes travel.
        data = self.module.from_numpy(super().from_numpy(array).reshape(-1).view(np.uint8))
        # Older releases have no e8m0, and every reader takes its bytes as well.
        dtype = "uint8" if type_of(array) == "e8m0" else type_of(array)
        return self.view(data.to(self._device), dtype).reshape(array.shape)

    def zeros(self, shape: Shape, dtype: str) -> Array:
        return self.module.zeros(shape, dtype=self.dtype(dtype), device=self._device)

    def cast(self, array: Array, dtype: str) -> Array:
        return array.to(self.dtype(dtype))

    def contiguous(self, array: Array) -> Array:
        return array.contiguous()

    def view(self, array: Array, dtype: str) -> Array:
        *outer, last = array.shape
        new = self.dtype(dtype)
        # An axis of one element may have any stride, and PyTorch then refuses to reinterpret it.
        flat = array.detach().contiguous().as_strided((math.prod(array.shape),), (1,))
        return flat.view(new).reshape(*outer, last * array.dtype.itemsize // new.itemsize)

    def permute(self, array: Array, axes: Sequence[int]) -> Array:
        return array.permute(axes)

    def repeat(self, array: Array, times: int, axis: int) -> Array:
        return array.repeat_interleave(times, axis)

    def stable_argsort(self, array: Array) -> Array:
        return array.argsort(stable=True)


def _adapter(name: str, array: Array) -> NumPyArrays:
    if isinstance(array, np.ndarray):
        return NumPyArrays()
    # Nobody can pass a library's arrays without having imported it.
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(array, torch.Tensor):
        if array.is_meta or array.is_nested or array.layout != torch.strided:
            raise UsageError(f"{name} is a meta, nested or sparse tensor; pass a dense one that holds values")
        return _TorchArrays(torch, array.device)
    if cupy and isinstance(array, cupy.ndarray):
        return _CuPyArrays(cupy, array.device)
    raise UsageError(
        f"{name} must be a PyTorch tensor, a CuPy array or a NumPy array, not {type(array).__name__}"
    )


def arrays_of(named: Mapping[str, Array]) -> NumPyArrays:
    """Return the adapter for these arrays, which must share a library and a device."""
    (first, adapter), *others = ((name, _adapter(name, array)) for name, array in named.items())
    for name, other in others:
        if str(other) != str(adapter):
            raise UsageError(f"{name} is {other}, but {first} is {adapter}; move them to one place")
    return adapter

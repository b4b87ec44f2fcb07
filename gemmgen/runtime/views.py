"""A view describes strided memory without touching it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (teaches NumPy the names bfloat16 and float8_*)
import numpy as np

from gemmgen.dtypes import DTYPES
from gemmgen.errors import UsageError


class View(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # elements
    dtype: str  # a key of DTYPES, or the array library's name for any other type
    itemsize: int
    device: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def extent(self) -> tuple[int, int]:
        """Return the offsets from `address` of the lowest byte, and of the byte after the highest."""
        if not self.size:
            return 0, 0
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low = sum(reach for reach in reaches if reach < 0)
        return low * self.itemsize, (sum(reaches) - low + 1) * self.itemsize

    def is_dense(self) -> bool:
        """Return whether the elements are in row-major order with no gaps."""
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return not self.size or all(size == 1 or stride == dense for size, stride, dense in axes)


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def strides_in_elements(name: str, byte_strides: Sequence[int], itemsize: int) -> tuple[int, ...]:
    if any(stride % itemsize for stride in byte_strides):
        raise UsageError(f"{name} has strides of {tuple(byte_strides)} bytes, which are not whole elements")
    return tuple(stride // itemsize for stride in byte_strides)


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(DTYPES[name].array_name if name in DTYPES else name)


class _Interface:
    def __init__(self, view: View, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (view.address or 256, False),  # NumPy refuses a null pointer, even with no elements
            "shape": view.shape,
            "strides": tuple(stride * view.itemsize for stride in view.strides),
            "typestr": f"<u{view.itemsize}",
        }


def phantom(view: View, owner: object = None) -> np.ndarray[Any, Any]:
    """Return a NumPy array over the view's addresses, for index arithmetic. Reading it would crash."""
    return np.asarray(_Interface(view, owner))


def _share(first: np.ndarray[Any, Any], second: np.ndarray[Any, Any]) -> bool:
    try:
        return bool(np.shares_memory(first, second, max_work=1_000_000))  # type: ignore[arg-type, unused-ignore]
    except RuntimeError:  # TooHardError: no slice of a matrix has such strides, so assume the worst
        return True


def overlap(first: View, second: View) -> bool:
    """Return whether two views have a byte in common. Interleaved views of one matrix have none."""
    return _share(phantom(first), phantom(second))


def overlaps_itself(view: View) -> bool:
    if not view.size or view.is_dense():
        return False
    # Two colliding indices first differ along some axis, and shifting both to 0 there keeps the collision.
    rest = phantom(view)
    while rest.ndim:
        if _share(rest[:1], rest[1:]):
            return True
        rest = rest[0, ...]
    return False

"""These are what a checkpoint's reader takes and returns: one layer's tensors, and its plain weight."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gemmgen.errors import UsageError
from gemmgen.quantized.arrays import Array, NumPyArrays, arrays_of
from gemmgen.quantized.weight import PlainWeight, check_type


@dataclass(frozen=True, eq=False)
class QuantizedLayer:
    """The layer computes `x[..., permutation] @ weight.dequantize().T`, before any bias."""

    weight: PlainWeight
    permutation: Array | None = None  # int32 [K]; None if K is in its natural order
    block_rows: int = 1  # each run of this many rows has the same scales


class LayerTensors:
    """This hands a reader one layer's tensors, checked, and notes which it has taken.

    A tensor goes by what follows the layer's name, such as ".qweight". The caller adds the layer's name to
    any error.
    """

    def __init__(self, tensors: Mapping[str, Array], like: Array | None = None) -> None:
        self._tensors = tensors
        self.unread = set(tensors)
        stored = arrays_of({suffix.lstrip("._") or "weight": array for suffix, array in tensors.items()})
        self._from_numpy = isinstance(next(iter(tensors.values())), np.ndarray)
        self.arrays: NumPyArrays = stored if like is None else arrays_of({"like": like})
        if not self._from_numpy and str(stored) != str(self.arrays):
            raise UsageError(f"only NumPy arrays can be moved, and each of its tensors is {stored}")

    def __contains__(self, suffix: str) -> bool:
        return suffix in self._tensors

    def take(self, suffix: str, types: Sequence[str] | None, *shapes: Sequence[int | str]) -> Array:
        """Return a tensor that has one of the types and one of the shapes. A word stands for any extent."""
        name = suffix.lstrip("._") or "weight"
        if suffix not in self._tensors:
            raise UsageError(f"the tensor {name} is missing")
        array = self._tensors[suffix]
        if types:
            check_type(name, array, types)
        if not any(_fits(array.shape, shape) for shape in shapes):
            wanted = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
            raise UsageError(f"{name} must have the shape {wanted}, not {list(array.shape)}")
        if 0 in array.shape:
            raise UsageError(f"{name} is empty, with the shape {list(array.shape)}")
        self.unread.discard(suffix)
        # The copy frees the weight from its file. A tensor moves while it is still packed and small.
        return self.arrays.from_numpy(array) if self._from_numpy else array


def _fits(shape: Sequence[int], wanted: Sequence[int | str]) -> bool:
    return len(shape) == len(wanted) and all(
        isinstance(extent, str) or extent == found for found, extent in zip(shape, wanted, strict=True)
    )

"""A `PackedWeight` is a quantized weight in the layout that the kernels read."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gemmgen.quantized.packed import WeightForm, pack_plain, unpack
from gemmgen.quantized.rounding import round_to_nearest
from gemmgen.quantized.weight import PlainWeight, plain_weight
from gemmgen.runtime.device_array import DeviceArray


def _computable(array: Any) -> Any:
    """A DeviceArray has no arithmetic, so NumPy computes on a copy of it."""
    return array.numpy() if isinstance(array, DeviceArray) else array


def _beside(result: Any, given: Any) -> Any:
    return DeviceArray.from_numpy(result, device=given.device) if isinstance(given, DeviceArray) else result


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """`gemmgen.quantize` and `gemmgen.pack` make one. Its transpose is the second operand of a product."""

    data: Any
    form: WeightForm
    is_transposed: bool = False

    @cached_property
    def T(self) -> "PackedWeight":
        return replace(self, is_transposed=not self.is_transposed)

    @property
    def mT(self) -> "PackedWeight":
        return self.T

    @property
    def shape(self) -> tuple[int, ...]:
        _, n, k = self.form
        return (*self.data.shape[:-2], *((k, n) if self.is_transposed else (n, k)))

    @property
    def nbytes(self) -> int:
        return math.prod(self.data.shape)

    def dequantize(self, dtype: str = "fp32") -> Any:
        """Returns the weights as an ordinary array. They are computed in fp32, and then rounded."""
        weights = unpack(_computable(self.data), self.form).dequantize(dtype)
        return _beside(weights.swapaxes(-1, -2) if self.is_transposed else weights, self.data)

    def __repr__(self) -> str:
        return f"<gemmgen.PackedWeight {list(self.shape)} of {self.form.quantization}>"


def packed_from(plain: PlainWeight, given: Any = None) -> PackedWeight:
    data, form = pack_plain(plain)
    return PackedWeight(_beside(data, given), form)


def quantize(
    weight: Any, format: str, *, group_size: int | None = None, zero_points: bool = False
) -> PackedWeight:
    """Rounds [N, K] or [groups, N, K] to the nearest numbers of a format, and packs them on its device."""
    plain = round_to_nearest(_computable(weight), format, group_size=group_size, zero_points=zero_points)
    return packed_from(plain, weight)


def pack(
    codes: Any,
    format: str,
    scales: Any,
    *,
    group_size: int | None = None,
    zero_points: Any = None,
    global_scale: Any = None,
) -> PackedWeight:
    """Packs a weight that is already quantized, on its device. Each byte of `codes` holds one code."""
    others = {"zero_points": _computable(zero_points), "global_scale": _computable(global_scale)}
    plain = plain_weight(_computable(codes), format, _computable(scales), group_size=group_size, **others)
    return packed_from(plain, codes)

"""Makes a packed weight on the device, together with a twin of 16-bit numbers that holds the same weights.

The twin is filled like any other B and then quantized, so the reference and cuBLAS never meet a format.
"""

from __future__ import annotations

import math
from ctypes import Structure, c_double, c_float, c_int64
from functools import cache
from typing import TYPE_CHECKING

from gemmgen.codegen.environment import render
from gemmgen.measure.kernels import Distribution, Queue, Type, members
from gemmgen.quantized.packing import Quantization

if TYPE_CHECKING:
    from gemmgen.measure.operands import Placed

_DEVIATIONS = 2  # that the format's largest value stands for, or up to twice as many


class _Packing(Structure):
    _fields_ = (
        *members(c_int64, "address line_bytes batch_stride code_bytes record_bytes global_start"),
        *members(c_int64, "bits group_size default_zero_point has_zero_points has_global_scale"),
        ("scale_type", Type),
        ("usual_scale", c_double),
        ("values", c_float * 256),
    )


@cache
def quantize_source() -> str:
    return render("measure/weights.cu")


def quantize_twin(
    queue: Queue, quantization: Quantization, twin: Placed, packed: Placed, numbers: Distribution, seed: int
) -> None:
    """`numbers` are those that the twin has been filled with. Integers stay integers."""
    format, k = quantization.weight_format, twin.array.length
    codes, records, _ = quantization.part_bytes(k)
    step = _DEVIATIONS * numbers.deviation / (format.largest - format.default_zero_point)
    packing = _Packing(
        *(packed.address, packed.ld, packed.batch_stride, codes, quantization.record_bytes, codes + records),
        bits=format.bits,
        group_size=quantization.group_size if isinstance(quantization.group_size, int) else k,
        default_zero_point=format.default_zero_point,
        has_zero_points=quantization.zero_points,
        has_global_scale=format.has_global_scale,
        scale_type=Type.of(quantization.scale_dtype),
        usual_scale=step and 2.0 ** round(math.log2(step)),
        values=format.values,
    )
    arguments = twin.view("col"), twin.extent, packing, seed
    queue.launch_over("quantize", packed.array.bytes, *arguments, source=quantize_source())

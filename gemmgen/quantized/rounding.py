"""This module quantizes a weight by rounding to nearest, with no calibration data.

A group's scale is the smallest one of its type that clips no weight. The exception is an e4m3 scale, which
is itself rounded to nearest, as NVFP4's writers do. Every divisor is an array, because on a GPU PyTorch
multiplies by the reciprocal of a Python number, and the codes would then depend on the device.
"""

import functools
import math
from itertools import pairwise

import numpy as np

from gemmgen.errors import UsageError
from gemmgen.quantized.arrays import Array, NumPyArrays, arrays_of, row_slices, type_of
from gemmgen.quantized.formats import E4M3, E8M0, FORMATS, WeightFormat, format_named
from gemmgen.quantized.weight import (
    FLOATS,
    PlainWeight,
    check_axes,
    check_takes_zero_points,
    check_type,
    group_count,
    scale_values,
)


@functools.cache
def _boundaries(values: tuple[float, ...]) -> tuple[list[int], list[float]]:
    """Return the codes in the order of their values, and the largest fp32 number that rounds to each."""
    code_of: dict[float, int] = {}
    for code, value in enumerate(values):
        if not math.isnan(value):
            code_of.setdefault(value, code)  # 0 comes before -0
    codes = [code_of[value] for value in sorted(code_of)]
    bounds = []
    for below, above in pairwise(codes):
        middle = np.float32((values[below] + values[above]) / 2)
        # A tie goes to the even code.
        bounds.append(float(np.nextafter(middle, np.float32(-np.inf)) if below % 2 else middle))
    return codes, bounds


def _nearest_codes(arrays: NumPyArrays, values: tuple[float, ...], numbers: Array) -> Array:
    codes, bounds = _boundaries(values)
    return arrays.look_up(codes, arrays.module.searchsorted(arrays.constant(bounds), numbers), "uint8")


def _stored_scales(arrays: NumPyArrays, wanted: Array, dtype: str) -> Array:
    if dtype == "e4m3":
        return arrays.view(_nearest_codes(arrays, E4M3, wanted).clip(1, None), "e4m3")  # never 0
    if dtype == "uint8":
        return arrays.cast(arrays.module.searchsorted(arrays.constant(E8M0[:-2]), wanted), "uint8")
    nearest = arrays.cast(wanted, dtype)
    if dtype == "fp32":
        return nearest
    # The next positive float has the next integer's bits.
    too_small = arrays.cast(arrays.cast(nearest, "fp32") < wanted, "int16")
    return arrays.view(arrays.view(nearest, "int16") + too_small, dtype)


def _in_groups(arrays: NumPyArrays, rows: Array, group_size: int) -> Array:
    """Return rows as fp32 [rows, groups, group_size]. Zeros fill the last group."""
    count, k = rows.shape
    padded = arrays.zeros((count, group_count(k, group_size) * group_size), "fp32")
    padded[:, :k] = arrays.cast(rows, "fp32")
    return padded.reshape(count, -1, group_size)


def _extents(arrays: NumPyArrays, weight: Array, group_size: int) -> tuple[Array, Array]:
    """Return how far each group reaches below zero, and how far above."""
    shape = (*weight.shape[:-1], group_count(weight.shape[-1], group_size))
    below, above, module = arrays.zeros(shape, "fp32"), arrays.zeros(shape, "fp32"), arrays.module
    for rows in row_slices(weight.shape):
        groups = _in_groups(arrays, weight[rows], group_size)
        if not module.isfinite(groups).all():
            raise UsageError("weight holds an infinity or NaN in fp32, which cannot be quantized")
        below[rows] = abs(module.amin(groups, -1).clip(None, 0))
        above[rows] = abs(module.amax(groups, -1).clip(0, None))
    return below, above


def _wanted_scales(arrays: NumPyArrays, format: WeightFormat, below: Array, above: Array) -> Array:
    """Return the scales that just fit each group around the default zero point."""
    zero = format.default_zero_point
    lowest = zero if format.is_integer else format.largest
    return arrays.module.maximum(
        below / arrays.constant(lowest), above / arrays.constant(format.largest - zero)
    )


def _global_scale(arrays: NumPyArrays, wanted: Array) -> Array:
    """Return [..., 1, 1]: for each expert, the factor that takes its largest scale to e4m3's largest."""
    if not math.prod(wanted.shape):
        return arrays.zeros((*wanted.shape[:-2], 1, 1), "fp32") + 1
    largest = arrays.module.amax(wanted, (-2, -1))[..., None, None]
    return _divisor(arrays, largest / arrays.constant(FORMATS["e4m3"].largest))


def _divisor(arrays: NumPyArrays, scales: Array) -> Array:
    """A scale of 0 belongs to weights that are all 0, which any other divisor leaves so."""
    return arrays.module.where(scales > 0, scales, arrays.constant(1))


def round_to_nearest(
    weight: Array, format: str, *, group_size: int | None = None, zero_points: bool = False
) -> PlainWeight:
    """Quantize [N, K] or [experts, N, K] on its own device. Scales have its type if the format allows."""
    row, arrays = format_named(format), arrays_of({"weight": weight})
    check_type("weight", weight, FLOATS)
    check_axes("weight", weight)
    k = weight.shape[-1]
    size = row.check_group_size(group_size, k)
    if not isinstance(zero_points, bool | np.bool_):
        raise UsageError(f"zero_points must be True or False, not {type(zero_points).__name__}")
    if zero_points:
        check_takes_zero_points(row)
    scale_type = next(name for name in (type_of(weight), "fp32", *row.scale_types) if name in row.scale_types)

    with arrays.computing():
        below, above = _extents(arrays, weight, size)
        if zero_points:
            wanted = (below / 2 + above / 2) / arrays.constant(row.largest / 2)  # the whole sum may overflow
        else:
            wanted = _wanted_scales(arrays, row, below, above)
        overall = _global_scale(arrays, wanted) if row.has_global_scale else arrays.constant(1)
        scales = _stored_scales(arrays, wanted / overall, scale_type)
        steps = _divisor(arrays, scale_values(arrays, scales, row.scale_types[-1]) * overall)
        zeros = (below / steps).round().clip(0, row.largest) if zero_points else None

        codes = arrays.zeros(weight.shape, "uint8")
        for rows in row_slices(weight.shape):
            scaled = _in_groups(arrays, weight[rows], size) / steps[rows][..., None]
            if row.is_integer:
                zero = row.default_zero_point if zeros is None else zeros[rows][..., None]
                rounded = arrays.cast((scaled.round() + zero).clip(0, row.largest), "uint8")
            else:
                rounded = _nearest_codes(arrays, row.values, scaled)
            codes[rows] = rounded.reshape(len(rounded), -1)[:, :k]

        stored_zeros = None if zeros is None else arrays.cast(zeros, "uint8")
        of_rows = arrays.zeros(weight.shape[:-1], "fp32") + overall[..., 0] if row.has_global_scale else None
    return PlainWeight(row, size, codes, scales, stored_zeros, of_rows)

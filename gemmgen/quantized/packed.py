"""This module turns a plain weight into the bytes that `packing` describes, and back."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gemmgen.quantized.arrays import Array, NumPyArrays, Shape, arrays_of, type_of
from gemmgen.quantized.formats import FLOAT_SCALES
from gemmgen.quantized.packing import STORAGE, STRIP_ROWS, WHOLE_ROWS, Quantization
from gemmgen.quantized.weight import PlainWeight

_RUN_ELEMENTS = 1 << 24  # that are packed at a time, so that the temporaries of a huge weight stay small


class WeightForm(NamedTuple):
    """Says what the bytes of a packed weight stand for."""

    quantization: Quantization
    n: int
    k: int


def _runs(shape: Shape) -> Iterator[tuple[tuple[int | slice, ...], tuple[int | slice, ...]]]:
    """Cuts a weight into runs of whole strips, and yields the index of each among rows and among strips."""
    *experts, n, k = shape
    step = max(_RUN_ELEMENTS // (STRIP_ROWS * max(k, 1)), 1)
    for expert in np.ndindex(*experts):
        for strip in range(0, -(-n // STRIP_ROWS), step):
            rows = slice(strip * STRIP_ROWS, (strip + step) * STRIP_ROWS)
            yield (*expert, rows), (*expert, slice(strip, strip + step))


def _padded(arrays: NumPyArrays, rows: Array, columns: int) -> Array:
    """Fills rows of bytes up with zeros, to whole strips of so many columns."""
    count, length = rows.shape
    padded = arrays.zeros((-(-count // STRIP_ROWS) * STRIP_ROWS, columns), "uint8")
    padded[:count, :length] = rows
    return padded


# A register holds two neighbours along K. A lane's registers follow the MMA's order: rows r and r + 8,
# the first half of an instruction's K and then the second, and one instruction after another.
# From: strip, half of the strip, row, slice, instruction, half of its K, lane of the row, neighbour.
_TO_LANES = (0, 3, 2, 6, 4, 5, 1, 7)
_FROM_LANES = tuple(np.argsort(_TO_LANES).tolist())


def _pack_codes(arrays: NumPyArrays, codes: Array, quantization: Quantization) -> Array:
    """Each 32-bit word holds the first neighbours of a few registers, and above them the second."""
    depth, slots = quantization.slice_depth, 16 // quantization.weight_format.bits
    padded = _padded(arrays, codes, -(-codes.shape[1] // depth) * depth)
    strips, slices = len(padded) // STRIP_ROWS, padded.shape[1] // depth
    by_lane = arrays.permute(padded.reshape(strips, 2, 8, slices, slots, 2, 4, 2), _TO_LANES)
    line = by_lane.reshape(strips, slices * 128, slots, 2).swapaxes(2, 3).reshape(strips, -1)
    return line[:, ::2] | line[:, 1::2] << 4 if slots == 4 else line


def _unpack_codes(arrays: NumPyArrays, line: Array, quantization: Quantization) -> Array:
    strips, slots = len(line), 16 // quantization.weight_format.bits
    if slots == 4:
        line = arrays.module.stack([line & 15, line >> 4], -1)
    by_lane = line.reshape(strips, -1, 2, slots).swapaxes(2, 3).reshape(strips, -1, 8, 4, slots, 2, 2, 2)
    return arrays.permute(by_lane, _FROM_LANES).reshape(strips * STRIP_ROWS, -1)


def _pack_rows(arrays: NumPyArrays, values: Array) -> Array:
    """Turns [rows, groups] of any type into the bytes [strips, groups, the 16 rows' values]."""
    data, groups = arrays.view(values, "uint8"), values.shape[1]
    by_row = _padded(arrays, data, data.shape[1]).reshape(-1, 2, 8, groups, data.shape[1] // groups)
    return arrays.permute(by_row, (0, 3, 2, 1, 4)).reshape(len(by_row), groups, -1)


def _unpack_rows(arrays: NumPyArrays, data: Array, dtype: str) -> Array:
    strips, groups, _ = data.shape
    by_row = arrays.permute(data.reshape(strips, groups, 8, 2, -1), (0, 3, 2, 1, 4))
    return arrays.view(by_row.reshape(strips * STRIP_ROWS, -1), dtype)


def pack_plain(weight: PlainWeight) -> tuple[Array, WeightForm]:
    """Returns the bytes as [strips, line] or [experts, strips, line], and what they stand for."""
    format, (*experts, n, k) = weight.format, weight.shape
    scale_dtype = type_of(weight.scales)
    quantization = Quantization(
        format.name,
        weight.group_size if weight.group_size in format.group_sizes else WHOLE_ROWS,
        scale_dtype if scale_dtype in FLOAT_SCALES else format.scale_types[-1],
        weight.zero_points is not None,
    )
    arrays = arrays_of({"codes": weight.codes})
    with arrays.computing():
        data = arrays.zeros((*experts, -(-n // STRIP_ROWS), quantization.line_bytes(k)), "uint8")
        for rows, strips in _runs(weight.shape):
            parts = []
            if k:
                of_groups = (each[rows] for each in (weight.scales, weight.zero_points) if each is not None)
                records = arrays.module.concatenate([_pack_rows(arrays, each) for each in of_groups], 2)
                parts += [_pack_codes(arrays, weight.codes[rows], quantization), records]
            if weight.global_scale is not None:
                parts.append(_pack_rows(arrays, weight.global_scale[rows][:, None]))
            start = 0
            for part in (each.reshape(len(each), -1) for each in parts):
                data[strips][:, start : start + part.shape[1]] = part
                start += part.shape[1]
        return arrays.view(data, STORAGE), WeightForm(quantization, n, k)


def unpack(data: Array, form: WeightForm) -> PlainWeight:
    """Returns the plain arrays that the weight was packed from."""
    (quantization, n, k), arrays = form, arrays_of({"the packed weight": data})
    format, rows_shape = quantization.weight_format, (*data.shape[:-2], n)
    groups, (code_bytes, record_bytes, global_bytes) = quantization.groups(k), quantization.part_bytes(k)
    scale_type = quantization.scale_dtype if quantization.scale_dtype in FLOAT_SCALES else "uint8"
    with arrays.computing():
        data, codes = arrays.view(data, "uint8"), arrays.zeros((*rows_shape, k), "uint8")
        scales = arrays.zeros((*rows_shape, groups), scale_type)
        zeros = arrays.zeros((*rows_shape, groups), "uint8") if quantization.zero_points else None
        overall = arrays.zeros(rows_shape, "fp32") if format.has_global_scale else None
        for rows, strips in _runs((*rows_shape, k)) if k else ():
            lines, count = data[strips], len(codes[rows])
            codes[rows] = _unpack_codes(arrays, lines[:, :code_bytes], quantization)[:count, :k]
            records = lines[:, code_bytes:][:, :record_bytes].reshape(len(lines), groups, -1)
            scales[rows] = _unpack_rows(arrays, records[..., : quantization.scale_bytes], scale_type)[:count]
            if zeros is not None:
                zeros[rows] = _unpack_rows(arrays, records[..., quantization.scale_bytes :], "uint8")[:count]
            if overall is not None:
                last = lines[:, None, code_bytes + record_bytes :][..., :global_bytes]
                overall[rows] = _unpack_rows(arrays, last, "fp32")[:count, 0]
    size = quantization.group_size
    return PlainWeight(format, size if isinstance(size, int) else k, codes, scales, zeros, overall)

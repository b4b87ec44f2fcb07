"""This is how gemmgen itself saves a quantized weight: as plain arrays, which no kernel's layout affects.

A parameter `weight` becomes `quantized_weight`, so that no tool takes the arrays for it. Its arrays are:

- `.form` is a JSON object as bytes, with the version, the format, the shape and the group size.
- `.codes` has one byte for each code. 4-bit codes share a byte, and the low half has the even k.
- `.scales`, and any `.zero_points` and `.global_scale`, are as `pack` takes them. One-byte scales are uint8.
- `.input_order` is the order of the inputs, if the weight has one: [K], or [experts, K].
"""

import json

import numpy as np

from gemmgen.errors import UsageError
from gemmgen.quantized.arrays import Array, arrays_of, type_of
from gemmgen.quantized.files import json_object
from gemmgen.quantized.formats import FLOAT_SCALES, FORMATS
from gemmgen.quantized.layer import LayerTensors, QuantizedLayer
from gemmgen.quantized.layouts import split_words
from gemmgen.quantized.settings import Settings
from gemmgen.quantized.weight import group_count, plain_weight

SAVED_VERSION = 1
METHOD, MARKS = "gemmgen", (".form", ".codes")
_PREFIX = "quantized_"


def saved_name(parameter: str) -> str:
    path, dot, last = parameter.rpartition(".")
    return path + dot + _PREFIX + last


def parameter_name(saved: str) -> str:
    path, dot, last = saved.rpartition(".")
    return path + dot + last.removeprefix(_PREFIX)


def saved_arrays(layer: QuantizedLayer) -> dict[str, Array]:
    """Return the layer's arrays by their suffixes, in its own library and on its own device."""
    weight, arrays = layer.weight, arrays_of({"codes": layer.weight.codes})
    form = {"version": SAVED_VERSION, "format": weight.format.name, "shape": weight.shape}
    form |= {"group_size": weight.group_size, "block_rows": layer.block_rows}
    # The form names the optional arrays, so that a lost one is missed.
    form |= {"zero_points": weight.zero_points is not None, "input_order": layer.permutation is not None}
    codes, scales = weight.codes, weight.scales
    if weight.format.bits == 4:
        codes, odd = codes[..., ::2] + 0, codes[..., 1::2]
        codes[..., : odd.shape[-1]] |= odd << 4
    found = {
        ".form": arrays.from_numpy(np.frombuffer(json.dumps(form).encode(), np.uint8)),
        ".codes": codes,
        ".scales": scales if type_of(scales) in FLOAT_SCALES else arrays.view(scales, "uint8"),
        ".zero_points": weight.zero_points,
        ".global_scale": weight.global_scale,
        ".input_order": layer.permutation,
    }
    return {suffix: arrays.contiguous(array) for suffix, array in found.items() if array is not None}


def read_saved(tensors: LayerTensors) -> QuantizedLayer:
    arrays, text = tensors.arrays, bytes(tensors.take(".form", ("uint8",), ["length"]).tolist())
    form = Settings(json_object(text, "form"), "form")
    form.choice("version", [SAVED_VERSION])
    format, size = FORMATS[form.choice("format", [*FORMATS])], form.count("group_size")
    codes = tensors.take(".codes", ("uint8",), ["N", "bytes"], ["experts", "N", "bytes"])
    *rows, k = form.counts("shape", codes.ndim)
    if list(codes.shape) != (shape := [*rows, group_count(k, 8 // format.bits)]):
        raise UsageError(f"codes must have the shape {shape}, not {list(codes.shape)}")
    groups = [*rows, group_count(k, size)]
    scales = tensors.take(".scales", (*FLOAT_SCALES, "uint8"), groups)
    if format.scale_types == ("e4m3",):
        scales = arrays.view(scales, "e4m3")
    zeros = tensors.take(".zero_points", ("uint8",), groups) if form.flag("zero_points", False) else None
    overall = tensors.take(".global_scale", ("fp32",), rows) if format.has_global_scale else None
    order = None
    if form.flag("input_order", False):
        order = tensors.take(".input_order", ("int32",), [*rows[:-1], k])
        if not ((order >= 0) & (order < k)).all():
            raise UsageError(f"input_order must hold the numbers of the {k} inputs")
    codes = split_words(arrays, codes, format.bits)[..., :k]
    weight = plain_weight(
        codes, format.name, scales, group_size=size, zero_points=zeros, global_scale=overall
    )
    return QuantizedLayer(weight, order, form.count("block_rows"))

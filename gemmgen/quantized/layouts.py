"""Each reader here turns one layer's tensors, as one writer lays them out, into a plain weight.

A layer has N outputs and K inputs. Slot i of a word is its i-th group of 4 or 8 bits, from the low end.
"""

import math

import numpy as np

from gemmgen.errors import UsageError
from gemmgen.quantized.arrays import Array, NumPyArrays
from gemmgen.quantized.files import json_object
from gemmgen.quantized.formats import FLOAT_SCALES, FORMATS, NF4
from gemmgen.quantized.layer import LayerTensors, QuantizedLayer
from gemmgen.quantized.settings import Settings
from gemmgen.quantized.weight import group_count, plain_weight, scale_values

_WORDS = ("int32",)
_INDICES = ("int32", "int64")
_BYTES = ("uint8",)
_EXPONENTS = ("uint8", "e8m0")


def split_words(arrays: NumPyArrays, words: Array, bits: int = 4, high_first: bool = False) -> Array:
    """Spread the words of the last axis into one byte for each slot."""
    data = arrays.view(words, "uint8")
    if bits == 8:
        return data
    halves = [data >> 4, data & 15] if high_first else [data & 15, data >> 4]
    return arrays.module.stack(halves, -1).reshape(*data.shape[:-1], -1)


def _words(count: int, bits: int) -> int:
    return group_count(count, 32 // bits)


def _group_size(group_size: int, k: int) -> int:
    """A size of -1 means one group for each row."""
    return k if group_size == -1 else group_size


def _permutation(tensors: LayerTensors, suffix: str, k: int, group_size: int) -> Array | None:
    """Return the order of K that makes each group contiguous, given a tensor of each input's group."""
    arrays = tensors.arrays
    groups = tensors.take(suffix, _INDICES, [k])
    in_order = arrays.from_numpy(np.arange(k) // group_size)
    if (groups == in_order).all():
        return None
    order = arrays.stable_argsort(groups)
    if not (groups[order] == in_order).all():
        raise UsageError(f"{suffix[1:]} does not divide the {k} inputs into groups of {group_size}")
    return arrays.cast(order, "int32")


def _integer_layer(
    arrays: NumPyArrays,
    bits: int,
    group_size: int,
    codes: Array,
    scales: Array,
    zeros: Array | None,
    permutation: Array | None = None,
) -> QuantizedLayer:
    """Zero points that all have the default value are dropped, whatever the config says of symmetry."""
    format = FORMATS[f"int{bits}"]
    if zeros is not None:
        zeros = None if (zeros == format.default_zero_point).all() else arrays.contiguous(zeros)
    codes = arrays.contiguous(codes if permutation is None else codes[:, permutation])
    scales = arrays.contiguous(scales)
    weight = plain_weight(codes, format.name, scales, group_size=group_size, zero_points=zeros)
    return QuantizedLayer(weight, permutation)


def read_gptq(
    tensors: LayerTensors, bits: int, group_size: int, activation_order: bool, version: int
) -> QuantizedLayer:
    """GPTQ packs the codes along K and the zero points along N. Its tensors have N as their last axis."""
    arrays = tensors.arrays
    words = tensors.take(".qweight", _WORDS, [f"K / {32 // bits}", "N"])
    k, n = len(words) * 32 // bits, words.shape[1]
    has_groups = activation_order or ".g_idx" in tensors
    if has_groups:
        k = len(tensors.take(".g_idx", _INDICES, ["K"]))
        if _words(k, bits) != len(words):
            raise UsageError(
                f"qweight has {len(words)} rows, but g_idx has {k} inputs, "
                f"which take {_words(k, bits)} rows at {bits} bits"
            )
    size = _group_size(group_size, k)
    scales = tensors.take(".scales", FLOAT_SCALES, [group_count(k, size), n])
    zeros = tensors.take(".qzeros", _WORDS, [len(scales), _words(n, bits)])
    if version == 1:
        # GPTQModel subtracts a word with 1 in every slot, so a zero point of 0 borrows from its neighbour.
        # Adding the whole word back undoes that. Other writers cannot store a zero point of 0.
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
    permutation = _permutation(tensors, ".g_idx", k, size) if has_groups else None
    codes, zeros = split_words(arrays, words.T, bits)[:, :k], split_words(arrays, zeros, bits)[:, :n]
    return _integer_layer(arrays, bits, size, codes, scales.T, zeros.T, permutation)


def read_awq(tensors: LayerTensors, group_size: int) -> QuantizedLayer:
    """AWQ packs both codes and zero points along N. A word holds the columns 0, 2, 4, 6, 1, 3, 5 and 7."""

    def unpack(words: Array) -> Array:
        slots = split_words(tensors.arrays, words).reshape(len(words), -1, 2, 4)
        return slots.swapaxes(-1, -2).reshape(len(words), -1).T

    words = tensors.take(".qweight", _WORDS, ["K", "N / 8"])
    k, width = words.shape
    size = _group_size(group_size, k)
    scales = tensors.take(".scales", FLOAT_SCALES, [group_count(k, size), width * 8])
    zeros = tensors.take(".qzeros", _WORDS, [len(scales), width])
    return _integer_layer(tensors.arrays, 4, size, unpack(words), scales.T, unpack(zeros))


def read_compressed_integers(
    tensors: LayerTensors, bits: int, group_size: int, symmetric: bool, activation_order: bool
) -> QuantizedLayer:
    """compressed-tensors stores signed values plus 8 or 128, which are already our codes."""
    arrays = tensors.arrays
    n, k = tensors.take(".weight_shape", _INDICES, [2]).tolist()
    words = tensors.take(".weight_packed", _WORDS, [n, _words(k, bits)])
    size = _group_size(group_size, k)
    scales = tensors.take(".weight_scale", FLOAT_SCALES, [n, group_count(k, size)])
    zeros = permutation = None
    if not symmetric:
        zeros = tensors.take(".weight_zero_point", _WORDS, [_words(n, bits), scales.shape[1]])
        zeros = split_words(arrays, zeros.T, bits)[:, :n].T
    if activation_order or ".weight_g_idx" in tensors:
        permutation = _permutation(tensors, ".weight_g_idx", k, size)
    return _integer_layer(
        arrays, bits, size, split_words(arrays, words, bits)[:, :k], scales, zeros, permutation
    )


def _e2m1_tensors(
    tensors: LayerTensors, suffix: str, scale_types: tuple[str, ...], group_size: int
) -> tuple[Array, Array]:
    """Return the codes and scales of a 4-bit float format. The low half of a byte has the even k."""
    codes = split_words(tensors.arrays, tensors.take(suffix, _BYTES, ["N", "K / 2"]))
    n, k = codes.shape
    return codes, tensors.take(".weight_scale", scale_types, [n, group_count(k, group_size)])


def read_compressed_mxfp4(tensors: LayerTensors) -> QuantizedLayer:
    codes, scales = _e2m1_tensors(tensors, ".weight_packed", _EXPONENTS, 32)
    return QuantizedLayer(plain_weight(codes, "mxfp4", scales))


def read_compressed_nvfp4(tensors: LayerTensors) -> QuantizedLayer:
    """compressed-tensors divides by its global scale."""
    codes, scales = _e2m1_tensors(tensors, ".weight_packed", ("e4m3",), 16)
    divisor = tensors.take(".weight_global_scale", ("fp32",), [1], []).item()
    if not 0 < divisor < math.inf:
        raise UsageError(f"weight_global_scale must be positive and finite, not {divisor}")
    return QuantizedLayer(plain_weight(codes, "nvfp4", scales, global_scale=1 / divisor))


def read_modelopt_nvfp4(tensors: LayerTensors) -> QuantizedLayer:
    """ModelOpt multiplies by its global scale."""
    codes, scales = _e2m1_tensors(tensors, ".weight", ("e4m3",), 16)
    factor = tensors.take(".weight_scale_2", ("fp32",), [], [1])
    return QuantizedLayer(plain_weight(codes, "nvfp4", scales, global_scale=factor))


def read_gpt_oss(tensors: LayerTensors) -> QuantizedLayer:
    """A layer is `gate_up_proj` or `down_proj`, for all experts.

    Rows keep the file's order, so those of `gate_up_proj` alternate between gate and up, as its bias does.
    """
    blocks = tensors.take("_blocks", _BYTES, ["experts", "N", "K / 32", 16])
    scales = tensors.take("_scales", _EXPONENTS, blocks.shape[:3])
    codes = split_words(tensors.arrays, blocks).reshape(*blocks.shape[:2], -1)
    return QuantizedLayer(plain_weight(codes, "mxfp4", scales))


def read_compressed_fp8(tensors: LayerTensors, has_row_scales: bool) -> QuantizedLayer:
    """A whole row, or else the whole weight, has one scale."""
    arrays, codes = tensors.arrays, tensors.take(".weight", ("e4m3",), ["N", "K"])
    n, k = codes.shape
    scales = tensors.take(".weight_scale", FLOAT_SCALES, *([[n, 1]] if has_row_scales else [[1], []]))
    scales = scales if has_row_scales else arrays.repeat(scales.reshape(1, 1), n, 0)
    return QuantizedLayer(plain_weight(arrays.view(codes, "uint8"), "e4m3", scales, group_size=k))


def read_block_fp8(
    tensors: LayerTensors, block_rows: int, scale_suffix: str = "_scale_inv"
) -> QuantizedLayer:
    """The scales multiply, despite their name. Stacked experts are a parameter, with no ".weight"."""
    arrays = tensors.arrays
    suffix = "" if "" in tensors or "_scale_inv" in tensors else ".weight"
    codes = tensors.take(suffix, ("e4m3",), ["N", "K"], ["experts", "N", "K"])
    *experts, n, k = codes.shape
    shape = [*experts, group_count(n, block_rows), group_count(k, 128)]
    scales = scale_values(
        arrays, tensors.take(suffix + scale_suffix, FLOAT_SCALES + _EXPONENTS, shape), "e8m0"
    )
    scales = arrays.contiguous(arrays.repeat(scales, min(block_rows, n), -2)[..., :n, :])
    return QuantizedLayer(plain_weight(arrays.view(codes, "uint8"), "e4m3", scales), block_rows=block_rows)


def _nf4_scales(tensors: LayerTensors, state: Settings, count: int) -> Array:
    """With double quantization, the scales are themselves codes, in blocks that have scales."""
    if "nested_offset" not in state:
        return tensors.take(".weight.absmax", ("fp32",), [count])
    arrays, size = tensors.arrays, state.count("nested_blocksize")
    codes = tensors.take(".weight.absmax", _BYTES, [count])
    values = tensors.take(".weight.nested_quant_map", ("fp32",), [256])
    scales = tensors.take(".weight.nested_absmax", ("fp32",), [group_count(count, size)])
    scales = arrays.repeat(scales, min(size, count), 0)[:count]
    return values[arrays.cast(codes, "int32")] * scales + state.number("nested_offset")


def read_nf4(tensors: LayerTensors) -> QuantizedLayer:
    """bitsandbytes flattens the weight, and puts the first of two codes in a byte's high half."""
    name = "weight.quant_state.bitsandbytes__nf4"
    state = Settings(json_object(bytes(tensors.take(f".{name}", _BYTES, ["length"]).tolist()), name), name)
    state.choice("quant_type", ["nf4"])
    size = state.choice("blocksize", FORMATS["nf4"].group_sizes)
    n, k = state.counts("shape", 2)
    if k % size:
        raise UsageError(f"K is {k}, so bitsandbytes' blocks of {size} cross rows, which nf4's groups cannot")
    if tuple(tensors.take(".weight.quant_map", ("fp32",), [16]).tolist()) != NF4:
        raise UsageError("weight.quant_map is not the NF4 table")
    # bnb_4bit_quant_storage lets the bytes pose as any type.
    codes = split_words(tensors.arrays, tensors.take(".weight", None, ["N * K / 2", 1]), high_first=True)
    if (count := math.prod(codes.shape)) != n * k:
        raise UsageError(f"weight holds {count} codes, but its quant_state gives the shape {[n, k]}")
    scales = _nf4_scales(tensors, state, n * k // size)
    return QuantizedLayer(plain_weight(codes.reshape(n, k), "nf4", scales.reshape(n, -1)))

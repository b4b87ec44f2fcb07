"""This module turns a packed weight back into a tensor, for gradients and for calls that have no kernel."""

import functools
import math
import struct

import torch
from torch import Tensor

from gemmgen.quantized.packing import Quantization
from gemmgen.runtime.libraries import torch_dtype_name
from gemmgen.torch.product import define_op
from gemmgen.torch.quantized.forms import as_weight, read_form
from gemmgen.torch.small_kernel import SmallKernel
from gemmgen.torch.support import objection

_THREADS, _RUN, _MOST_BLOCKS = 128, 8, 8192
_TYPES = (torch.bfloat16, torch.float16, torch.float32)


@functools.cache
def decoding_kernel(quantization: Quantization, element: str) -> SmallKernel:
    bits = [f"{struct.unpack('<I', struct.pack('<f', x))[0]:#x}" for x in quantization.weight_format.values]
    constants = {"quantization": quantization, "element": element, "value_bits": bits}
    types = [element, quantization.scale_dtype]
    return SmallKernel("weights/decode", "decode_weight", _THREADS, 0, types, **constants)


def _empty(data: Tensor, form: str, dtype: torch.dtype) -> Tensor:
    """Its rows are padded to whole runs, which also aligns them for a product."""
    _, n, k = read_form(form)
    runs = -(-k // _RUN)
    shape = (*data.shape[:-2], n, k)
    strides = (n * runs * _RUN, runs * _RUN, 1)[-len(shape) :]
    return data.new_empty(math.prod(shape[:-1]) * runs * _RUN, dtype=dtype).as_strided(shape, strides)


def _decode(data: Tensor, form: str, dtype: torch.dtype) -> Tensor:
    (quantization, n, k), out = read_form(form), _empty(data, form, dtype)
    if dtype not in _TYPES or objection(data.device, dtype) or not out.numel():
        return out.copy_(as_weight(data, form).dequantize())
    rows, sizes = math.prod(out.shape[:-1]), (quantization.line_bytes(k), *quantization.part_bytes(k)[:2])
    whole = out.as_strided((rows, out.stride(-2)), (out.stride(-2), 1))
    kernel = decoding_kernel(quantization, torch_dtype_name(dtype))
    kernel.launch(min(rows, _MOST_BLOCKS), rows, data.contiguous(), whole, n, -(-k // _RUN), *sizes)
    return out


define_op("gemmgen::decode_weight", "(Tensor data, str form, ScalarType dtype) -> Tensor", _decode, _empty)


def decode(data: Tensor, form: str, dtype: torch.dtype) -> Tensor:
    """Return the weights as `PackedWeight.dequantize` does, but in one kernel."""
    return torch.ops.gemmgen.decode_weight.default(data, form, dtype)

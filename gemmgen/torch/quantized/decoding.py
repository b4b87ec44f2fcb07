"""This module turns a packed weight back into a tensor, for gradients and for calls that have no kernel."""

import functools
import math
import struct

import torch
from torch import Tensor

from gemmgen.quantized.packing import Quantization
from gemmgen.runtime.libraries import torch_dtype_name
from gemmgen.torch.product import define_op
from gemmgen.torch.quantized.blocks import BlockForm
from gemmgen.torch.quantized.forms import as_weight, read_form, unpacked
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


@functools.cache
def block_decoding_kernel(element: str) -> SmallKernel:
    return SmallKernel(
        "weights/decode_blocks", "decode_blocks", _THREADS, 0, [element, "e4m3"], element=element
    )


def _empty(data: Tensor, form: str, dtype: torch.dtype) -> Tensor:
    """Its rows are padded to whole runs, which also aligns them for a product."""
    n, k = read_form(form)[-2:]
    runs = -(-k // _RUN)
    shape = (*data.shape[:-2], n, k)
    strides = (n * runs * _RUN, runs * _RUN, 1)[-len(shape) :]
    return data.new_empty(math.prod(shape[:-1]) * runs * _RUN, dtype=dtype).as_strided(shape, strides)


def _decode(data: Tensor, text: str, dtype: torch.dtype) -> Tensor:
    form, out = read_form(text), _empty(data, text, dtype)
    if dtype not in _TYPES or objection(data.device, dtype) or not out.numel():
        return out.copy_(unpacked(as_weight(data, text)).weight.dequantize())
    if isinstance(form, BlockForm):
        kernel, sizes = block_decoding_kernel(torch_dtype_name(dtype)), [math.prod(data.shape[-2:])]
    else:
        kernel = decoding_kernel(form.quantization, torch_dtype_name(dtype))
        sizes = [form.quantization.line_bytes(form.k), *form.quantization.part_bytes(form.k)[:2]]
    rows, runs = math.prod(out.shape[:-1]), -(-form.k // _RUN)
    whole = out.as_strided((rows, runs * _RUN), (runs * _RUN, 1))
    kernel.launch(min(rows, _MOST_BLOCKS), rows, data.contiguous(), whole, form.n, runs, *sizes)
    return out


define_op("gemmgen::decode_weight", "(Tensor data, str form, ScalarType dtype) -> Tensor", _decode, _empty)


def decode(data: Tensor, form: str, dtype: torch.dtype) -> Tensor:
    """Return the weights as `PackedWeight.dequantize` does, but in one kernel."""
    return torch.ops.gemmgen.decode_weight.default(data, form, dtype)

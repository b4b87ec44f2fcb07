"""A module, an op and a pickle hold a quantized weight as a tensor of bytes and a line of text: its form."""

import functools

import torch
from torch import Tensor

from gemmgen.api.selection import complete_for
from gemmgen.errors import Error, UsageError
from gemmgen.language.reader import read_schedule
from gemmgen.quantized.layer import QuantizedLayer
from gemmgen.quantized.packed import WeightForm, unpack
from gemmgen.quantized.packing import LAYOUT_VERSION, WHOLE_ROWS, Quantization
from gemmgen.runtime.weights import PackedWeight, packed_from
from gemmgen.torch import support
from gemmgen.torch.quantized.blocks import ALIGNMENT, BLOCK, BlockForm, BlockWeight

Weight = PackedWeight | BlockWeight

_BLOCKS = "blocks"
# A GPU has kernels for a kind of weight if it can complete its schedule.
_PACKED_SCHEDULE = {"dtype": {"a": "fp16", "b": "int4"}}
_BLOCK_SCHEDULE = {"dtype": "e4m3", "scaling": "block"}


def form_text(form: WeightForm | BlockForm) -> str:
    """Return such a line as "layout 1 int4 128 bf16 symmetric 4096 14336"."""
    words = _BLOCKS
    if isinstance(form, WeightForm):
        kind = form.quantization
        zeros = "asymmetric" if kind.zero_points else "symmetric"
        words = f"{kind.format} {kind.group_size} {kind.scale_dtype} {zeros}"
    return f"layout {LAYOUT_VERSION} {words} {form.n} {form.k}"


@functools.cache
def read_form(text: str) -> WeightForm | BlockForm:
    _, version, *words, n, k = text.split()
    if version != str(LAYOUT_VERSION):
        raise UsageError(
            f"this weight is packed in layout {version}, and this gemmgen reads {LAYOUT_VERSION}; "
            "save the model's state dict, which every later release reads, and not a pickle"
        )
    if words == [_BLOCKS]:
        return BlockForm(int(n), int(k))
    format, size, scale_dtype, zeros = words
    quantization = Quantization(
        format, size if size == WHOLE_ROWS else int(size), scale_dtype, zeros == "asymmetric"
    )
    return WeightForm(quantization, int(n), int(k))


def describe(form: WeightForm | BlockForm) -> str:
    kind = form.quantization if isinstance(form, WeightForm) else f"e4m3 in blocks of {BLOCK} x {BLOCK}"
    return f"{form.n} x {form.k} of {kind}"


def as_weight(data: Tensor, text: str, is_transposed: bool = False) -> Weight:
    if isinstance(form := read_form(text), BlockForm):
        return BlockWeight(data, form, is_transposed)
    return PackedWeight(data, form, is_transposed)


@functools.cache
def _has_tensor_cores(index: int, for_blocks: bool) -> bool:
    try:
        complete_for(read_schedule(_BLOCK_SCHEDULE if for_blocks else _PACKED_SCHEDULE), device=index)
    except Error:
        return False
    return True


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_kernels(device: torch.device, dtype: torch.dtype, text: str) -> bool:
    """Return whether a product with such activations can read a weight of this form."""
    if dtype not in (torch.bfloat16, torch.float16) or support.objection(device, dtype):
        return False
    return _has_tensor_cores(device.index or 0, isinstance(read_form(text), BlockForm))


def fits_blocks(layer: QuantizedLayer) -> bool:
    """Stacked experts may have a gate, and each half of that needs whole blocks."""
    *experts, n, k = layer.weight.shape
    return layer.block_rows == BLOCK and k % ALIGNMENT == 0 and not (experts and n % (2 * BLOCK))


def packed(layer: QuantizedLayer) -> Weight:
    """A GPU with no FP8 tensor cores decodes block-scaled FP8 in its kernels, like any other format."""
    device = layer.weight.codes.device
    if fits_blocks(layer) and (device.type != "cuda" or _has_tensor_cores(device.index, True)):
        return BlockWeight.of(layer.weight)
    return packed_from(layer.weight)


def unpacked(weight: Weight, input_order: Tensor | None = None) -> QuantizedLayer:
    if isinstance(weight, BlockWeight):
        return QuantizedLayer(weight.plain(), input_order, BLOCK)
    return QuantizedLayer(unpack(weight.data, weight.form), input_order)

"""An op, a pickle and a state dict carry a packed weight as a tensor of bytes and a line of text."""

import functools

from torch import Tensor

from gemmgen.errors import UsageError
from gemmgen.quantized.packed import WeightForm
from gemmgen.quantized.packing import LAYOUT_VERSION, WHOLE_ROWS, Quantization
from gemmgen.runtime.weights import PackedWeight


def form_text(form: WeightForm) -> str:
    """Return such a line as "layout 1 int4 128 bf16 symmetric 4096 14336"."""
    kind = form.quantization
    zeros = "asymmetric" if kind.zero_points else "symmetric"
    words = f"{kind.format} {kind.group_size} {kind.scale_dtype} {zeros}"
    return f"layout {LAYOUT_VERSION} {words} {form.n} {form.k}"


@functools.cache
def read_form(text: str) -> WeightForm:
    _, version, *words = text.split()
    if version != str(LAYOUT_VERSION):
        raise UsageError(
            f"this weight is packed in layout {version}, and this gemmgen reads {LAYOUT_VERSION}"
        )
    format, size, scale_dtype, zeros, n, k = words
    quantization = Quantization(
        format, size if size == WHOLE_ROWS else int(size), scale_dtype, zeros == "asymmetric"
    )
    return WeightForm(quantization, int(n), int(k))


def as_weight(data: Tensor, form: str) -> PackedWeight:
    return PackedWeight(data, read_form(form))

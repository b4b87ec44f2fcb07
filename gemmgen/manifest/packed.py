"""The sizes of a packed weight, as expressions of a product's N and K."""

from gemmgen.language.schedule import Expr, fold
from gemmgen.manifest.expressions import round_up
from gemmgen.quantized.packing import LINE_MULTIPLE, SLICE_BYTES, STRIP_ROWS, Quantization

STRIPS: Expr = ("ceil_div", "n", STRIP_ROWS)


def code_bytes(quantization: Quantization) -> Expr:
    """A strip's line starts with so many bytes of codes."""
    return ("*", ("ceil_div", "k", quantization.slice_depth), SLICE_BYTES)


def record_bytes(quantization: Quantization) -> Expr:
    size = quantization.group_size
    groups = ("ceil_div", "k", size) if isinstance(size, int) else ("min", "k", 1)
    return ("*", groups, quantization.record_bytes)


def line_bytes(quantization: Quantization) -> Expr:
    parts = code_bytes(quantization), record_bytes(quantization), quantization.global_scale_bytes
    return round_up(fold("+", *filter(None, parts)), LINE_MULTIPLE)


def plain_arrays(quantization: Quantization) -> list[str]:
    """Names the arrays that a weight is packed from."""
    optional = {"zero_points": quantization.zero_points, "global_scale": quantization.global_scale_bytes}
    return ["codes", "scales", *(name for name, is_present in optional.items() if is_present)]

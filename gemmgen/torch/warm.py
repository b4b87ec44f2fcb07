"""These functions repeat a plain or biased product by a shortcut, which makes no views of its tensors.

A layer's three products differ only in which operand is transposed, which a `Layout` says.
"""

from torch import Tensor, float32

from gemmgen.runtime import dispatch, shortcuts
from gemmgen.torch.launch import as_matrix, launch_matrices, plain_selector, with_axes_of
from gemmgen.torch.support import allows_tf32

Layout = int
# A weight's K axis is also the layout of its layer's product.
AS_GIVEN, SECOND_TRANSPOSED, FIRST_TRANSPOSED = range(3)


def launch_again(layout: Layout | str, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor | None:
    """Repeat a product that was remembered for tensors like these, if there is one."""
    owner = layout, first.dtype is float32 and allows_tf32()
    return shortcuts.take(owner, (first, second) if bias is None else (first, second, bias))


def _matrices(layout: Layout, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    a, b = as_matrix(first), as_matrix(second)
    return a.t() if layout == FIRST_TRANSPOSED else a, b.t() if layout == SECOND_TRANSPOSED else b


def remember(layout: Layout, first: Tensor, second: Tensor, bias: Tensor | None, result: Tensor) -> None:
    if all(each.ndim == 2 or each.is_contiguous() for each in (first, second)):  # any other was copied
        # Another thread may flip the switch, and a tf32 kernel must never be noted for full precision.
        is_allowed = first.dtype is float32 and allows_tf32()
        (a, b), others = _matrices(layout, first, second), {} if bias is None else {"bias": bias}
        selector = plain_selector(first, is_allowed, bias is not None)
        tensors = first, second, *others.values()
        dispatch.teach((layout, is_allowed), tensors, selector, {"a": a, "b": b, **others}, result)


def launch_first(layout: Layout, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    """Launch with all the checks, and let `launch_again` repeat that."""
    result = launch_matrices(*_matrices(layout, first, second), bias)
    if layout != FIRST_TRANSPOSED:
        result = with_axes_of(first, result)
    remember(layout, first, second, bias, result)
    return result

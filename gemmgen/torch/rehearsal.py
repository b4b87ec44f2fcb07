"""A function that launches several products would wait for each one's kernel in turn, on its first call.

So it is rehearsed once: it runs without its products, whose kernels all start compiling instead.
"""

from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from gemmgen.api.selection import Selector
from gemmgen.runtime import dispatch
from gemmgen.runtime.libraries import library_of
from gemmgen.runtime.problem import read_problem
from gemmgen.toolchain import background

_is_rehearsing = ContextVar("is_rehearsing", default=False)
_rehearsed: set[Hashable] = set()


def rehearse_once(form: Hashable, function: Callable[[], object]) -> None:
    """`form` stands for all that decides the function's menus of kernels.

    Its products' outputs stay unwritten, so it must neither index by them nor change its inputs.
    """
    if form in _rehearsed:
        return
    _rehearsed.add(form)
    is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    if background.worker_count() and not is_captured:  # a graph would replay the rehearsal too
        token = _is_rehearsing.set(True)
        try:
            function()
        finally:
            _is_rehearsing.reset(token)


def run_or_rehearse(
    selector: Selector, a: Tensor, b: Tensor, out: Tensor | None, operands: Mapping[str, Any]
) -> Any:
    if not _is_rehearsing.get():
        return dispatch.run(selector, a, b, out, operands, None, None)
    arrays, scalars = dispatch.split_operands(a, b, out, operands)
    library: Any = library_of(Tensor)
    views = {name: library.view(name, array) for name, array in arrays.items()}
    return selector.start_compiling(read_problem(views, scalars, selector.signature))

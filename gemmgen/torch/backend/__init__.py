"""This package is `torch.compile(model, backend="gemmgen")`: Inductor, with its products run by gemmgen.

`rewriting` walks each forward and backward graph. For every one of `products`, `growth` follows the result
through the ops that `operations` can translate, and `costs` chooses how many of them to fuse. `gates` offers
two products as one, and `sums` a sum as a product. The generated code then calls a `site`. Only `inductor`
uses Inductor's private API.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from gemmgen.errors import UnavailableError
from gemmgen.torch.private import register_backend


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """Compile a graph of Dynamo's. `mode` and `options` are Inductor's."""
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 11):
        raise UnavailableError(
            f'backend="gemmgen" needs PyTorch 2.11 or later, and this is {torch.__version__}; '
            "gemmgen.torch.patch works without it"
        )
    # These import Inductor, which takes seconds that a program without torch.compile should not pay.
    from gemmgen.torch.backend import inductor, log, products, rewriting

    # A cached graph is not rewritten again, and so would be missing from the log.
    key = None if log.is_read() else rewriting.fingerprint()
    decompositions = products.decompositions
    return inductor.compile_with(rewriting.rewrite, key, decompositions, module, inputs, mode, options)


def _reset() -> None:
    if inductor := sys.modules.get(f"{__name__}.inductor"):
        inductor.reset()


compile_graph.reset = _reset  # type: ignore[attr-defined]  # `torch.compiler.reset` calls this


def register() -> None:
    """Name the backend, unless the installed package's entry point does. Dynamo refuses a name twice."""
    if "gemmgen" not in torch.compiler.list_backends():
        register_backend(compile_graph, "gemmgen")

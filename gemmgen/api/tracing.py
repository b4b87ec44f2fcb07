"""These hooks hand a traced call to its framework's package, which is imported only then."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from gemmgen.api.selection import Selector
from gemmgen.runtime import dispatch
from gemmgen.runtime.taken import Taken, unwrap


def dynamo_is_tracing() -> bool:
    """Say whether `torch.compile` is tracing the caller. Asking PyTorch would cost every call more."""
    return False


def _yes() -> bool:
    return True


def _leave_graph(*arguments: Any) -> Any:
    from gemmgen.torch.traced import leave_graph

    return leave_graph(*arguments)


# Dynamo traces the function under this attribute in place of its owner.
dynamo_is_tracing._torchdynamo_inline = _yes  # type: ignore[attr-defined]
dispatch.run._torchdynamo_inline = _leave_graph  # type: ignore[attr-defined]


def trace_in_torch(
    options: tuple[Any, ...], a: Any, b: Any, out: Any, named: Mapping[str, Any], stream: Any, workspace: Any
) -> Any:
    from gemmgen.torch.traced import trace

    a, b, named = unwrap(a, b, named)
    return trace(options, a, b, out, named, stream, workspace)


def has_jax_tracer(values: Iterable[Any]) -> bool:
    jax = sys.modules.get("jax")
    arrays = (
        x for value in values for x in ((value.array, value.index) if isinstance(value, Taken) else (value,))
    )
    return jax is not None and any(isinstance(array, jax.core.Tracer) for array in arrays)


def trace_in_jax(
    selector: Selector, a: Any, b: Any, out: Any, named: Mapping[str, Any], stream: Any, workspace: Any
) -> Any:
    from gemmgen.jax.traced import trace

    a, b, named = unwrap(a, b, named)
    return trace(selector, a, b, out, named, stream, workspace)

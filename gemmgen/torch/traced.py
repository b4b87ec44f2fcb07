"""Dynamo traces this module in place of `matmul` and `grouped_matmul`, so it keeps to plain Python.

Whatever Dynamo cannot follow, such as reading an epilogue, runs once in a function with a constant result.
"""

import os
from collections import namedtuple
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from inspect import getmembers, isclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from gemmgen.api.functions import _selector
from gemmgen.errors import UsageError
from gemmgen.language import schedule, tree
from gemmgen.runtime import dispatch
from gemmgen.runtime.exchange import WORKSPACE
from gemmgen.torch.matmul_ops import GraphCall
from gemmgen.torch.private import graph_break, keep_dynamo_out

_SCHEDULE_PARTS: Any = tuple(
    kind for module in (schedule, tree) for _, kind in getmembers(module, isclass) if is_dataclass(kind)
)


def trace(
    options: tuple[Any, ...], a: Any, b: Any, out: Any, named: Mapping[str, Any], stream: Any, workspace: Any
) -> Any:
    """Put a call into the graph. One that cannot go there breaks the graph, and runs as it does outside."""
    given = {"a": a, "b": b, **named, "out": out, WORKSPACE: workspace}
    values = {name: value for name, value in given.items() if value is not None}
    constants = _flatten(options)
    outputs, scalar_names, obstacle = _read_names(constants)
    for name in scalar_names:  # Dynamo takes NumPy's numbers for arrays
        if isinstance(values.get(name), np.ndarray) and not values[name].ndim:
            values[name] = float(values[name])
    obstacle = obstacle or _obstacle(values, outputs, stream)
    if obstacle:
        graph_break(msg=f"gemmgen: {obstacle}")
        return _matmul_outside(options, a, b, out, named, stream, workspace)

    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    scalars = {name: value for name, value in values.items() if name not in tensors}
    written = {name: tensors.pop(name) for name in (*outputs, "out", WORKSPACE) if name in tensors}
    for name, tensor in tensors.items():
        if tensor.requires_grad and torch.is_grad_enabled():
            _warn_of_gradient(name)
    arrays = {name: tensor.detach() for name, tensor in tensors.items()}
    inputs = arrays.pop("a"), arrays.pop("b"), list(arrays.values()), list(scalars.values())
    text = _text(constants, tuple(arrays), tuple(scalars), tuple(written))
    if written:
        new = torch.ops.gemmgen.new_outputs.default(*inputs, list(written.values()), text)
        written.update(zip([name for name in outputs if name not in written], new, strict=True))
        text = _text(constants, tuple(arrays), tuple(scalars), tuple(written))
        torch.ops.gemmgen.matmul_into.default(*inputs, list(written.values()), text)
        results = [written[name] for name in outputs]
    else:
        results = torch.ops.gemmgen.matmul.default(*inputs, text)
    return results[0] if outputs == ("out",) else namedtuple("Outputs", outputs, rename=True)(*results)


def _obstacle(values: Mapping[str, Any], outputs: Sequence[str], stream: Any) -> str:
    """Say why a graph cannot hold the call, or return an empty string."""
    if stream is not None:
        return "a compiled graph runs on the current stream; leave out stream="
    for name in ("a", "b", *values):
        value, is_written = values.get(name), name in (*outputs, "out", WORKSPACE)
        if not isinstance(value, Tensor):
            if is_written or name in ("a", "b") or not isinstance(value, (int, float)):
                return f"{name} is no tensor, and only tensors and an epilogue's scalars can be compiled"
        elif is_written and value.requires_grad and torch.is_grad_enabled():
            return f"{name} {dispatch.UNSEEN_WRITE}"
        elif is_written and (value is values.get("a") or value is values.get("b")):
            return f"{name} shares elements with a or b"
    return ""


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _matmul_outside(options: tuple[Any, ...], *arguments: Any) -> Any:
    return dispatch.run(_selector(*options), *arguments)


def leave_graph(*arguments: Any) -> Any:
    """Dynamo traces this in place of `dispatch.run`, which only a `Kernel` leads it to."""
    _shield_dispatch()
    graph_break(msg="gemmgen: no graph can hold a Kernel's call; use matmul with schedule=")
    return _kernel_outside(*arguments)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _kernel_outside(*arguments: Any) -> Any:
    return dispatch.run(*arguments)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _shield_dispatch() -> None:
    """After the break Python calls the real function, and Dynamo must not start again inside it."""
    keep_dynamo_out(dispatch.run)


def _flatten(value: Any) -> Any:
    """Turn an option into nested tuples of constants. Reading each part makes Dynamo guard it."""
    if isinstance(value, dict):
        return dict, tuple([(key, _flatten(item)) for key, item in value.items()])
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple), tuple([_flatten(item) for item in value])
    if isinstance(value, (int, float)):
        return None, guard_scalar(value)  # `dynamic=True` makes symbols even of a tile's sizes
    if isinstance(value, os.PathLike):
        return None, str(value)
    if isinstance(value, _SCHEDULE_PARTS):
        names = [name for name in type(value).__match_args__ if name != "origin"]
        return type(value), tuple([(name, _flatten(getattr(value, name))) for name in names])
    return None, value


def _restore(flat: Any) -> Any:
    kind, content = flat
    if kind is None:
        return content
    if kind in (list, tuple):
        return kind(map(_restore, content))
    items = {key: _restore(item) for key, item in content}
    return items if kind is dict else kind(**items)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _read_names(constants: Any) -> tuple[tuple[str, ...], tuple[str, ...], str]:
    """Return the names of the outputs and of the scalars, or else what is wrong with the options."""
    try:
        signature = _selector(*_restore(constants)).signature
    except UsageError as error:
        return (), (), str(error)
    return signature.outputs, tuple(spec.name for spec in signature.with_role("scalar")), ""


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _text(constants: Any, *names: tuple[str, ...]) -> str:
    return GraphCall(_selector(*_restore(constants)), *names).text()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_of_gradient(name: str) -> None:
    dispatch.warn(f"{name} {dispatch.NO_GRADIENT}")

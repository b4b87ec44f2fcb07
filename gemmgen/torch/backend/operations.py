"""These tables translate ATen's pointwise ops and reductions into terms.

A row takes the op's own arguments, with a term for each tensor, and returns None for a case that the epilogue
language lacks. Inductor has already decomposed activations and their derivatives into these ops. A boolean is
1 or 0, and a cast between floating-point types is left out, as it is within Inductor's own kernels.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from gemmgen.torch.backend.terms import FusedTerm, apply, as_term

aten, prims = torch.ops.aten, torch.ops.prims

Row = Callable[..., FusedTerm | None]

REALS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
CAST = prims.convert_element_type.default
# These keep the elements and their order.
RESHAPES = {
    aten.reshape.default,
    aten.view.default,
    aten.alias.default,
    aten.unsqueeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
}


def _power(x: FusedTerm, exponent: float) -> FusedTerm | None:
    if exponent in (0.5, -0.5):
        return apply("sqrt" if exponent > 0 else "rsqrt", x)
    if exponent not in (-2, -1, 1, 2, 3, 4):
        return None
    power = x
    for _ in range(abs(int(exponent)) - 1):
        power = power * x
    return power if exponent > 0 else apply("/", 1, power)


def _clamp(x: FusedTerm, min: Any = None, max: Any = None) -> FusedTerm:
    x = x if min is None else apply("max", x, min)
    return x if max is None else apply("min", x, max)


def _cast(x: FusedTerm, dtype: torch.dtype) -> FusedTerm:
    return apply("!=", x, 0) if dtype is torch.bool else x


def _same(x: FusedTerm, **options: Any) -> FusedTerm:
    return x


def _each(packet: Any, row: Row, *overloads: str) -> dict[Any, Row]:
    return {getattr(packet, name): row for name in overloads or ("Tensor", "Scalar")}


_FUNCTIONS = (
    "abs",
    "exp",
    "exp2",
    "log",
    "log2",
    "sqrt",
    "rsqrt",
    "sin",
    "cos",
    "tanh",
    "erf",
    "floor",
    "round",
)
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}

# The result of one of these has a floating-point type.
_ARITHMETIC: dict[Any, Row] = {
    **{getattr(aten, name).default: partial(apply, name) for name in (*_FUNCTIONS, "sigmoid", "relu")},
    **_each(aten.add, lambda x, y, alpha=1: as_term(x) + as_term(y) * alpha),
    **_each(aten.sub, lambda x, y, alpha=1: as_term(x) - as_term(y) * alpha),
    **_each(aten.mul, partial(apply, "*")),
    **_each(aten.div, lambda x, y: as_term(x) / y),
    **_each(aten.clamp, _clamp, "default", "Tensor"),
    **_each(aten.clamp_min, partial(apply, "max"), "default", "Tensor"),
    **_each(aten.clamp_max, partial(apply, "min"), "default", "Tensor"),
    aten.maximum.default: partial(apply, "max"),
    aten.minimum.default: partial(apply, "min"),
    aten.neg.default: partial(apply, "-"),
    aten.reciprocal.default: partial(apply, "/", 1),
    aten.ceil.default: lambda x: -apply("floor", -x),
    aten.sign.default: lambda x: apply(">", x, 0) - apply("<", x, 0),
    aten.pow.Tensor_Scalar: _power,
    prims.fma.default: lambda x, y, z: as_term(x) * y + z,
}
# The result of one of these is boolean.
_LOGIC: dict[Any, Row] = {
    **{
        op: row
        for name, symbol in _COMPARISONS.items()
        for op, row in _each(getattr(aten, name), partial(apply, symbol)).items()
    },
    aten.isnan.default: lambda x: apply("!=", x, x),
    aten.isinf.default: lambda x: apply("==", apply("abs", x), math.inf),
    aten.logical_not.default: lambda x: apply("==", x, 0),
    aten.logical_and.default: lambda x, y: apply("!=", x, 0) * apply("!=", y, 0),
    aten.logical_or.default: lambda x, y: apply("where", x, 1, apply("!=", y, 0)),
    aten.bitwise_not.default: lambda x: apply("==", x, 0),
    aten.bitwise_and.Tensor: partial(apply, "*"),
    aten.bitwise_or.Tensor: partial(apply, "max"),
}
# These change no value, so they are worth following even for a vector.
COPIES: dict[Any, Row] = {
    CAST: _cast,
    aten.clone.default: _same,
    aten.expand.default: _same,
}
_CHOICES: dict[Any, Row] = {aten.where.self: partial(apply, "where"), **COPIES}

POINTWISE: dict[torch.dtype, dict[Any, Row]] = {  # by the type of the result
    **dict.fromkeys(REALS, _ARITHMETIC | _CHOICES),
    torch.bool: _LOGIC | _CHOICES,
}


def _mean(x: FusedTerm, count: int | None, **options: Any) -> FusedTerm | None:
    return apply("sum", x) / count if count else None


def _variance(x: FusedTerm, count: int | None, correction: Any = None, **options: Any) -> FusedTerm | None:
    """An epilogue passes over a row once, so it subtracts the square of the mean afterwards."""
    correction = 1 if correction is None else correction
    if not (count and isinstance(correction, int | float) and count > correction):
        return None
    total = apply("sum", x)
    return apply("max", apply("sum", x * x) - total * total / count, 0) / (count - correction)


def _plain(name: str) -> Row:
    return lambda x, count, **options: apply(name, x)


VAR_MEAN = aten.var_mean.correction  # which a LayerNorm has become
VARIANCES = (aten.var.correction, VAR_MEAN)
# An op has a row for each of its results. A row takes the term, the number of elements that are reduced or
# None if that varies, and the op's keywords.
REDUCTIONS: dict[Any, tuple[Row, ...]] = {
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), (_plain("sum"),)),
    **dict.fromkeys((aten.mean.default, aten.mean.dim), (_mean,)),
    **dict.fromkeys((aten.amax.default, aten.max.default), (_plain("max"),)),
    **dict.fromkeys((aten.amin.default, aten.min.default), (_plain("min"),)),
    aten.argmax.default: (_plain("argmax"),),
    aten.argmin.default: (_plain("argmin"),),
    aten.var.correction: (_variance,),
    VAR_MEAN: (_variance, _mean),
}

"""The epilogue's operations, as a table: how each is written, and its forms.

Every form is an expression over the arguments x, y and z. `cuda` is what a kernel computes, in float32;
besides the C math functions it may use `ptx::exp2`, `ptx::reciprocal`, and `ptx::min` and `ptx::max`, which
keep NaN. `cute` is the same in the CuTe DSL, over Float32 values.
`exact` (C++) and `numpy` are the textbook definition in float64, for checking a kernel.
`Operation.body` gives a kernel's form in any compute type.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# How tightly each notation binds.
COMPARISON, SUM, PRODUCT, SIGN, ATOM = range(5)

# This is log2 of the normal distribution's tail beyond |x|, as a minimax polynomial that puts the tail within
# 1e-8. It falls without end, so it needs no clamp, and takes half the instructions of `erff`.
_LOG2_OF_NORMAL_TAIL = """
    -1.0f + fabsf(x) * (-1.15110521f + fabsf(x) * (-0.459208196f + fabsf(x) * (-5.24961791e-2f +
    fabsf(x) * (7.06342134e-3f + fabsf(x) * (-1.36937432e-4f + fabsf(x) * (-1.86179745e-4f +
    fabsf(x) * (3.93775747e-5f + fabsf(x) * -2.83490203e-6f)))))))"""
# Where the textbook definition cancels in its tail. The second constant is -2 sqrt(2/pi).
_FP64_FORMS = {
    "gelu": "0.5 * x * erfc(-0.70710678118654752 * x)",
    "gelu_tanh": "x / (1.0 + exp(-1.5957691216057307 * x * (1.0 + 0.044715 * x * x)))",
}
# Of the operations that are closed over the integers. Only unsigned arithmetic is defined to wrap.
_INT32_FORMS = {
    "add": "int(unsigned(x) + unsigned(y))",
    "subtract": "int(unsigned(x) - unsigned(y))",
    "multiply": "int(unsigned(x) * unsigned(y))",
    "negate": "int(0u - unsigned(x))",
    "less": "x < y",
    "less_equal": "x <= y",
    "greater": "x > y",
    "greater_equal": "x >= y",
    "equal": "x == y",
    "not_equal": "x != y",
    "where": "x != 0 ? y : z",
    "min": "x < y ? x : y",
    "max": "x > y ? x : y",
    "clamp": "x > z || y > z ? z : x > y ? x : y",
    "abs": "x < 0 ? int(0u - unsigned(x)) : x",
    "relu": "x < 0 ? 0 : x",
    "leaky_relu": "x < 0 ? int(unsigned(x) * unsigned(y)) : x",
}
# In 64 bits an operation is used only where it cannot overflow.
_INT64_FORMS = _INT32_FORMS | {
    "add": "x + y",
    "subtract": "x - y",
    "multiply": "x * y",
    "negate": "-x",
    "abs": "x < 0 ? -x : x",
    "leaky_relu": "x < 0 ? x * y : x",
}


@dataclass(frozen=True)
class Operation:
    name: str  # a C identifier
    arity: int
    infix: str | None  # a C++ operator to print in place of a call
    cuda: str
    cute: str  # empty if that backend lacks it
    exact: str
    numpy: Callable[..., Any]
    written: str | None  # an operator or a function's name in epilogue text; None if users cannot write it
    precedence: int = ATOM
    defaults: tuple[float, ...] = ()  # of the last arguments; a tree always holds them all
    is_reserved: bool = True  # False: its name is special only where it is called

    @property
    def is_closed(self) -> bool:
        """Says whether integer arguments give an integer."""
        return self.name in _INT32_FORMS

    def body(self, compute: str) -> str:
        """Returns the CUDA expression in fp32, fp64 or, if the operation is closed, int32 or int64."""
        if compute in ("int32", "int64"):
            return (_INT32_FORMS if compute == "int32" else _INT64_FORMS)[self.name]
        return {"fp32": self.cuda, "fp64": _FP64_FORMS.get(self.name, self.exact)}[compute]


def _float64(form: Callable[..., Any]) -> Callable[..., Any]:
    """Give a form the NumPy module, which is too slow to import for a build, and arguments of one type."""

    def apply(*arguments: Any, dtype: str = "float64") -> Any:
        import numpy

        with numpy.errstate(all="ignore"):
            result = form(numpy, *(numpy.asarray(argument, dtype) for argument in arguments))
        return numpy.asarray(result, dtype)

    return apply


def _arithmetic(name: str, symbol: str, precedence: int, form: Callable[[Any, Any], Any]) -> Operation:
    text = f"x {symbol} y"
    return Operation(
        name, 2, symbol, text, text, text, _float64(lambda np, x, y: form(x, y)), symbol, precedence
    )


def _comparison(name: str, symbol: str, form: Callable[[Any, Any], Any]) -> Operation:
    cuda, exact = f"x {symbol} y ? 1.0f : 0.0f", f"x {symbol} y ? 1.0 : 0.0"
    cute = f"cutlass.select_(x {symbol} y, Float32(1), Float32(0))"
    return Operation(
        name, 2, None, cuda, cute, exact, _float64(lambda np, x, y: form(x, y)), symbol, COMPARISON
    )


def _function(
    name: str,
    arity: int,
    cuda: str,
    cute: str,
    exact: str,
    form: Callable[..., Any],
    defaults: tuple[float, ...] = (),
) -> Operation:
    return Operation(name, arity, None, cuda, cute, exact, _float64(form), name, defaults=defaults)


def _unreserved(name: str, cuda: str, exact: str, form: Callable[..., Any]) -> Operation:
    """Users were promised that no further name would be reserved, so every new operation is one of these."""
    return Operation(name, 1, None, cuda, "", exact, _float64(form), name, is_reserved=False)


def _cute_logistic(exponent: str) -> str:
    return f"cute.arch.rcp_approx(1.0 + cute.math.exp2({exponent}, approx=True, ftz=True))"


OPERATIONS = {
    operation.name: operation
    for operation in (
        _arithmetic("add", "+", SUM, operator.add),
        _arithmetic("subtract", "-", SUM, operator.sub),
        _arithmetic("multiply", "*", PRODUCT, operator.mul),
        _arithmetic("divide", "/", PRODUCT, operator.truediv),
        Operation("negate", 1, None, "-x", "-x", "-x", _float64(lambda np, x: -x), "-", SIGN),
        _comparison("less", "<", operator.lt),
        _comparison("less_equal", "<=", operator.le),
        _comparison("greater", ">", operator.gt),
        _comparison("greater_equal", ">=", operator.ge),
        _comparison("equal", "==", operator.eq),
        _comparison("not_equal", "!=", operator.ne),
        _function(
            "where",
            3,
            "x != 0.0f ? y : z",
            "cutlass.select_(x == 0.0, z, y)",
            "x != 0.0 ? y : z",
            lambda np, x, y, z: np.where(x != 0, y, z),
        ),
        _function(
            "min",
            2,
            "ptx::min(x, y)",
            "cute.arch.fmin(x, y, nan=True)",
            "x != x || x < y ? x : y",
            lambda np, x, y: np.minimum(x, y),
        ),
        _function(
            "max",
            2,
            "ptx::max(x, y)",
            "cute.arch.fmax(x, y, nan=True)",
            "x != x || x > y ? x : y",
            lambda np, x, y: np.maximum(x, y),
        ),
        _function(
            "clamp",
            3,
            "ptx::min(ptx::max(x, y), z)",
            "cute.arch.fmin(cute.arch.fmax(x, y, nan=True), z, nan=True)",
            "x != x || y != y || z != z ? x + y + z : fmin(fmax(x, y), z)",
            lambda np, x, y, z: np.minimum(np.maximum(x, y), z),
        ),
        _function("abs", 1, "fabsf(x)", "cute.math.abs(x)", "fabs(x)", lambda np, x: np.abs(x)),
        _function("exp", 1, "expf(x)", "cute.math.exp(x)", "exp(x)", lambda np, x: np.exp(x)),
        _function("log", 1, "logf(x)", "cute.math.log(x)", "log(x)", lambda np, x: np.log(x)),
        _function("sqrt", 1, "sqrtf(x)", "cute.math.sqrt(x)", "sqrt(x)", lambda np, x: np.sqrt(x)),
        _function("tanh", 1, "tanhf(x)", "cute.math.tanh(x)", "tanh(x)", lambda np, x: np.tanh(x)),
        # The constant is -log2(e). Far below zero exp2 overflows, and the reciprocal of infinity is 0.
        _function(
            "sigmoid",
            1,
            "ptx::reciprocal(1.0f + ptx::exp2(-1.44269504f * x))",
            _cute_logistic("-1.44269504 * x"),
            "1.0 / (1.0 + exp(-x))",
            lambda np, x: 1 / (1 + np.exp(-x)),
        ),
        _function(
            "relu",
            1,
            "ptx::max(x, 0.0f)",
            "cute.arch.fmax(x, 0.0, nan=True)",
            "x < 0.0 ? 0.0 : x",
            lambda np, x: np.maximum(x, 0),
        ),
        _function(
            "leaky_relu",
            2,
            "x < 0.0f ? x * y : x",
            "cutlass.select_(x < 0.0, x * y, x)",
            "x < 0.0 ? x * y : x",
            lambda np, x, y: np.where(x < 0, x * y, x),
            defaults=(0.01,),
        ),
        _function(
            "silu",
            1,
            "x * ptx::reciprocal(1.0f + ptx::exp2(-1.44269504f * x))",
            "x * " + _cute_logistic("-1.44269504 * x"),
            "x / (1.0 + exp(-x))",
            lambda np, x: x / (1 + np.exp(-x)),
        ),
        _function(
            "gelu",
            1,
            f"x * (0.5f + copysignf(0.5f - ptx::exp2({_LOG2_OF_NORMAL_TAIL}), x))",
            "0.5 * x * (1.0 + cute.math.erf(0.707106781 * x))",
            "0.5 * x * (1.0 + erf(x / sqrt(2.0)))",
            lambda np, x: 0.5 * x * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))),
        ),
        # (1 + tanh(u)) / 2 is sigmoid(2u), so the constants are -2 log2(e) sqrt(2/pi) times 1 and 0.044715.
        _function(
            "gelu_tanh",
            1,
            "x * ptx::reciprocal(1.0f + ptx::exp2(x * (-2.30220820f - 0.102943240f * x * x)))",
            "x * " + _cute_logistic("x * (-2.30220820 - 0.102943240 * x * x)"),
            "0.5 * x * (1.0 + tanh(sqrt(2.0 / 3.141592653589793) * (x + 0.044715 * x * x * x)))",
            lambda np, x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
        ),
        _unreserved("rsqrt", "rsqrtf(x)", "1.0 / sqrt(x)", lambda np, x: 1 / np.sqrt(x)),
        _unreserved("erf", "erff(x)", "erf(x)", lambda np, x: np.vectorize(math.erf, otypes=[float])(x)),
        _unreserved("exp2", "exp2f(x)", "exp2(x)", lambda np, x: np.exp2(x)),
        _unreserved("log2", "log2f(x)", "log2(x)", lambda np, x: np.log2(x)),
        _unreserved("floor", "floorf(x)", "floor(x)", lambda np, x: np.floor(x)),
        _unreserved("round", "rintf(x)", "rint(x)", lambda np, x: np.rint(x)),
        _unreserved("sin", "sinf(x)", "sin(x)", lambda np, x: np.sin(x)),
        _unreserved("cos", "cosf(x)", "cos(x)", lambda np, x: np.cos(x)),
        # The BLAS rule: x is a launch scalar, and y a product that has it as a factor.
        Operation(
            "unless_zero",
            2,
            None,
            "x == 0.0f ? 0.0f : y",
            "cutlass.select_(x == 0.0, Float32(0), y)",
            "x == 0.0 ? 0.0 : y",
            _float64(lambda np, x, y: np.where(x == 0, 0.0, y)),
            written=None,
        ),
    )
}

"""The manifest's 64-bit integer expressions: their operators, and how to evaluate them.

Truth is 0 or 1. `if`, `and` and `or` evaluate only the arguments that they need. `/` and `ceil_div` meet
no negative number, and `%` meets one only in a test against 0, so C and Python agree.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from gemmgen.errors import ArtifactError
from gemmgen.language.schedule import Expr, fold

BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "%": operator.mod,
    "ceil_div": lambda x, y: (x + y - 1) // y,
    "min": min,
    "max": max,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
DIVISIONS = ("/", "%", "ceil_div")
ARITY = {**dict.fromkeys(BINARY, 2), "and": 2, "or": 2, "not": 1, "if": 3}
_PYTHON = {
    **{name: f"({{}} {name} {{}})" for name in BINARY},
    **{name: f"{name}({{}}, {{}})" for name in ("min", "max", "ceil_div")},
    **{name: f"bool({{}} {name} {{}})" for name in ("and", "or")},
    "/": "({} // {})",
    "not": "(not {})",
    "if": "({1} if {0} else {2})",
}
_GLOBALS = {"__builtins__": {"bool": bool, **BINARY}}
_MOST_FUNCTIONS = 16384  # enough for a few hundred kernels

_Function = Callable[[Mapping[str, Any]], Any]


def evaluate(expr: Expr, variables: Mapping[str, Any]) -> Any:
    """Returns an integer, or whatever the caller's stand-ins for addresses make of it."""
    if isinstance(expr, str):
        return variables[expr]
    if isinstance(expr, int):
        return expr
    name, first = expr[0], evaluate(expr[1], variables)
    if name == "if":
        return evaluate(expr[2] if first else expr[3], variables)
    if name == "and":
        return bool(first and evaluate(expr[2], variables))
    if name == "or":
        return bool(first or evaluate(expr[2], variables))
    if name == "not":
        return not first
    return BINARY[str(name)](first, evaluate(expr[2], variables))


def _python(expr: Expr) -> str:
    """Spells an expression in Python. A variable's name is only ever a quoted key of `known`."""
    if not isinstance(expr, tuple):
        return f"known[{expr!r}]" if isinstance(expr, str) else f"{expr:d}"
    return _PYTHON[str(expr[0])].format(*map(_python, expr[1:]))


@functools.lru_cache(maxsize=_MOST_FUNCTIONS)
def _function_of(expr: Expr) -> _Function:
    """Returns a function of the variables that does what `evaluate` does, in a tenth of the time.

    Kernels have most of their expressions in common, and so share these functions.
    """
    try:
        return eval(f"lambda known: {_python(expr)}", _GLOBALS)  # type: ignore[no-any-return]
    except (SyntaxError, MemoryError, RecursionError):  # it is nested more deeply than Python allows
        return functools.partial(evaluate, expr)


# By the id of an expression, whose hash would cost more than its value. The entry keeps that id taken.
_functions: dict[int, tuple[_Function, Expr]] = {}


def evaluate_stored(expr: Expr, variables: Mapping[str, Any]) -> Any:
    """Evaluates an expression of a manifest, which divides by zero only if it has been damaged."""
    if not isinstance(expr, tuple):
        return variables[expr] if isinstance(expr, str) else expr
    if (entry := _functions.get(id(expr))) is None:
        if len(_functions) >= _MOST_FUNCTIONS:
            _functions.clear()
        entry = _functions[id(expr)] = _function_of(expr), expr
    try:
        return entry[0](variables)
    except ZeroDivisionError:
        raise ArtifactError("the manifest is damaged: it divides by zero; build the schedule again") from None


def leaves(expr: Expr) -> list[int | str]:
    """Lists an expression's numbers and variables, from the left."""
    return [leaf for argument in expr[1:] for leaf in leaves(argument)] if isinstance(expr, tuple) else [expr]


def product(*factors: Expr) -> Expr:
    return fold("*", *([factor for factor in factors if factor != 1] or [1]))


def round_up(value: Expr, multiple: int) -> Expr:
    return ("*", ("ceil_div", value, multiple), multiple)


def divisible(value: Expr, divisor: int) -> Expr:
    return ("==", ("%", value, divisor), 0)

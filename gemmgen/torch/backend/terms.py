"""A term is an expression of the epilogue language. Equal terms are one object, which is computed once."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from gemmgen.language.tree import REDUCTIONS

OPERAND = "operand"  # starts the text of a leaf that reads an array


@dataclass(frozen=True, eq=False)
class FusedTerm:
    text: str  # an operator, a function's name, or the whole of a leaf
    arguments: tuple["FusedTerm", ...]

    def __add__(self, other: "FusedTerm | float") -> "FusedTerm":
        return apply("+", self, other)

    def __sub__(self, other: "FusedTerm | float") -> "FusedTerm":
        return apply("-", self, other)

    def __mul__(self, other: "FusedTerm | float") -> "FusedTerm":
        return apply("*", self, other)

    def __truediv__(self, other: "FusedTerm | float") -> "FusedTerm":
        return apply("/", self, other) if isinstance(other, FusedTerm) or not other else self * (1 / other)

    def __neg__(self) -> "FusedTerm":
        return apply("-", self)


_shared = functools.lru_cache(maxsize=1 << 16)(FusedTerm)


def leaf(text: str) -> FusedTerm:
    return _shared(text, ())


def as_term(value: FusedTerm | float) -> FusedTerm:
    """The language has only finite constants, so the others are expressions that the compiler folds."""
    if isinstance(value, FusedTerm):
        return value
    if math.isnan(value):
        return apply("sqrt", -1)
    if math.isinf(value):
        return apply("log", 0) if value < 0 else -apply("log", 0)
    return leaf(repr(float(value)).removesuffix(".0"))


def apply(operation: str, *arguments: FusedTerm | float) -> FusedTerm:
    return _simplify(_shared(operation, tuple(map(as_term, arguments))))


def _is_number(term: FusedTerm) -> bool:
    return not term.arguments and not term.text.isidentifier()


def _is_operand(term: FusedTerm) -> bool:
    return term.text.startswith(OPERAND)


def _twice_normal_cdf(x: FusedTerm) -> FusedTerm:
    return apply("erf", x * math.sqrt(0.5)) + 1


def _simplify(term: FusedTerm) -> FusedTerm:
    """Join constant factors, and look for `sigmoid` and `gelu`, which cost far less than their parts."""
    match term:
        case FusedTerm("*", (x, FusedTerm("1")) | (FusedTerm("1"), x)):
            return x
        case FusedTerm("*", (FusedTerm("*", (x, first)), second)) if _is_number(first) and _is_number(second):
            return x * (float(first.text) * float(second.text))
        case FusedTerm("+", (FusedTerm("1") as one, x)) if x is not one:
            return x + one
        case FusedTerm("+", (x, y)) if _is_operand(x) and not (_is_operand(y) or _is_number(y)):
            return y + x  # so that `bias + acc` and `acc + bias` share a kernel
        case FusedTerm("/", (x, FusedTerm("+", (FusedTerm("exp", (FusedTerm("-", (y,)),)), FusedTerm("1"))))):
            return x * apply("sigmoid", y)
        case FusedTerm("+", (FusedTerm("tanh", (x,)), FusedTerm("1"))):
            return apply("sigmoid", x * 2) * 2
        case FusedTerm("-", (FusedTerm("1"), FusedTerm("*", (FusedTerm("tanh", (x,)) as t, u)))) if t is u:
            half = apply("sigmoid", x * 2)
            return half * apply("-", 1, half) * 4
        case FusedTerm("*", (FusedTerm("*", (x, FusedTerm("0.5"))), y)) if y is _twice_normal_cdf(x):
            return apply("gelu", x)
    return term


def parts(roots: Iterable[FusedTerm]) -> list[FusedTerm]:
    """List each distinct part of the terms, after its own arguments."""
    found: dict[FusedTerm, None] = {}

    def visit(term: FusedTerm) -> None:
        if term not in found:
            for argument in term.arguments:
                visit(argument)
            found[term] = None

    for root in roots:
        visit(root)
    return list(found)


def write_epilogue(
    elements: Mapping[str, FusedTerm], reduced: Mapping[str, FusedTerm], leaves: Mapping[FusedTerm, str]
) -> str:
    """Write the outputs, by their heads, and a `let` for each shared part. `leaves` spells the operands."""
    roots = [*elements.values(), *reduced.values()]
    every = parts(roots)
    uses = Counter([*roots, *(argument for term in every for argument in term.arguments)])
    names, lines = dict(leaves), list[str]()
    late: set[FusedTerm] = set()  # A value that needs a reduction may not have a line of its own.

    def spell(term: FusedTerm, is_argument: bool = False) -> str:
        if term in names or not term.arguments:
            return names.get(term, term.text)
        if term.text.isidentifier():
            return f"{term.text}({', '.join(map(spell, term.arguments))})"
        *left, right = (spell(argument, True) for argument in term.arguments)
        text = f"{left[0]} {term.text} {right}" if left else f"{term.text}{right}"
        return f"({text})" if is_argument else text

    for term in every:
        if is_reduction(term) or late.intersection(term.arguments):
            late.add(term)
        heads = [head for head, root in elements.items() if root is term]
        for head in heads:
            lines.append(f"{head}: {spell(term)}")
            names[term] = head
        if not heads and term not in late and term.arguments and uses[term] > 1:
            lines.append(f"let t{len(lines)}: {spell(term)}")
            names[term] = f"t{len(lines) - 1}"
    return "; ".join([*lines, *(f"{head}: {spell(term)}" for head, term in reduced.items())])


def is_reduction(term: FusedTerm) -> bool:
    return term.text in REDUCTIONS and len(term.arguments) == 1

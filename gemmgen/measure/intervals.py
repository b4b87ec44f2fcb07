"""The source of the kernels that carry the sums' intervals through an epilogue, and judge its outputs."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from gemmgen.codegen.environment import render
from gemmgen.language.numerics import integer_parts
from gemmgen.language.operations import COMPARISON, OPERATIONS, Operation
from gemmgen.language.tree import (
    HALVES,
    Accumulator,
    Apply,
    Constant,
    Index,
    Node,
    Read,
    Reduce,
)
from gemmgen.lowering.reductions import list_reductions
from gemmgen.measure.operands import scalars
from gemmgen.measure.problem import Problem
from gemmgen.measure.reductions import RESULT_BYTES, STATE_BYTES, Cells
from gemmgen.measure.tally import PLACE_BITS

# Those that a kernel computes exactly or with one IEEE rounding, as it does operators and comparisons.
_ROUNDED = ("negate", "where", "min", "max", "clamp", "abs", "sqrt", "relu", "unless_zero", "floor", "round")
# Those that end in a product, which a sum that follows may take unrounded.
_PRODUCTS = ("multiply", "leaky_relu")
# What the error of an approximate function is a share of, if not its result. The tails of these cancel or
# magnify the rounding of an exponent.
_SLACKS = {"sigmoid": "ONE", "silu": "ARGUMENT", "gelu": "ARGUMENT", "gelu_tanh": "ARGUMENT"}
# Where a function changes direction, if not at 0.
_TURNS = {"silu": -1.2784645428, "gelu": -0.7517915247, "gelu_tanh": -0.7524614221, "sin": math.pi / 2}
_CURVES = {"divide": "POLE", "rsqrt": "POLE", "sin": "WAVE", "cos": "WAVE"}

# The last three convert: a leaf to an integer, a real condition to 0 or 1, and an integer to a real number.
_Kind = Literal["apply", "sum", "array", "constant", "index", "reduced", "exact", "truth", "real"]


@dataclass(frozen=True)
class _Step:
    name: str
    is_integer: bool
    kind: _Kind
    subject: str | int  # the operation, half, array, value, axis or reduction
    arguments: tuple[str, ...]


class _Tree:
    """Lists the steps that lead to one value: an output's, or the term of a reduction."""

    def __init__(self, problem: Problem, name: str, root: Node, cells: Cells, is_integer: bool) -> None:
        self.name, self.cells, self.is_integer = name, cells, is_integer
        self._problem, self._integers = problem, _integers(problem)
        self._steps: dict[tuple[Node, bool], _Step] = {}
        self._visit(root, is_integer)
        self.steps = list(self._steps.values())

    def _visit(self, node: Node, is_integer: bool) -> str:
        """Returns the name of the node's value, as an integer or as a real number."""
        node = self._problem.epilogue.resolve(node)
        if (node, is_integer) not in self._steps:
            kind, subject, arguments = self._describe(node, is_integer)
            self._steps[node, is_integer] = _Step(
                f"v{len(self._steps)}", is_integer, kind, subject, arguments
            )
        return self._steps[node, is_integer].name

    def _describe(self, node: Node, is_integer: bool) -> tuple[_Kind, str | int, tuple[str, ...]]:
        problem, is_leaf = self._problem, isinstance(node, Accumulator | Constant | Read)
        if is_integer and (is_leaf or node not in self._integers):
            return "exact" if node in self._integers else "truth", "", (self._visit(node, False),)
        if not is_integer and not is_leaf and node in self._integers:
            return "real", "", (self._visit(node, True),)
        match node:
            case Apply(operation, arguments):
                return "apply", operation, tuple(self._visit(each, is_integer) for each in arguments)
            case Reduce():
                return "reduced", problem.epilogue.reductions.index(node), ()
            case Index(axis):
                return "index", axis, ()
            case Constant(value):
                return "constant", float(value).hex(), ()
            case Read(name) if name in (values := scalars(problem)):
                return "constant", values[name].hex(), ()
            case Read():
                return "array", epilogue_arrays(problem).index(node), ()
        return "sum", int(node.name == "up"), ()


def epilogue_arrays(problem: Problem) -> list[Read]:
    """Each half of a vector counts as an array."""
    return [
        Read(operand.name, half)
        for operand in problem.epilogue.operands
        if operand.kind != "scalar"
        for half in (HALVES if operand.kind == "halves" else (None,))
    ]


def compare_source(problem: Problem) -> str:
    """The source depends only on the epilogue, its types and whether there are groups of rows.

    It has kernels for each output and for each reduction, which are named by their numbers.
    """
    epilogue, integers = problem.epilogue, _integers(problem)
    reductions = list_reductions(problem.dtype, epilogue)
    trees = [
        _Tree(problem, f"Term_{x.number}", x.node.argument, Cells.of(x.extent), x.term in ("int32", "i64"))
        for x in reductions
    ]
    indices: dict[Node, int] = {each.node: each.number for each in reductions if each.gives_index}
    positions = {}  # the outputs that hold an argmax as it is, which can be judged by its own term
    for number, line in enumerate(epilogue.outputs):
        trees.append(
            _Tree(problem, f"Output_{number}", line.root, Cells.of(line.extent), line.root in integers)
        )
        root = epilogue.resolve(line.root)
        if root in indices and problem.arrays[line.name].dtype == "int32":
            positions[number] = indices[root]
    steps = (step for tree in trees for step in tree.steps if step.kind == "apply")
    used = sorted({(str(step.subject), step.is_integer) for step in steps})
    return render(
        "measure/compare.cu",
        operations=[_describe(OPERATIONS[name]) for name, is_integer in used if not is_integer],
        integer_operations=[OPERATIONS[name] for name, is_integer in used if is_integer],
        compute=problem.compute,
        trees=trees,
        reductions=reductions,
        outputs=len(epilogue.outputs),
        positions=positions,
        array_slots=max(len(epilogue_arrays(problem)), 1),
        is_grouped=problem.cuts_rows,
        place_bits=PLACE_BITS,
        result_bytes=RESULT_BYTES,
        state_bytes=STATE_BYTES,
    )


def _integers(problem: Problem) -> Collection[Node]:
    if problem.compute == "int32":
        return set(problem.epilogue.nodes())
    return integer_parts(problem.dtype, problem.epilogue)


def _describe(operation: Operation) -> dict[str, object]:
    is_rounded = operation.infix or operation.precedence == COMPARISON or operation.name in _ROUNDED
    slack = "NONE" if is_rounded else _SLACKS.get(operation.name, "RESULT")
    return {
        "name": operation.name,
        "arity": operation.arity,
        "exact": operation.exact,
        "slack": "PRODUCT" if operation.name in _PRODUCTS else slack,
        "turn": _TURNS.get(operation.name, 0.0),
        "curve": _CURVES.get(operation.name, "PLAIN"),
    }

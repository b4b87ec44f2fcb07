"""Prints an epilogue's tree as an expression in C++, or in the CuTe DSL."""

import struct
from dataclasses import dataclass

from gemmgen.dtypes import DTYPES
from gemmgen.language.numerics import integer_parts
from gemmgen.language.operations import ATOM, OPERATIONS, Operation
from gemmgen.language.tree import Accumulator, Apply, Constant, Index, Node, Read, Reduce, Result
from gemmgen.lowering.design import Design
from gemmgen.lowering.reductions import list_reductions

# Which products the compiler fuses into sums differs from kernel to kernel, and with it the bits.
_UNFUSED = {"add": "ptx::add(x, y)", "subtract": "ptx::add(x, -y)"}
_INT32_RANGE = Constant(-(2**31)), Constant(2**31 - 1)


@dataclass(frozen=True)
class Function:
    name: str
    parameters: str
    body: str
    type: str = "Value"


class Formula:
    """Prints an expression for each line, and collects the `op_NAME` functions that those call.

    The expressions read `acc` or its halves, each operand's `in_NAME`, earlier lines' `result_NAME`,
    `m` and `n`, and each reduction's `reduced_NUMBER`.
    They compute in the type `Value`, apart from their integer parts, which are `i64`.
    """

    def __init__(self, design: Design) -> None:
        self._compute = design.arithmetic.compute
        self._bodies = _UNFUSED if design.batch_invariant and self._compute != "int32" else {}
        self._integers = integer_parts(design.dtype, design.epilogue)
        self._reductions = design.epilogue.reductions
        self._is_one_expression = design.epilogue.is_one_expression
        blocks = (Result(line.name) for line in design.epilogue.lines if line.extent.block)
        self._shared = set(blocks) if self._compute == "fp32" else set()  # divisors of many elements
        self.functions: dict[str, Function] = {}
        # The names of the parameters that are `int`, and of the results that are `i64`.
        self.integers = {self._name(x) for x in self._integers if isinstance(x, Accumulator | Read)}
        self.texts: dict[str, str] = {}
        self.stored: dict[str, tuple[str, str]] = {}  # each output's type, and its value in that type
        self.terms: dict[int, str] = {}  # what each reduction folds, by its number
        for each in list_reductions(design.dtype, design.epilogue):
            is_value, argument = each.term == self._compute, each.node.argument
            text = self._print_value(argument) if is_value else self._print(argument)
            self.terms[each.number] = text if is_value else f"{each.term}({text})"
        arrays = design.signature.arrays
        for line in design.epilogue.lines:
            self.texts[line.name] = self._print(line.root)
            result = self._name(Result(line.name))
            if line.root in self._integers:
                self.integers.add(result)
            if not line.is_stored:
                continue
            if line.root not in self._integers:
                self.stored[line.name] = "Value", result
            elif arrays[line.name].dtype == "int32":  # no float holds all of its values
                limits = ", ".join(self._leaf(limit, True) for limit in _INT32_RANGE)
                self.stored[line.name] = "int", f"int({self._declare('clamp', True)}({result}, {limits}))"
            else:
                self.stored[line.name] = "Value", f"Value({result})"

    @property
    def is_plain(self) -> bool:
        """Says whether the formula is one expression, whose result is a `Value`."""
        return self._is_one_expression and self.stored["out"][0] == "Value"

    def _name(self, node: Accumulator | Read | Result | Index | Reduce) -> str:
        match node:
            case Read(name, half):
                return f"up_in_{name}" if half == "up" else f"in_{name}"
            case Reduce():
                return f"reduced_{self._reductions.index(node)}"
            case Index(axis):
                return axis
        return f"result_{node.name}" if isinstance(node, Result) else node.name

    def _print(self, node: Node, binding: int = 0) -> str:
        """Prints a node in its own type, in brackets if it binds less tightly than `binding`."""
        is_integer = node in self._integers
        if not isinstance(node, Apply):
            return self._leaf(node, is_integer)
        operation, argument = OPERATIONS[node.operation], self._print if is_integer else self._print_value
        if operation.name == "divide" and node.arguments[1] in self._shared:
            return f"divide_by_shared({', '.join(map(self._print_value, node.arguments))})"
        is_call = not is_integer and (operation.name in self._bodies or self._compute == "int32")
        if operation.infix is None or is_call:
            # An integer `where` may have a real condition.
            is_real = [is_integer and each not in self._integers for each in node.arguments]
            texts = zip((argument(each, 0) for each in node.arguments), is_real, strict=True)
            text = ", ".join(f"({each}) != 0" if compared else each for each, compared in texts)
            return f"{self._declare(operation.name, is_integer)}({text})"
        left = argument(node.arguments[0], operation.precedence)
        right = argument(node.arguments[1], min(ATOM, operation.precedence + 1))
        text = f"{left} {operation.infix} {right}"
        return f"({text})" if operation.precedence < binding else text

    def _print_value(self, node: Node, binding: int = 0) -> str:
        """Prints a node as a `Value`, to which an integer is rounded here."""
        if node not in self._integers:
            return self._print(node, binding)
        if isinstance(node, Constant):
            return self._constant(node.value)
        return f"Value({self._print(node) if isinstance(node, Apply) else self._name(node)})"

    def _leaf(self, node: Accumulator | Constant | Read | Result | Index | Reduce, is_integer: bool) -> str:
        if isinstance(node, Constant):
            return f"i64({int(node.value)})" if is_integer else self._constant(node.value)
        return f"i64({self._name(node)})" if is_integer else self._name(node)

    def _declare(self, name: str, is_integer: bool) -> str:
        """Adds an operation to `functions`, and returns the name to call it by."""
        operation = OPERATIONS[name]
        parameters = "xyz"[: operation.arity]
        if is_integer:
            function = Function(f"integer_{name}", parameters, operation.body("int64"), "i64")
        else:
            function = Function(name, parameters, self._bodies.get(name) or self._body(operation))
        self.functions[function.name] = function
        return f"op_{function.name}"

    def _constant(self, value: float) -> str:
        return _literal(value, self._compute)

    def _body(self, operation: Operation) -> str:
        return operation.body(self._compute)


class CuteFormula(Formula):
    def _constant(self, value: float) -> str:
        return f"Float32({super()._constant(value).removesuffix('f')})"

    def _body(self, operation: Operation) -> str:
        return operation.cute


def _literal(value: float, compute: str) -> str:
    """Print the shortest decimal that gives the same number of that type."""
    if compute != "fp32":
        return repr(int(value) if compute == "int32" else float(value))
    single = struct.pack("f", value)
    (rounded,) = struct.unpack("f", single)
    decimals = (float(f"{rounded:.{digits}g}") for digits in range(1, 18))
    exact = (x for x in decimals if abs(x) <= DTYPES["fp32"].largest and struct.pack("f", x) == single)
    return f"{next(exact)!r}f"

"""The C functions that read a problem's arguments and plan its launches, printed from a manifest."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gemmgen.codegen import c_expressions
from gemmgen.codegen.c_expressions import RESULT_BITS, SIZE_BITS, Term, simplify
from gemmgen.codegen.c_text import c_braces, c_comment, c_names
from gemmgen.codegen.environment import render
from gemmgen.language.schedule import Expr, fold
from gemmgen.manifest import packed
from gemmgen.manifest.expressions import divisible, leaves, product
from gemmgen.manifest.format import (
    TENSOR_MAP_TYPES,
    Launch,
    Manifest,
    Parameter,
    Requirement,
    TensorMap,
    VariantEntry,
)
from gemmgen.manifest.signature import SOURCE_LINES, ArgumentSpec, Signature, stored_signature

# What a variant's C function refers to, which a value's name must not hide.
_IN_SCOPE = (
    *("p", "sizes", "strides", "box", "int64_t", "cuuint32_t", "require", "reserve_workspace", "add_step"),
    *("pass_i32", "pass_i64", "pass_f32", "pass_f64", "pass_map", "pass_blank_map"),
    *("minimum", "maximum", "ceil_div"),
    *("checked_add", "checked_subtract", "checked_multiply", "checked_divisor"),
)


@dataclass
class Needs:
    """Collects what the printed functions need from the rest of their file."""

    refusals: dict[str, int] = field(default_factory=dict)  # each message's number
    calls: set[str] = field(default_factory=set)

    def refusal(self, message: str) -> int:
        return self.refusals.setdefault(message, len(self.refusals))


@dataclass
class _Printer:
    """Prints expressions in one C function."""

    terms: dict[str, Term]
    constants: dict[str, int]
    needs: Needs
    used: set[Expr] = field(default_factory=set)

    def number(self, expr: Expr) -> str:
        return self._note(expr, c_expressions.print_term(simplify(expr, self.constants), self.terms))

    def condition(self, expr: Expr) -> str:
        """Returns no text for a condition that always holds."""
        folded = simplify(expr, self.constants)
        if isinstance(folded, int):
            return "" if folded else "0"
        return self._note(expr, c_expressions.print_condition(folded, self.terms))

    def checks(self, requirements: Sequence[Requirement]) -> list[dict[str, Any]]:
        return [
            {"holds": holds, "message": each.message, "refusal": self.needs.refusal(each.message)}
            for each in requirements
            if (holds := self.condition(each.holds))
        ]

    def _note(self, expr: Expr, term: Term) -> str:
        self.used.update(leaves(simplify(expr, self.constants)))
        self.needs.calls.update(re.findall(r"(\w+)\(", term.text))
        return term.text


def render_reader(
    function: str, signature: Signature, members: Mapping[str, str], needs: Needs, name: str, handle: str
) -> str:
    """Prints a function that copies NAME_args into a plan and checks it. `members` names each argument."""
    printer = _problem_printer(signature, members, needs)
    nulls = {name: needs.refusal(f"{array.label} is null") for name, array in signature.arrays.items()}
    return render(
        "host/problem.c.j2",
        name=name,
        handle=handle,
        function=function,
        members=members,
        arrays=signature.arrays.values(),
        scalars=signature.with_role("scalar"),
        gathered=signature.gather,
        reduces=signature.reduces,
        null_refusals=nulls,
        emptying_sizes=lambda array: _emptying_sizes(signature, array),
        extent=printer.number,
        checks=printer.checks(list(_array_requirements(signature))),
        comment=c_comment,
    ).rstrip()


def render_planner(
    function: str, manifest: Manifest, index: int, members: Mapping[str, str], needs: Needs, prefix: str = ""
) -> str:
    """Prints a function that plans a variant's launches. `prefix` sets its symbols apart from others'."""
    printer = _problem_printer(stored_signature(manifest), members, needs)
    for symbol in launches_of(manifest):
        printer.terms[f"resident.{symbol}"] = Term(f"p->kernel->resident[FUNCTION_{prefix}{symbol}]", 2**31)
    variant = _variant(manifest.variants[index], printer)
    context = {"function": function, "prefix": prefix, "comment": c_comment, "braces": c_braces}
    return render("host/variant.c.j2", variant=variant, **context).rstrip()


def render_packer(manifest: Manifest, needs: Needs, name: str, prefix: str = "", suffix: str = "") -> str:
    """Prints the functions that size and pack any quantized weight. Their names end in `suffix`."""
    if not (manifest.quantization and manifest.packer):
        return ""
    arrays = packed.plain_arrays(manifest.quantization)
    terms = _size_terms(("n", "k", "batch")) | {"sm_count": Term("p->kernel->sm_count", 2**31)}
    for array, text in {"packed": "packed", **{each: f"weight->{each}" for each in arrays}}.items():
        terms[array] = Term(f"(int64_t)(uintptr_t){text}", 2**RESULT_BITS)
    printer = _Printer(terms, {}, needs)
    size = printer.number(product("batch", packed.STRIPS, packed.line_bytes(manifest.quantization)))
    step = _step(manifest.packer, printer)
    names = {"name": name, "prefix": prefix, "suffix": suffix}
    return render("host/packer.c.j2", **names, arrays=arrays, bytes=size, step=step).rstrip()


def print_when(condition: Expr, needs: Needs) -> str:
    """Prints a condition on a problem's sizes. One that always holds has no text."""
    return _Printer(_size_terms(("m", "n", "k", "batch")), {}, needs).condition(condition)


def launches_of(manifest: Manifest) -> dict[str, Launch]:
    """Returns one launch of each symbol."""
    return {launch.symbol: launch for variant in manifest.variants for launch in variant.launches}


def _size_terms(sizes: Sequence[str]) -> dict[str, Term]:
    return {name: Term(f"p->{name}", 2**SIZE_BITS) for name in sizes}


def _problem_printer(signature: Signature, members: Mapping[str, str], needs: Needs) -> _Printer:
    size, address = 2**SIZE_BITS, 2**RESULT_BITS
    terms = _size_terms(signature.sizes)
    terms["workspace"] = Term("p->workspace", address)
    terms["sm_count"] = Term("p->kernel->sm_count", 2**31)
    for scalar in signature.with_role("scalar"):
        terms[scalar.variable] = Term(f"p->{members[scalar.name]}", 0)
    for name, array in signature.arrays.items():
        terms[array.variable] = Term(f"p->{members[name]}.address", address)
        for stride in ("ld", "step", "batch_stride"):
            terms[f"{array.variable}.{stride}"] = Term(f"p->{members[name]}.{stride}", size)
    steps = {f"{x.variable}.step": 1 for x in signature.arrays.values() if x.role != "scales"}
    return _Printer(terms, steps, needs)


def _emptying_sizes(signature: Signature, *arrays: ArgumentSpec) -> list[str]:
    """Names the sizes that may be 0 in a problem that is launched, and then leave one of the arrays empty."""
    used = {leaf for array in arrays for extent in array.extents for leaf in leaves(extent)}
    return [size for size in (*("mnk" if signature.reduces else "k"), SOURCE_LINES) if size in used]


def _unless_empty(holds: Expr, signature: Signature, *arrays: ArgumentSpec) -> Expr:
    return fold("or", holds, *(("==", size, 0) for size in _emptying_sizes(signature, *arrays)))


def _array_requirements(signature: Signature) -> Iterator[Requirement]:
    """The manifest leaves these mistakes to a launcher, and they show without knowing an array's shape."""
    for array in signature.arrays.values():
        if not array.batched and not array.is_bare:
            cause = "is shared by the groups" if signature.grouped else "has no batch index in the epilogue"
            cause = "is gathered" if array.name == signature.gather else cause
            message = f"{array.label} {cause}, so its batch_stride must be 0"
            yield Requirement(("==", f"{array.variable}.batch_stride", 0), message)
        for out in signature.with_role("output"):
            if out != array and not out.may_replace(array):
                holds = _unless_empty(("!=", out.variable, array.variable), signature, out, array)
                yield Requirement(holds, f"{out.label} shares elements with {array.label}")
        if array.is_reduced:
            for holds, message in _result_checks(array):
                yield Requirement(_unless_empty(holds, signature, array), message)


def _result_checks(result: ArgumentSpec) -> Iterator[tuple[Expr, str]]:
    """A reduction's result is written even by a problem with no elements, which the manifest lets pass."""
    name, variable = result.label, result.variable
    cause = f"is not a multiple of its element size, {result.alignment} bytes"
    yield divisible(variable, result.alignment), f"the address of {name} {cause}"
    if result.batched:
        holds: Expr = ("or", ("==", "batch", 1), ("!=", f"{variable}.batch_stride", 0))
        yield holds, f"{name} overlaps itself: its batch stride is 0"
    if result.is_matrix:
        ld, length = f"{variable}.ld", result.extents[1]
        holds = fold("or", ("==", "m", 1), (">=", ld, length), ("<=", ld, ("-", 0, length)))
        yield holds, f"{name} overlaps itself: its leading stride is shorter than a row"


def _variant(variant: VariantEntry, printer: _Printer) -> dict[str, Any]:
    names = c_names((value.name for value in variant.values), _IN_SCOPE)
    for value in variant.values:
        folded = simplify(value.value, printer.constants)
        if isinstance(folded, int):
            printer.constants[value.name] = folded
        else:
            bound = c_expressions.print_term(folded, printer.terms).bound
            printer.terms[value.name] = Term(names[value.name], bound)
    printed = {
        "checks": printer.checks(variant.requires),
        "workspace": printer.number(variant.workspace),
        "steps": [
            _step(launch, printer)
            for launch in variant.launches
            if simplify(launch.when, printer.constants) != 0
        ],
    }
    # Backwards, so that a value is printed only if something after it has used it.
    definitions = [
        (names[value.name], printer.number(value.value))
        for value in reversed(variant.values)
        if value.name in printer.used
    ]
    return printed | {"locals": definitions[::-1]}


def _step(launch: Launch, printer: _Printer) -> dict[str, Any]:
    return {
        **vars(launch),
        "when": printer.condition(launch.when),
        "grid": [printer.number(size) for size in launch.grid],
        "parameters": [_parameter(parameter, printer) for parameter in launch.parameters],
    }


def _parameter(parameter: Parameter, printer: _Printer) -> dict[str, Any]:
    printer.needs.calls.add(parameter.type)
    value = parameter.value
    printed = _tensor_map(value, printer) if isinstance(value, TensorMap) else printer.number(value)
    return {"name": parameter.name, "type": parameter.type, "value": printed}


def _tensor_map(recipe: TensorMap, printer: _Printer) -> dict[str, Any] | None:
    """Returns None for a map that is never used."""
    when = printer.condition(recipe.when)
    if when == "0":
        return None
    printer.needs.calls.add("pass_map")
    return {
        **vars(recipe),
        "when": when,
        "element": TENSOR_MAP_TYPES[recipe.dtype],
        "address": printer.number(recipe.address),
        "sizes": [printer.number(size) for size in recipe.sizes],
        "strides": [printer.number(stride) for stride in recipe.strides],
        "box": [
            size if isinstance(size, int) else f"(cuuint32_t)({printer.number(size)})" for size in recipe.box
        ],
    }

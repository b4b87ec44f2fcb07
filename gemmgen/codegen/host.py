"""The C launcher, NAME.h and NAME.c, printed from a manifest alone."""

import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gemmgen.codegen import c_expressions
from gemmgen.codegen.c_expressions import RESULT_BITS, SIZE_BITS, Term, simplify
from gemmgen.codegen.c_text import c_comment, c_names, c_string, wrap
from gemmgen.codegen.environment import render
from gemmgen.language.schedule import Expr, fold
from gemmgen.manifest.expressions import divisible, leaves
from gemmgen.manifest.format import (
    COUNTER_BYTES,
    FP32_SCALES,
    PLAIN_SHARED_BYTES,
    SCALE_BLOCK,
    TENSOR_MAP_TYPES,
    WORKSPACE_ALIGNMENT,
    Launch,
    Manifest,
    Parameter,
    Requirement,
    TensorMap,
    VariantEntry,
)
from gemmgen.manifest.signature import SOURCE_LINES, ArgumentSpec, Signature, stored_signature
from gemmgen.targets import TARGETS

# What a caller's elements are in C, or in CUDA's own headers.
_C_TYPES = {
    "fp16": "__half",
    "bf16": "__nv_bfloat16",
    "fp32": "float",
    "fp64": "double",
    "e4m3": "__nv_fp8_e4m3",
    "e5m2": "__nv_fp8_e5m2",
    "e8m0": "__nv_fp8_e8m0",
    "int8": "int8_t",
    "int32": "int32_t",
    "int64": "int64_t",
}

# What a variant's C function refers to, which a value's name must not hide.
_IN_SCOPE = (
    *("p", "sizes", "strides", "box", "int64_t", "cuuint32_t", "require", "reserve_workspace", "add_step"),
    *("pass_i32", "pass_i64", "pass_f32", "pass_f64", "pass_map", "pass_blank_map"),
    *("minimum", "maximum", "ceil_div"),
    *("checked_add", "checked_subtract", "checked_multiply", "checked_divisor"),
)


@dataclass
class _Printer:
    """Prints expressions in one C function, and notes what the rest of the file must then provide."""

    terms: dict[str, Term]
    constants: dict[str, int]
    refusals: dict[str, int] = field(default_factory=dict)  # each message's number
    calls: set[str] = field(default_factory=set)
    used: set[Expr] = field(default_factory=set)

    def number(self, expr: Expr) -> str:
        return self._note(expr, c_expressions.print_term(simplify(expr, self.constants), self.terms))

    def condition(self, expr: Expr) -> str:
        """Returns no text for a condition that always holds."""
        folded = simplify(expr, self.constants)
        if isinstance(folded, int):
            return "" if folded else "0"
        return self._note(expr, c_expressions.print_condition(folded, self.terms))

    def refusal(self, message: str) -> int:
        return self.refusals.setdefault(message, len(self.refusals))

    def checks(self, requirements: Sequence[Requirement]) -> list[dict[str, Any]]:
        return [
            {"holds": holds, "message": each.message, "refusal": self.refusal(each.message)}
            for each in requirements
            if (holds := self.condition(each.holds))
        ]

    def _note(self, expr: Expr, term: Term) -> str:
        self.used.update(leaves(simplify(expr, self.constants)))
        self.calls.update(re.findall(r"(\w+)\(", term.text))
        return term.text


def render_header(manifest: Manifest) -> str:
    return wrap(render("host/header.h.j2", **_common(manifest)))


def render_launcher(manifest: Manifest, cubins: Sequence[bytes]) -> str:
    common = _common(manifest)
    signature = stored_signature(manifest)
    launches = [launch for variant in manifest.variants for launch in variant.launches]
    functions = {launch.symbol: launch for launch in launches}
    printer = _problem_printer(signature, common["members"], list(functions))
    nulls = {name: printer.refusal(f"{array.label} is null") for name, array in signature.arrays.items()}
    checks = printer.checks(list(_array_requirements(signature)))
    variants = [
        {"name": "base" if variant is manifest.variants[-1] else f"variant_{number}"}
        | _variant(variant, printer)
        for number, variant in enumerate(manifest.variants, 1)
    ]
    text = render(
        "host/launcher.c.j2",
        **common,
        null_refusals=nulls,
        emptying_sizes=lambda array: _emptying_sizes(signature, array),
        extent=printer.number,
        checks=checks,
        variants=variants,
        functions=functions,
        refusals=printer.refusals,
        calls=printer.calls,
        target=TARGETS[manifest.arch],
        cuda=max(module.cuda for module in manifest.modules),
        plain_shared_bytes=PLAIN_SHARED_BYTES,
        most_launches=max(len(variant.launches) for variant in manifest.variants),
        most_parameters=max(len(launch.parameters) for launch in launches),
        most_maps=max(map(_map_count, manifest.variants)),
        counter_bytes=COUNTER_BYTES,
        size_bits=SIZE_BITS,
        result_bits=RESULT_BITS,
        cubins=[_rows_of_words(cubin) for cubin in cubins],
        string=c_string,
        braces=lambda items: "{" + ", ".join(map(str, items)) + "}",
    )
    return wrap(text)


def _common(manifest: Manifest) -> dict[str, Any]:
    epilogue, signature = manifest.schedule.get("epilogue", "acc"), stored_signature(manifest)
    names = c_names(operand.name for operand in manifest.operands)
    return {
        **{name: getattr(manifest, name) for name in ("name", "arch", "gated", "block_scaled", "grouped")},
        "reduces": signature.reduces,
        "cut": signature.cut,
        "gathered": signature.gather and signature.arrays[signature.gather],
        "sizes": signature.sizes,
        "arrays": signature.arrays.values(),
        "operands": [each for each in signature.arguments if each.in_epilogue],
        "has_fp32_scales": signature.scale_dtypes == FP32_SCALES,
        "scale_block": SCALE_BLOCK,
        "epilogue": epilogue if isinstance(epilogue, dict) else {"out": epilogue},
        "members": {
            x.name: f"operands.{names[x.name]}" if x.in_epilogue else x.variable for x in signature.arguments
        },
        "identifiers": names,
        "c_types": _C_TYPES,
        "majors": {"row": "row-major", "col": "column-major"},
        "workspace_alignment": WORKSPACE_ALIGNMENT,
        "comment": c_comment,
    }


def _problem_printer(signature: Signature, members: Mapping[str, str], symbols: list[str]) -> _Printer:
    size, address = 2**SIZE_BITS, 2**RESULT_BITS
    terms = {name: Term(f"p->{name}", size) for name in signature.sizes}
    terms["workspace"] = Term("p->workspace", address)
    terms["sm_count"] = Term("p->kernel->sm_count", 2**31)
    for symbol in symbols:
        terms[f"resident.{symbol}"] = Term(f"p->kernel->resident[FUNCTION_{symbol}]", 2**31)
    for scalar in signature.with_role("scalar"):
        terms[scalar.variable] = Term(f"p->{members[scalar.name]}", 0)
    for name, array in signature.arrays.items():
        terms[array.variable] = Term(f"p->{members[name]}.address", address)
        for stride in ("ld", "step", "batch_stride"):
            terms[f"{array.variable}.{stride}"] = Term(f"p->{members[name]}.{stride}", size)
    return _Printer(terms, {f"{x.variable}.step": 1 for x in signature.arrays.values() if x.role != "scales"})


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


def _variant(variant: VariantEntry, outer: _Printer) -> dict[str, Any]:
    printer = _Printer(dict(outer.terms), dict(outer.constants), outer.refusals, outer.calls)
    names = c_names((value.name for value in variant.values), _IN_SCOPE)
    for value in variant.values:
        folded = simplify(value.value, printer.constants)
        if isinstance(folded, int):
            printer.constants[value.name] = folded
        else:
            bound = c_expressions.print_term(folded, printer.terms).bound
            printer.terms[value.name] = Term(names[value.name], bound)
    printed = {
        "when": printer.condition(variant.when),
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
    printer.calls.add(parameter.type)
    value = parameter.value
    printed = _tensor_map(value, printer) if isinstance(value, TensorMap) else printer.number(value)
    return {"name": parameter.name, "type": parameter.type, "value": printed}


def _tensor_map(recipe: TensorMap, printer: _Printer) -> dict[str, Any] | None:
    """Returns None for a map that is never used."""
    when = printer.condition(recipe.when)
    if when == "0":
        return None
    printer.calls.add("pass_map")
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


def _map_count(variant: VariantEntry) -> int:
    return sum(each.type == "tensor_map" for launch in variant.launches for each in launch.parameters)


def _rows_of_words(cubin: bytes) -> list[str]:
    padded = cubin + bytes(-len(cubin) % 8)
    words = [f"0x{word:016x}" for (word,) in struct.iter_unpack("<Q", padded)]
    return [", ".join(words[start : start + 5]) for start in range(0, len(words), 5)]

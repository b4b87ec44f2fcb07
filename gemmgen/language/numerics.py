"""The rules of element types and precisions that hold on every chip: defaults, and what goes together."""

from collections.abc import Iterator
from dataclasses import replace

from gemmgen.dtypes import DTYPES, FP8, SCALE_TYPES
from gemmgen.language.integers import integer_bounds, is_int32
from gemmgen.language.messages import listed
from gemmgen.language.operations import OPERATIONS
from gemmgen.language.schedule import QUANTIZED_INPUTS, SCALE_KEYS, Schedule, Types
from gemmgen.language.tree import ELEMENTS, Apply, Constant, Epilogue, Node, Reduce
from gemmgen.quantized.formats import FORMATS

# What each type that A and B cannot have is for.
_PURPOSES = {"int32": "sums and outputs", "e8m0": "block scales"}
_INPUTS = tuple(name for name in DTYPES if name not in _PURPOSES)
_STORED = tuple(name for name in DTYPES if name not in ("fp64", "e8m0"))
# By input type, where it is not fp32 alone. The first is the default.
_ACCUMULATORS = {"fp16": ("fp32", "fp16"), "fp64": ("fp64",), "int8": ("int32",)}
# By input type, where the default is not that type.
_OUTPUTS = {**dict.fromkeys(FP8, "bf16"), "int8": "int32"}
# The inputs that each precision besides `full` is for.
_PRECISIONS = {"tf32": ("fp32",), "split": ("fp32",), "fast": FP8}


def complete_types(schedule: Schedule) -> Types:
    """Returns the schedule's types, with those of the accumulator, the output and every epilogue array."""
    types = schedule.dtype
    out = types.out or _OUTPUTS.get(types.a, types.a)
    scale, other = (
        ("fp64", "fp64") if types.a == "fp64" else ("fp32", out if DTYPES[out].size > 1 else "bf16")
    )
    epilogue, given = schedule.epilogue, dict(types.arrays)
    known = {x.name: "int32" if x.is_index else scale if x.is_scale else other for x in epilogue.operands}
    known |= dict.fromkeys(epilogue.further_outputs, out) | given
    if epilogue.reductions:
        operands = tuple((name, known[name]) for name in epilogue.arrays)
        known |= _result_types(replace(types, arrays=operands), epilogue) | given
    arrays = sorted((name, known[name]) for name in epilogue.arrays)
    of_a, of_b = (None if dtype == "fp32" else dtype for dtype in types.scales)
    if quantization := schedule.quantization:
        of_b = quantization.scale_dtype
    acc = types.acc or _accumulators(types.a)[0]
    return replace(types, acc=acc, out=out, arrays=tuple(arrays), scales=(of_a, of_b))


def compute_type(types: Types, epilogue: Epilogue) -> str:
    """Returns the type that the epilogue is computed in, given completed types: fp32, fp64 or int32."""
    if types.a == "fp64":
        return "fp64"
    return "int32" if types.a == "int8" and not any(_real_parts(types, epilogue)) else "fp32"


def integer_parts(types: Types, epilogue: Epilogue) -> dict[Node, int]:
    """Returns the nodes that are exact integers in an epilogue of real numbers, with their bounds."""
    return {} if compute_type(types, epilogue) == "int32" else integer_bounds(types, epilogue)


def _result_types(types: Types, epilogue: Epilogue) -> dict[str, str]:
    """Returns the default type of each indexed output, given the operands' types."""
    compute, integers = compute_type(types, epilogue), integer_bounds(types, epilogue)
    return {
        line.name: "int32" if line.root in integers and line.name in epilogue.position_lines else compute
        for line in epilogue.outputs
        if line.extent != ELEMENTS
    }


def type_objections(schedule: Schedule) -> Iterator[tuple[str, str]]:
    """Yields each field whose types cannot work, and why. The schedule may be partial."""
    types = schedule.dtype
    if unfit := next((dtype for dtype in (types.a, types.b) if dtype in _PURPOSES), None):
        yield "dtype", f"{unfit} is only for {_PURPOSES[unfit]}; A and B may be {listed(_INPUTS)}"
        return
    if types.is_quantized:
        if objection := _weight_objection(types):
            yield "dtype", objection
            return
    elif types.a != types.b and not (types.a in FP8 and types.b in FP8):
        need = "A and B must have one type, or both be FP8"
        yield "dtype", f"{types.a} with {types.b} is not supported: {need}; {types.a} for both would work"
        return
    if types.acc not in (None, *(allowed := _accumulators(types.a))):
        yield "dtype", f"acc: {types.acc} is not supported with {types.a} inputs; use {listed(allowed)}"
    stored = ("fp64", "fp32") if types.a == "fp64" else _STORED
    for name, dtype in (("out", types.out), *types.arrays):
        if dtype not in (None, *stored) and not (dtype == "int32" and _holds_positions(schedule, name)):
            yield "dtype", f"{name}: {dtype} is not supported with {types.a} inputs; use {listed(stored)}"
    for key, dtype in zip(SCALE_KEYS[: 2 - types.is_quantized], types.scales, strict=False):
        if dtype not in (None, *SCALE_TYPES):
            yield "dtype", f"{key}: {dtype} is not supported; use {listed(SCALE_TYPES)}"
        elif dtype not in (None, "fp32") and schedule.scaling != "block":
            yield "dtype", f"{key} is the type of block scales, which need scaling: block"
    if types.a not in (inputs := _PRECISIONS.get(schedule.precision or "full", _INPUTS)):
        usable = ["full", *(precision for precision, each in _PRECISIONS.items() if types.a in each)]
        cause = f"{schedule.precision} is for {listed(inputs, 'and')} inputs, not {types.a}"
        yield "precision", f"{cause}; use {listed(usable)}"
    yield from _epilogue_objections(schedule)


def _weight_objection(types: Types) -> str | None:
    if types.a not in QUANTIZED_INPUTS:
        return f"{types.b} weights are multiplied with {listed(QUANTIZED_INPUTS)}, not with {types.a}"
    if types.acc not in (None, "fp32"):
        return f"acc: {types.acc} is not supported with {types.b} weights; use fp32"
    if types.scales[1] not in (None, *(allowed := FORMATS[types.b].stored_scale_types)):
        return f"{SCALE_KEYS[1]}: {types.scales[1]} is not supported with {types.b}; use {listed(allowed)}"
    return None


def _holds_positions(schedule: Schedule, name: str) -> bool:
    """Beside fp64, an int32 array may be an operand of an epilogue with positions, or an integer result."""
    epilogue = schedule.epilogue
    root = epilogue.roots.get(name)
    return bool(epilogue.position_lines) and (
        root is None or root in integer_bounds(complete_types(schedule), epilogue)
    )


def _epilogue_objections(schedule: Schedule) -> Iterator[tuple[str, str]]:
    types, epilogue = complete_types(schedule), schedule.epilogue
    compute = compute_type(types, epilogue)
    has_matrix = any(line.extent == ELEMENTS for line in epilogue.outputs)
    if types.a == "int8" and compute != "int32" and schedule.dtype.out is None and has_matrix:
        cause = f"the epilogue is not of integers alone ({next(_real_parts(types, epilogue))})"
        yield "dtype", f"{cause}, so out must be stated, as in {{a: int8, b: int8, out: bf16}}"
    if compute == "fp32":  # the others hold every constant that they can be given
        largest = DTYPES["fp32"].largest
        for node in epilogue.nodes():
            if isinstance(node, Constant) and abs(node.value) >= largest * (1 + 2**-25):  # rounds to infinity
                yield "epilogue", f"{node.value:g} is beyond fp32, whose largest number is {largest:.8g}"


def _accumulators(input_type: str) -> tuple[str, ...]:
    return _ACCUMULATORS.get(input_type, ("fp32",))


def _real_parts(types: Types, epilogue: Epilogue) -> Iterator[str]:
    """Describes each part of an epilogue that keeps it from being computed in int32."""
    arrays = dict(types.arrays)
    for operand in epilogue.operands:
        if operand.kind == "scalar":
            yield f"the scalar {operand.name} is a real number"
        elif not DTYPES[arrays[operand.name]].is_integer:
            yield f"{operand.name} is {arrays[operand.name]}"
    for node in epilogue.nodes():
        if isinstance(node, Constant) and not is_int32(node.value):
            yield f"{node.value:.12g} is no int32"
        elif isinstance(node, Apply) and not OPERATIONS[node.operation].is_closed:
            yield f"{OPERATIONS[node.operation].written} gives real numbers"
        elif isinstance(node, Reduce) and node.operation == "logsumexp":
            yield "logsumexp gives real numbers"

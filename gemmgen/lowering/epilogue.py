"""What the epilogue reads and writes, and how each array reaches it."""

from dataclasses import dataclass

from gemmgen.dtypes import DTYPES, FP8
from gemmgen.language.tree import ELEMENTS, Extent
from gemmgen.lowering.design import Design
from gemmgen.lowering.reductions import Reduction, kept_line, list_reductions
from gemmgen.lowering.registers import vector_reader

_LEAST_EXPONENTS = {"bf16": -126, "e4m3": -6, "e5m2": -14}  # of a normal number


@dataclass(frozen=True)
class EpilogueInput:
    """Describes one value that the formula reads: an operand, or its half for `up`."""

    name: str
    kind: str
    batched: bool
    is_up: bool
    dtype: str | None  # None for a scalar
    route: str  # "scalar", "registers" (fetched before the main loop), "tma", or "direct" (read when needed)
    reader: str | None  # the class that keeps it in registers

    @property
    def key(self) -> str:
        return f"up_of_{self.name}" if self.is_up else f"of_{self.name}"


@dataclass(frozen=True)
class EpilogueOutput:
    name: str
    dtype: str
    extent: Extent

    @property
    def prefix(self) -> str:
        """The names of its parameters start with this. No other parameter starts with `to_`."""
        return "out" if self.name == "out" else f"to_{self.name}"

    @property
    def pointer(self) -> str:
        return "out" if self.name == "out" else f"{self.prefix}_data"


@dataclass(frozen=True)
class SoftwareRounding:
    """Describes a format that the chip has no instruction to round to."""

    dropped: int  # bits of an fp32 significand
    least_exponent: int  # with fp32's bias
    largest: float


@dataclass(frozen=True)
class EpiloguePlan:
    inputs: tuple[EpilogueInput, ...]
    outputs: tuple[EpilogueOutput, ...]  # those with a value for each element, `out` first
    results: tuple[EpilogueOutput, ...]  # those with an index
    reductions: tuple[Reduction, ...]
    kept_line: str | None  # it is computed once, though the epilogue takes several passes
    folds_down: bool  # a reduction spans the MMA's rows, so subtiles go down the fragments, and then across
    widened: tuple[str, ...]  # the types that the kernel reads other than through tensor cores
    stored: dict[str, SoftwareRounding | None]  # the types that it writes

    def routed(self, route: str) -> list[EpilogueInput]:
        return [each for each in self.inputs if each.route == route]

    @property
    def whole_reductions(self) -> list[Reduction]:
        """Lists the reductions over whole rows, columns or products, which a finishing kernel completes."""
        return [each for each in self.reductions if each.extent.is_whole]

    @property
    def block_results(self) -> list[EpilogueOutput]:
        """Lists the outputs that have a value for each block."""
        return [each for each in self.results if each.extent.block]

    @property
    def output_dtypes(self) -> list[str]:
        return list(dict.fromkeys(each.dtype for each in self.outputs))

    @property
    def widest(self) -> str:
        return max(self.output_dtypes, key=lambda dtype: DTYPES[dtype].size)


def plan_epilogue(design: Design) -> EpiloguePlan:
    arithmetic, types, inputs = design.arithmetic, dict(design.dtype.arrays), []
    for x in design.epilogue.operands:
        reader = vector_reader(design, x.kind)
        indirect = "tma" if x.name in design.matrix_types else "registers" if reader else None
        route = "scalar" if x.kind == "scalar" else indirect or "direct"
        for is_up in (False, True) if x.kind == "halves" else (False,):
            inputs.append(EpilogueInput(x.name, x.kind, x.batched, is_up, types.get(x.name), route, reader))
    written = {each.name: each.dtype for each in design.signature.with_role("output")}
    outputs = tuple(EpilogueOutput(name, dtype, ELEMENTS) for name, dtype in design.output_types.items())
    indexed = [line for line in design.epilogue.outputs if line.extent != ELEMENTS]
    results = tuple(EpilogueOutput(line.name, written[line.name], line.extent) for line in indexed)
    reductions = list_reductions(design.dtype, design.epilogue)
    widened = {dtype for name, dtype in types.items() if name not in written}
    widened |= {spec.dtype for spec in design.signature.with_role("scales")}
    widened |= {design.quantization.scale_dtype} if design.quantization else set()
    if not design.family.uses_tensor_cores or arithmetic.planes > 1 or arithmetic.is_packed:
        widened |= {arithmetic.left, arithmetic.right}
    stored = {dtype: _software_rounding(design, dtype) for dtype in written.values()}
    kinds = {each.extent.kind for each in reductions if each.extent.is_whole}
    folds_down = bool(kinds - {design.oriented(("row", "column"))[0]})
    kept, read = kept_line(design), tuple(sorted(widened))
    return EpiloguePlan(tuple(inputs), outputs, results, reductions, kept, folds_down, read, stored)


def _software_rounding(design: Design, dtype: str) -> SoftwareRounding | None:
    out = DTYPES[dtype]
    if dtype not in _LEAST_EXPONENTS or ("fp8_mma" if dtype in FP8 else "mma_sync") in design.target.features:
        return None
    assert out.precision
    return SoftwareRounding(24 - out.precision, 127 + _LEAST_EXPONENTS[dtype], out.largest)

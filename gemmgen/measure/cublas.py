"""cuBLASLt, through ctypes. The numbers and layouts here are those of cublasLt.h."""

import ctypes
import math
from collections.abc import Iterator
from contextlib import ExitStack
from ctypes import byref, c_float, c_int, c_int8, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from gemmgen.dtypes import DTYPES, FP8
from gemmgen.errors import Error, UnavailableError
from gemmgen.language.tree import Accumulator, Apply, Constant, Node, Read
from gemmgen.measure.operands import OperandSet, Placed, scalars
from gemmgen.measure.problem import Problem
from gemmgen.runtime.context import Context
from gemmgen.runtime.device_array import Allocation

MISSING = "cuBLAS is not installed; get it with: pip install 'nvidia-cublas>=13.0,<14'"
PICKS = 8
WORKSPACE_BYTES = 64 << 20

_TYPES = {"fp32": 0, "fp64": 1, "fp16": 2, "int8": 3, "int32": 10, "bf16": 14, "e4m3": 28, "e5m2": 29}
_COMPUTE = {"fp16": 64, "fp32": 68, "fp64": 70, "int32": 72}  # by the accumulator's type
_COMPUTE_TF32 = 77
_EPILOGUE_DEFAULT, _EPILOGUE_BIAS = 1, 4
_ACTIVATIONS = {"relu": 2, "gelu_tanh": 32}
_DESC_TRANSA, _DESC_TRANSB, _DESC_EPILOGUE, _DESC_FAST_ACCUM = 3, 4, 7, 25
_DESC_BIAS_POINTER, _DESC_BIAS_BATCH_STRIDE, _DESC_BIAS_DATA_TYPE = 8, 10, 26
_LAYOUT_BATCH_COUNT, _LAYOUT_BATCH_STRIDE = 5, 6
_PREF_MAX_WORKSPACE_BYTES, _PREF_MIN_ALIGNMENT_A = 1, 5  # those of B, C and D follow
_STATUS_NAMES = {
    1: "NOT_INITIALIZED",
    3: "ALLOC_FAILED",
    7: "INVALID_VALUE",
    8: "ARCH_MISMATCH",
    13: "EXECUTION_FAILED",
    14: "INTERNAL_ERROR",
    15: "NOT_SUPPORTED",
}

_SET_ATTRIBUTE = (c_void_p, c_int, c_void_p, c_size_t)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "Create": (c_void_p,),
    "MatmulDescCreate": (c_void_p, c_int, c_int),
    "MatmulDescSetAttribute": _SET_ATTRIBUTE,
    "MatmulDescDestroy": (c_void_p,),
    "MatrixLayoutCreate": (c_void_p, c_int, c_uint64, c_uint64, c_int64),
    "MatrixLayoutSetAttribute": _SET_ATTRIBUTE,
    "MatrixLayoutDestroy": (c_void_p,),
    "MatmulPreferenceCreate": (c_void_p,),
    "MatmulPreferenceSetAttribute": _SET_ATTRIBUTE,
    "MatmulPreferenceDestroy": (c_void_p,),
    "MatmulAlgoGetHeuristic": (*[c_void_p] * 7, c_int, c_void_p, c_void_p),
    "Matmul": (*[c_void_p] * 14, c_size_t, c_void_p),
}


class CublasError(Error):
    """cuBLAS cannot run a problem."""


class Pick(ctypes.Structure):
    """Mirrors cublasLtMatmulHeuristicResult_t. Its address is that of the algorithm."""

    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("status", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


@cache
def _library() -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        library = ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
        library.cublasLtGetVersion.restype = c_size_t
        for name, parameters in _SIGNATURES.items():
            getattr(library, f"cublasLt{name}").argtypes = parameters
    except (RuntimeError, OSError, AttributeError) as error:
        raise UnavailableError(MISSING) from error
    return library


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise CublasError(f"cublasLt{name} failed with CUBLAS_STATUS_{_STATUS_NAMES.get(status, status)}")


def version() -> str:
    number = _library().cublasLtGetVersion()
    return f"{number // 10_000}.{number // 100 % 100}.{number % 100}"


@cache
def _session(context: Context) -> tuple[c_void_p, Allocation]:
    handle = c_void_p()
    _call("Create", byref(handle))
    return handle, Allocation(WORKSPACE_BYTES, context.device)


def known_gap(problem: Problem) -> str:
    """Says why cuBLAS refused a problem, if its documentation tells. It gives only a status."""
    a, b, out = problem.dtype.a, problem.dtype.b, problem.out_dtype
    if a == b == "e5m2":
        return "cuBLAS does not multiply e5m2 by e5m2"
    if a in FP8 and (problem.layout.a, problem.layout.b) != ("row", "col"):
        return "cuBLAS takes FP8 only with A row-major and B column-major"
    if a not in FP8 and out not in (a, problem.dtype.acc):
        return f"cuBLAS has no product from {problem.arithmetic} to {out}"
    return ""


@dataclass(frozen=True)
class Fusion:
    """cuBLASLt fuses one form, activation(alpha * acc + beta * c + bias). Arrays go by name."""

    alpha: float = 1.0
    beta: float = 0.0
    c: str | None = None
    bias: str | None = None
    activation: str | None = None


def find_fusion(problem: Problem) -> Fusion | None:
    epilogue = problem.epilogue
    if epilogue.is_gated or problem.outputs != ("out",) or problem.is_block_scaled or problem.quantization:
        return None
    node, activation = epilogue.resolve(epilogue.root), None
    if isinstance(node, Apply) and node.operation in _ACTIVATIONS:
        activation, node = node.operation, node.arguments[0]
    kinds = {operand.name: operand.kind for operand in epilogue.operands}
    # cuBLAS writes columns, and its bias runs along them.
    bias_kind = "column" if problem.layout.out == "row" else "row"
    parts: dict[str, Any] = {}
    for factor, term in _terms(problem, node, 1.0):
        kind = kinds[term.name] if isinstance(term, Read) else None
        if isinstance(term, Accumulator) and "alpha" not in parts:
            parts["alpha"] = factor
        elif isinstance(term, Read) and kind == "matrix" and "c" not in parts:
            parts.update(c=term.name, beta=factor)
        elif isinstance(term, Read) and kind == bias_kind and factor == 1 and "bias" not in parts:
            parts["bias"] = term.name
        else:
            return None
    if "alpha" not in parts or ("c" in parts and problem.arrays[parts["c"]].dtype != problem.out_dtype):
        return None
    fusion = Fusion(**parts, activation=activation)
    # With int32 factors, cuBLASLt takes only 0 and 1, and has no epilogues.
    if _scale_type(problem) == "int32" and fusion not in (Fusion(), Fusion(beta=1, c=fusion.c)):
        return None
    return fusion


def _scale_type(problem: Problem) -> str:
    """Returns the type of alpha and beta."""
    return "fp32" if problem.out_dtype == "int8" else problem.dtype.acc or "fp32"


def _terms(problem: Problem, node: Node, factor: float) -> Iterator[tuple[float, Node]]:
    """Yields a sum's terms, each with the factor that the host knows of it."""
    resolve, values = problem.epilogue.resolve, scalars(problem)
    match node := resolve(node):
        case Apply("unless_zero", (_, product)):
            yield from _terms(problem, product, factor)
            return
        case Apply("add" | "subtract" as operation, (left, right)):
            yield from _terms(problem, left, factor)
            yield from _terms(problem, right, factor if operation == "add" else -factor)
            return
        case Apply("multiply", (left, right)):
            for known, other in ((resolve(left), right), (resolve(right), left)):
                if isinstance(known, Constant) or (isinstance(known, Read) and known.name in values):
                    value = known.value if isinstance(known, Constant) else values[known.name]
                    yield from _terms(problem, other, factor * value)
                    return
    yield factor, node


class Matmul:
    """Describes one problem to cuBLASLt, for any set of operands that is laid out like the given one.

    cuBLAS's matrices are column-major, so it computes a row-major output as the transposed product.
    """

    def __init__(self, context: Context, operands: OperandSet, fusion: Fusion) -> None:
        self._handle, self._workspace = _session(context)
        scale_type = DTYPES[_scale_type(operands.problem)].array_name
        with np.errstate(over="ignore"):
            self._scales = [np.array(value).astype(scale_type) for value in (fusion.alpha, fusion.beta)]
        self._bias = fusion.bias
        factors = ("b", "a") if operands.problem.layout.out == "row" else ("a", "b")
        self._names = (*factors, fusion.c or "out", "out")
        # Beside an FP8 output C must be of 16 bits, even if it is not read. So the output cannot stand in.
        self._lacks_c = operands.problem.out_dtype in FP8 and not fusion.c
        with ExitStack() as self._descriptors:
            matrices = [operands.arrays[name] for name in self._names]
            if self._lacks_c:
                matrices[2] = replace(matrices[2], array=replace(matrices[2].array, dtype="bf16"))
            self._operation = self._describe_operation(operands, fusion)
            self._layouts = [self._describe_matrix(matrix, operands.problem.batch) for matrix in matrices]
            self.picks = self._ask_heuristic(matrices)
            self.close = self._descriptors.pop_all().close  # only now are they the caller's to destroy

    def launch(self, pick: Pick, operands: OperandSet, stream: int) -> None:
        a, b, c, d = (
            (operands.arrays[name].address, layout)
            for name, layout in zip(self._names, self._layouts, strict=True)
        )
        if self._bias:
            _set(
                "MatmulDesc",
                self._operation,
                _DESC_BIAS_POINTER,
                c_void_p(operands.arrays[self._bias].address),
            )
        alpha, beta = (scale.ctypes.data for scale in self._scales)
        product = (alpha, *a, *b, beta, None if self._lacks_c else c[0], c[1], *d)
        workspace = self._workspace.address, WORKSPACE_BYTES
        _call("Matmul", self._handle, self._operation, *product, byref(pick), *workspace, stream)

    def _create(self, kind: str, *arguments: int) -> c_void_p:
        descriptor = c_void_p()
        _call(f"{kind}Create", byref(descriptor), *arguments)
        self._descriptors.callback(_call, f"{kind}Destroy", descriptor)
        return descriptor

    def _describe_operation(self, operands: OperandSet, fusion: Fusion) -> c_void_p:
        problem, out = operands.problem, operands.arrays["out"].array
        epilogue = _ACTIVATIONS.get(fusion.activation or "", 0) | (_EPILOGUE_BIAS if fusion.bias else 0)
        attributes: dict[int, Any] = {
            _DESC_TRANSA: c_int32(operands.arrays[self._names[0]].array.layout != out.layout),
            _DESC_TRANSB: c_int32(operands.arrays[self._names[1]].array.layout != out.layout),
            _DESC_EPILOGUE: c_uint32(epilogue or _EPILOGUE_DEFAULT),
        }
        if fusion.bias:
            bias = operands.arrays[fusion.bias]
            attributes[_DESC_BIAS_POINTER] = c_void_p(bias.address)  # the heuristic reads its alignment
            if bias.array.batch > 1:
                attributes[_DESC_BIAS_BATCH_STRIDE] = c_int64(bias.batch_stride)
            if bias.array.dtype != out.dtype:
                attributes[_DESC_BIAS_DATA_TYPE] = c_int32(_TYPES[bias.array.dtype])
        if problem.precision == "fast":
            attributes[_DESC_FAST_ACCUM] = c_int8(1)
        compute = _COMPUTE_TF32 if problem.precision == "tf32" else _COMPUTE[problem.dtype.acc or "fp32"]
        operation = self._create("MatmulDesc", compute, _TYPES[_scale_type(problem)])
        for attribute, value in attributes.items():
            _set("MatmulDesc", operation, attribute, value)
        return operation

    def _describe_matrix(self, matrix: Placed, batch: int) -> c_void_p:
        array = matrix.array
        layout = self._create("MatrixLayout", _TYPES[array.dtype], array.length, array.lines, matrix.ld)
        if batch > 1:
            _set("MatrixLayout", layout, _LAYOUT_BATCH_COUNT, c_int32(batch))
            _set(
                "MatrixLayout", layout, _LAYOUT_BATCH_STRIDE, c_int64(matrix.batch_stride * (array.batch > 1))
            )
        return layout

    def _ask_heuristic(self, matrices: list[Placed]) -> list[Pick]:
        preference = self._create("MatmulPreference")
        _set("MatmulPreference", preference, _PREF_MAX_WORKSPACE_BYTES, c_uint64(WORKSPACE_BYTES))
        for attribute, matrix in enumerate(matrices, _PREF_MIN_ALIGNMENT_A):
            # That of every line. A batch stride is a whole number of lines.
            alignment = math.gcd(256, matrix.address, matrix.ld * matrix.array.itemsize)
            _set("MatmulPreference", preference, attribute, c_uint32(alignment))
        results, count = (Pick * PICKS)(), c_int()
        question = (self._handle, self._operation, *self._layouts, preference)
        _call("MatmulAlgoGetHeuristic", *question, PICKS, results, byref(count))
        return [pick for pick in results[: count.value] if pick.status == 0]


def _set(kind: str, descriptor: c_void_p, attribute: int, value: Any) -> None:
    _call(f"{kind}SetAttribute", descriptor, attribute, byref(value), ctypes.sizeof(value))

"""One call's arrays, checked against one another."""

from collections.abc import Mapping
from dataclasses import dataclass

from gemmgen.dtypes import DTYPES, INDEX_SIZES
from gemmgen.errors import UsageError
from gemmgen.language.messages import listed
from gemmgen.language.schedule import CUT_AXES
from gemmgen.manifest.signature import (
    EVEN_N,
    INDEX,
    MATRICES,
    OFFSETS,
    SIDE_INPUTS,
    SIDES,
    SOURCE_LINES,
    ArgumentSpec,
    Signature,
)
from gemmgen.quantized.packed import WeightForm
from gemmgen.quantized.packing import STORAGE, STRIP_ROWS
from gemmgen.runtime.taken import TAKES
from gemmgen.runtime.views import View, dense_strides, overlaps_itself

FIXED_NAMES = (*MATRICES, *SIDES, *TAKES, INDEX)  # of the arrays that the epilogue does not name
LAYOUT_NAMES = {"row": "row-major", "col": "column-major"}


@dataclass(frozen=True)
class CallProblem:
    m: int
    n: int
    k: int
    batch: int  # or the number of groups
    batched: bool  # the result has a batch axis
    device: int
    arrays: Mapping[str, View]  # all that were given
    scalars: Mapping[str, float]
    gather: tuple[str, str] | None = None  # the matrix that comes from `take`, and its layout
    weight: WeightForm | None = None  # if b is packed. Its view then has a column of bytes for each strip

    @property
    def sizes(self) -> dict[str, int]:
        sizes = {"m": self.m, "n": self.n, "k": self.k, "batch": self.batch}
        if self.gather:
            sizes[SOURCE_LINES] = self.arrays[self.gather[0]].shape[self.gather[1] == "col"]
        return sizes

    @property
    def grouped(self) -> bool | str:
        """A schedule for this call has this value of the field."""
        return OFFSETS in self.arrays and (len(self.arrays["b"].shape) == 3 or "k")

    def layout_of(self, name: str, default: str) -> str:
        """The rows that `take` chooses count as lines, whatever their strides."""
        if self.gather and name == self.gather[0]:
            return self.gather[1]
        return layout_of(self.arrays[name], default) if name in self.arrays else default

    @property
    def empty(self) -> bool:
        return not (self.m and self.n and self.batch)

    @property
    def operand_names(self) -> list[str]:
        return [name for name in (*self.arrays, *self.scalars) if name not in FIXED_NAMES]

    def shape_of(self, spec: ArgumentSpec) -> tuple[int, ...]:
        """Returns the shape that an output, an operand or a side input has in this call."""
        extents = spec.sized(self.sizes)
        shape = tuple(extents[axis] for axis in spec.axes)
        if spec.scaled:
            return (*self.arrays[spec.scaled].shape[:-2], *shape)
        if spec.role == "output":  # groups share whatever has the axis that they cut
            leads = self.batched or (OFFSETS in self.arrays and CUT_AXES[self.grouped] not in spec.extents)
        else:
            leads = spec.batched
        return (self.batch, *shape) if leads else shape

    def dense(self, spec: ArgumentSpec) -> View:
        """Describes a new array for that argument."""
        shape = self.shape_of(spec)
        strides = dense_strides(shape)
        if spec.is_matrix and spec.layout == "col":
            strides = (*strides[:-2], 1, shape[-2])
        return View(0, shape, strides, spec.dtype, DTYPES[spec.dtype].size, self.device)


def common_device(devices: Mapping[str, int]) -> int:
    (first, device), *others = devices.items()
    for name, other in others:
        if other != device:
            raise UsageError(f"{first} is on GPU {device} but {name} is on GPU {other}")
    return device


def _count_groups(a: View, b: View, offsets: View) -> int:
    if len(a.shape) != 2:
        need = "a grouped product takes a of shape (rows, K) and b of shape (groups, K, N)"
        raise UsageError(f"{need}, or (K, N) to cut K, but they have {a.shape} and {b.shape}")
    if len(b.shape) == 2:
        if len(offsets.shape) != 1:
            raise UsageError(f"offsets must be 1-D, with the end of each group, but has {offsets.shape}")
        return offsets.shape[0]
    if offsets.shape != b.shape[:1]:
        need = f"offsets must have shape {b.shape[:1]}, with the end of each of b's groups and no leading 0"
        raise UsageError(f"{need}, but has {offsets.shape}")
    return b.shape[0]


def _count_batch(a: View, b: View, outputs: list[View]) -> tuple[int, bool]:
    """Returns the size of the batch, and whether the result has an axis for it."""
    batches = {view.shape[0] for view in (a, b) if len(view.shape) == 3}
    if len(batches - {1}) > 1:
        raise UsageError(f"a has a batch of {a.shape[0]} but b has a batch of {b.shape[0]}")
    # Where both inputs are shared, only the epilogue varies.
    batches = batches or {view.shape[0] for view in outputs if len(view.shape) == 3}
    return min(batches - {1}, default=1), bool(batches)


def _check_side_type(name: str, dtype: str, has_groups: bool) -> None:
    if dtype not in (allowed := SIDES[name].dtypes):
        hint = ""
        if name == OFFSETS and not has_groups:
            hint = "; an epilogue's operand of that name goes in operands={...}"
        elif dtype == "uint8" and "e8m0" in allowed:
            hint = "; if its bytes are exponents, view it as float8_e8m0fnu"
        raise UsageError(f"{name} must be {listed(allowed)}, but is {dtype}{hint}")


def _check_shape(spec: ArgumentSpec, problem: CallProblem) -> None:
    view, expected = problem.arrays[spec.name], problem.shape_of(spec)
    if view.shape != expected and spec.scaled:
        rule = " by ".join(extent.upper().replace("CEIL", "ceil") for extent in spec.spelled_extents)
        raise UsageError(
            f"{spec.name}, for {spec.scaled}, must have shape {expected}, which is {rule}, but has "
            f"{view.shape}{'; pass its transpose' * (view.shape == (*expected[:-2], *expected[:-3:-1]))}"
        )
    if view.shape != expected:
        raise UsageError(f"{spec.name} must have shape {expected}, but has {view.shape}")
    if spec.role == "output" and overlaps_itself(view):
        raise UsageError(f"{spec.name} overlaps itself: shape {view.shape} with strides {view.strides}")


def _read_take(arrays: Mapping[str, View]) -> tuple[Mapping[str, View], tuple[str, str] | None]:
    """Gives any index its name in a Signature, and transposes its matrix if the caller asked for that."""
    if (key := next((name for name in arrays if name in TAKES), None)) is None:
        return arrays, None
    (matrix, layout), index = TAKES[key], arrays[key]
    if len((source := arrays[matrix]).shape) != 2:
        raise UsageError(f"take needs a 2-D array, but that of {matrix} has shape {source.shape}")
    if len(index.shape) != 1:
        raise UsageError(f"the index of {matrix} must be 1-D, but has shape {index.shape}")
    if index.dtype not in INDEX_SIZES:
        raise UsageError(f"the index of {matrix} must be {listed(INDEX_SIZES)}, but is {index.dtype}")
    renamed = {INDEX if name == key else name: view for name, view in arrays.items()}
    if layout == "col":
        renamed[matrix] = source._replace(shape=source.shape[::-1], strides=source.strides[::-1])
    return renamed, (matrix, layout)


def factors(arrays: Mapping[str, View]) -> tuple[View, View]:
    """Returns views with the shapes of a and b in the product, which for a `take` are not its array's."""
    arrays, gather = _read_take(arrays)
    views = {name: arrays[name] for name in "ab"}
    if gather:
        (rows, columns), (taken,) = views[gather[0]].shape, arrays[INDEX].shape
        shape = (taken, columns) if gather[1] == "row" else (rows, taken)
        views[gather[0]] = views[gather[0]]._replace(shape=shape)
    return views["a"], views["b"]


def _packed_view(data: View, weight: WeightForm) -> View:
    """Transposes a packed weight's bytes, as the caller has transposed the weight."""
    shape = -(-weight.n // STRIP_ROWS), weight.quantization.line_bytes(weight.k)
    if data.dtype != STORAGE or data.shape[-2:] != shape:
        need = f"the data of this packed weight must be {STORAGE} and end in shape {shape}"
        raise UsageError(f"{need}, but it is {data.dtype} of shape {data.shape}")
    return data._replace(
        shape=(*data.shape[:-2], *shape[::-1]), strides=(*data.strides[:-2], *data.strides[:-3:-1])
    )


def read_problem(
    arrays: Mapping[str, View],
    scalars: Mapping[str, float],
    signature: Signature,
    weight: WeightForm | None = None,
) -> CallProblem:
    """Checks all that does not depend on the kernel's types, which `matmul` has yet to choose."""
    for name in scalars:
        if name in FIXED_NAMES or name in signature.outputs:
            raise UsageError(f"{name} must be an array, not a number")
    (a, b), (arrays, gather) = factors(arrays), _read_take(arrays)
    if weight:
        arrays = {**arrays, "b": _packed_view(b, weight)}
        b = b._replace(shape=(*b.shape[:-2], weight.k, weight.n))
    if "out" in arrays and "out" not in signature.outputs:
        raise UsageError(f"the epilogue has no out; pass its outputs by name: {', '.join(signature.outputs)}")
    for name, view in arrays.items():
        if name in MATRICES and len(view.shape) not in (2, 3):
            raise UsageError(f"{name} must be 2-D, or 3-D for a batch, but has shape {view.shape}")
        if name in SIDES:
            _check_side_type(name, view.dtype, has_groups=len(b.shape) != 2)
        if view.dtype not in DTYPES and name != INDEX:
            hint = "; indices are int32" * (view.dtype == "int64" and name not in MATRICES)
            raise UsageError(f"{name} has dtype {view.dtype}, which gemmgen does not take{hint}")
        if view.size and view.address % view.itemsize:
            raise UsageError(f"{name} is not aligned to its own {view.itemsize}-byte elements")
    (m, k), (depth, n) = a.shape[-2:], b.shape[-2:]
    if k != depth:
        raise UsageError(f"a of shape {a.shape} and b of shape {b.shape} differ in K: {k} against {depth}")
    if n % signature.halves:
        raise UsageError(f"{EVEN_N}, but it is {n}")
    written = [signature.arrays[name] for name in signature.outputs if name in arrays]
    if OFFSETS in arrays:
        batch, batched = _count_groups(a, b, arrays[OFFSETS]), False
    else:
        batch, batched = _count_batch(a, b, [arrays[spec.name] for spec in written if spec.is_matrix])
    device = common_device({name: view.device for name, view in arrays.items()})
    problem = CallProblem(m, n, k, batch, batched, device, arrays, scalars, gather, weight)
    for spec in (*written, *(x for side in SIDE_INPUTS for x in side.arrays if x.name in arrays)):
        _check_shape(spec, problem)
    return problem


def layout_of(view: View, default: str) -> str:
    """The axis of unit stride tells the layout. Where that says nothing, either layout will do."""
    (rows, columns), (row_stride, column_stride) = view.shape[-2:], view.strides[-2:]
    if rows <= 1 or columns <= 1 or (row_stride == 1) == (column_stride == 1):
        return default
    return "row" if column_stride == 1 else "col"

"""A problem checked against a manifest, and its arrays' strides in the manifest's terms."""

import ctypes
from dataclasses import replace
from typing import NamedTuple

from gemmgen.errors import UsageError
from gemmgen.manifest.signature import MATRICES, SIDE_INPUTS, ArgumentSpec, Signature
from gemmgen.quantized.packing import WHOLE_ROWS
from gemmgen.runtime.problem import LAYOUT_NAMES, CallProblem
from gemmgen.runtime.views import View


class Strides(NamedTuple):
    """These count elements, as the manifest defines them."""

    ld: int = 0
    step: int = 0
    batch_stride: int = 0


def _strides(spec: ArgumentSpec, view: View, rank: int) -> Strides:
    """`rank` counts the view's axes after any batch axis."""
    batch_stride = view.strides[0] if len(view.shape) > rank and view.shape[0] > 1 and view.size else 0
    if spec.is_matrix:
        ld, step = view.strides[-2:] if spec.layout == "row" else view.strides[:-3:-1]
        return Strides(ld, step, batch_stride)
    axes = list(zip(view.shape, view.strides, strict=True))[len(view.shape) - rank :]
    return Strides(0, next((stride for size, stride in axes if size > 1), 1), batch_stride)


def _operand_rank(spec: ArgumentSpec, view: View, problem: CallProblem, leading: str) -> int:
    """A scale is often 0-D, and a vector often has a second axis of size 1, on either side."""
    full, extents = problem.shape_of(spec), spec.sized(problem.sizes)
    batches = [(problem.batch,), (1,), ()] if spec.batched else [(1,), ()]
    for shape in (full[spec.batched :], extents, *[()] * (spec.extents == (1, 1))):
        if view.shape in [(*batch, *shape) for batch in batches]:
            return len(shape)
    # Without its batch axis, a batched N by 1 could also be one value for each member of the batch.
    turned = [(*batch, *extents[::-1]) for batch in batches if batch or not spec.batched]
    if not spec.is_matrix and view.shape in turned:
        return 2
    hint = f"; write a leading `{leading}` index for one that varies by {leading}"
    raise UsageError(
        f"{spec.written} must have shape {full}, but has {view.shape}"
        + (hint if view.shape == (problem.batch, *full) else "")
    )


def check_operand_names(known: list[str], given: list[str]) -> None:
    for name in given:
        if name not in known:
            hint = "; for groups, call grouped_matmul" * (name == "offsets")
            raise UsageError(
                f"unknown operand {name!r}; the epilogue takes {', '.join(known) or 'none'}{hint}"
            )


def zero_scalars(signature: Signature, problem: CallProblem) -> set[str]:
    """Names the scalars that are 0 in their own type, as the kernel sees them."""
    narrow = {operand.name for operand in signature.operands if operand.dtype == "fp32"}
    return {
        name
        for name, value in problem.scalars.items()
        if not (ctypes.c_float(value).value if name in narrow else value)
    }


def _check_side_inputs(kernel: str, signature: Signature, problem: CallProblem) -> None:
    for side in SIDE_INPUTS:
        is_needed, is_given = side in signature.side_inputs, side.arrays[0].name in problem.arrays
        if is_needed and not is_given:
            hint = "; in place of matmul, call grouped_matmul" * (side.keyword == "offsets")
            raise UsageError(f"kernel {kernel} has {side.field}, so it needs {side.keyword}=...{hint}")
        if is_given and not is_needed:
            raise UsageError(f"kernel {kernel} takes no {side.keyword}; its schedule would need {side.field}")
    if problem.grouped != signature.grouped:
        need = "grouped: k, so b must be 2-D" if signature.cut == "k" else "grouped: true, so b must be 3-D"
        raise UsageError(f"kernel {kernel} has {need}, but it has shape {problem.arrays['b'].shape}")


def _check_gather(kernel: str, signature: Signature, problem: CallProblem) -> None:
    if matrix := signature.gather:
        layout = signature.arrays[matrix].layout
        if problem.gather != (matrix, layout):
            need = f"{matrix} must be gemmgen.take(array, index){'.T' * (layout == 'col')}"
            raise UsageError(f"kernel {kernel} gathers a {LAYOUT_NAMES[layout]} {matrix}, so {need}")
    elif problem.gather:
        raise UsageError(
            f"kernel {kernel} gathers nothing; its schedule would need gather: {problem.gather[0]}"
        )


def _check_weight(kernel: str, signature: Signature, problem: CallProblem) -> None:
    wanted, found = signature.quantization, problem.weight and problem.weight.quantization
    if found and wanted and wanted.group_size == WHOLE_ROWS and found.groups(problem.k) <= 1:
        found = replace(found, group_size=WHOLE_ROWS)
    if found != wanted:
        kinds = [f"a PackedWeight of {each}" if each else "an ordinary array" for each in (wanted, found)]
        raise UsageError(f"kernel {kernel} takes b as {kinds[0]}, but it is {kinds[1]}")


def _check_format(kernel: str, spec: ArgumentSpec, view: View, problem: CallProblem) -> None:
    if view.dtype != spec.dtype:
        hint = f"; build one with {spec.scaled}.scales: {view.dtype} in its dtype" if spec.scaled else ""
        hint = f"; build one with index_dtype: {view.dtype}" if spec.role == "index" else hint
        raise UsageError(f"kernel {kernel} takes {spec.name} as {spec.dtype}, but it is {view.dtype}{hint}")
    if spec.name in MATRICES and (layout := problem.layout_of(spec.name, spec.layout)) != spec.layout:
        raise UsageError(
            f"kernel {kernel} takes {spec.name} {LAYOUT_NAMES[spec.layout]}, but it is "
            f"{LAYOUT_NAMES[layout]} (strides {view.strides}); build one with that layout, or use matmul"
        )


def signature_strides(kernel: str, signature: Signature, problem: CallProblem) -> dict[str, Strides]:
    """Returns the strides of each array that the kernel touches, and refuses whatever does not fit it."""
    zeros, strides = zero_scalars(signature, problem), {}
    check_operand_names([operand.name for operand in signature.operands], problem.operand_names)
    _check_side_inputs(kernel, signature, problem)
    _check_gather(kernel, signature, problem)
    _check_weight(kernel, signature, problem)
    # The scalars come before the epilogue's arrays, since they decide which of those are needed.
    for spec in sorted(signature.arguments, key=lambda spec: spec.in_epilogue and spec.role != "scalar"):
        name, is_read = spec.name, zeros.isdisjoint(spec.unless_zero)
        if spec.role == "scalar":
            if name in problem.arrays:
                raise UsageError(f"{name} must be a number; write {name}[0] to read it from the device")
            if name not in problem.scalars:
                raise UsageError(f"the epilogue's scalar {name} is missing: pass {name}=...")
        elif name in problem.scalars:
            raise UsageError(f"{spec.written} must be an array, not a number")
        elif name in problem.arrays or spec.role == "output":
            view, rank = problem.arrays.get(name) or problem.dense(spec), len(spec.axes)
            _check_format(kernel, spec, view, problem)
            if spec.role == "operand":
                rank = _operand_rank(spec, view, problem, "group" if signature.grouped else "batch")
            if is_read:
                strides[name] = _strides(spec, view, rank)
        elif is_read:
            raise UsageError(f"the epilogue's array {spec.written} is missing: pass {name}=...")
    return strides

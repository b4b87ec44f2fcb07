"""Checks a kernel's output against a float64 reference, all on the GPU."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from gemmgen.measure import bound, reductions
from gemmgen.measure.inputs import Inputs, group_ends, taken_lines
from gemmgen.measure.intervals import compare_source, epilogue_arrays
from gemmgen.measure.kernels import ArrayExtent, ElementView, Queue, members
from gemmgen.measure.operands import GUARD_BYTES, OperandSet, aligned, poisons
from gemmgen.measure.problem import Check, Problem
from gemmgen.measure.reference import columns_of, compute_reference, gather_factor, half_stride
from gemmgen.measure.tally import Tally, describe_damage, describe_wrong, name_axes
from gemmgen.runtime import driver


class _CompareJob(ctypes.Structure):
    _fields_ = (
        ("out", ElementView),
        ("extent", ArrayExtent),
        *members(ctypes.c_int64, "is_transposed first_offset end_offset poison"),
    )


@cache
def _reference_type(arrays: int, reduced: int) -> Any:
    class Reference(ctypes.Structure):
        _fields_ = (
            *members(ctypes.c_int64, "sums magnitudes rows columns"),
            *members(ctypes.c_int64, "batch_stride row_stride column_stride half_stride"),
            *members(ctypes.c_double, "tolerance least_magnitude"),
            *members(ctypes.c_int64, "groups ends"),
            ("arrays", ElementView * max(arrays, 1)),
            ("reduced", ctypes.c_int64 * max(reduced, 1)),
        )

    return Reference


class Verifier:
    """Works in the caller's memory: `scratch_bytes` at `scratch`, and `operand_bytes` at `operands`."""

    def __init__(self, queue: Queue, problem: Problem, seed: int, scratch: int, operands: int) -> None:
        self._queue, self._problem, self._seed, self._base = queue, problem, seed, operands
        self._source = compare_source(problem)
        self._summary = scratch
        self.sums = scratch + aligned(ctypes.sizeof(Tally))
        self.magnitudes = self.sums + 8 * _sums(problem)
        self._groups = self.sums + aligned(12 * _sums(problem))
        self._taken = self._groups + _group_bytes(problem)
        *self._reduced, self._states, _ = reductions.lay_out(problem, self._taken + _taken_bytes(problem))
        self._rows = problem.shape[0]  # that have results
        self._inputs: Inputs | None = None

    @staticmethod
    def scratch_bytes(problem: Problem) -> int:
        reduced = _group_bytes(problem) + _taken_bytes(problem) + aligned(reductions.lay_out(problem)[-1])
        return aligned(ctypes.sizeof(Tally)) + aligned(12 * _sums(problem)) + reduced

    @staticmethod
    def operand_bytes(problem: Problem) -> int:
        return OperandSet.lay_out(problem, padded=True).size

    def prepare(self, inputs: Inputs) -> OperandSet:
        """Generate the inputs and their reference, for any number of checks."""
        self._operands = OperandSet.lay_out(self._problem, padded=inputs.padded).moved(self._base)
        self._operands.fill(self._queue, self._seed, inputs)
        problem, seed = self._problem, self._seed
        ends = group_ends(problem, inputs, seed).tolist() if problem.groups else [problem.shape[0]]
        self._reference = self._describe_reference(inputs, ends)
        if self._inputs is None or self._inputs.kind != inputs.kind:
            if problem.cuts_rows:
                self._assign_rows(ends)
            operands = self._gathered(inputs) if problem.gather else self._operands
            operands = operands.decoded
            compute_reference(self._queue, operands, ends, self.sums, self.magnitudes)
            reductions.compute_reductions(
                self._queue, self._problem, self._source, self._reference, self._states, self._rows
            )
        self._inputs = inputs
        self._queue.wait()
        return self._operands

    def check(self, launch: Callable[[], object]) -> Check:
        """Poison the outputs, call `launch`, which works on the queue's stream, and judge what it wrote."""
        assert self._inputs
        outputs = {name: self._operands.arrays[name] for name in self._problem.outputs}
        patterns = {name: poisons(out.array.dtype) for name, out in outputs.items()}
        for turn in range(max(map(len, patterns.values()))):
            poison = {name: words[turn % len(words)] for name, words in patterns.items()}
            for name, out in outputs.items():
                self._queue.set_words(out.start, out.size, poison[name])
            launch()
            check = _merge({name: self._judge(name, poison[name], self._inputs) for name in outputs})
            if check.failure:
                # The kernel may have written over the inputs too, and others are still to use them.
                self._operands.fill(self._queue, self._seed, self._inputs)
                break
        return check

    def _judge(self, name: str, poison: int, inputs: Inputs) -> Check:
        queue, problem, source = self._queue, self._problem, self._source
        number, out, summary = problem.outputs.index(name), self._operands.arrays[name], Tally()
        written = out.part(rows=range(self._rows)) if "m" in problem.signature.arrays[name].extents else out
        itemsize, layout = out.array.itemsize, out.array.layout
        job = _CompareJob(
            out=ElementView(out.address, out.view(layout).type, out.batch_stride, out.ld, 1),
            extent=written.extent,
            is_transposed=layout == "col",
            first_offset=-GUARD_BYTES // itemsize,
            end_offset=(out.size - GUARD_BYTES) // itemsize,
            poison=(poison << 32 | poison) % 256**itemsize,
        )
        arguments = self._reference, job, self._summary
        queue.set_words(self._summary, ctypes.sizeof(summary), 0)
        queue.launch_over(f"compare_{number}", out.size // itemsize, *arguments, source=source)
        queue.launch(f"inspect_{number}", 1, *arguments, threads=1, source=source)
        driver.copy(ctypes.addressof(summary), self._summary, ctypes.sizeof(summary), queue.stream)
        queue.wait()

        axes = name_axes(problem, out, problem.epilogue.outputs[number].extent)
        faults = describe_wrong(summary, written, axes), describe_damage(summary, out, axes)
        worst = summary.worst_element
        return Check(
            name=inputs.name,
            failure="; ".join(filter(None, faults)),
            absolute_error=summary.largest_error,
            relative_error=summary.largest_error / summary.largest_exact if summary.largest_exact else 0.0,
            worst_error=abs(worst.found - worst.exact),
            worst_bound=worst.bound,
        )

    def _gathered(self, inputs: Inputs) -> OperandSet:
        lines = taken_lines(self._problem, inputs, self._seed)
        driver.copy(self._taken, lines.ctypes.data, lines.nbytes, self._queue.stream)
        self._queue.wait()
        return gather_factor(self._queue, self._operands, self._taken, self._taken + aligned(lines.nbytes))

    def _assign_rows(self, ends: list[int]) -> None:
        """Lists each row's group and then the groups' ends, for the comparison."""
        self._rows = ends[-1]
        groups = np.repeat(np.arange(len(ends), dtype=np.int32), np.diff(ends, prepend=0))
        table = np.concatenate(
            [np.pad(groups, (0, self._problem.shape[0] - len(groups))), ends], dtype=np.int32
        )
        driver.copy(self._groups, table.ctypes.data, table.nbytes, self._queue.stream)
        self._queue.wait()

    def _describe_reference(self, inputs: Inputs, ends: list[int]) -> Any:
        problem = self._problem
        rows, columns = problem.shape[0], problem.width
        depths = (
            {max(1, end - start) for start, end in pairwise((0, *ends))}
            if problem.cuts_k
            else {problem.shape[2]}
        )
        tolerance = max(bound.sum_tolerance(problem, 1 if inputs.kind == "single" else k) for k in depths)
        arrays = [
            self._operands.arrays[read.name].part(
                columns=columns_of(problem, read.half) if read.half else None
            )
            for read in epilogue_arrays(problem)
        ]
        row_stride, column_stride = (columns, 1) if problem.layout.out == "row" else (1, rows)
        return _reference_type(len(arrays), len(self._reduced))(
            sums=self.sums,
            magnitudes=self.magnitudes,
            rows=rows,
            columns=columns,
            batch_stride=0 if problem.cuts_rows else rows * columns,
            row_stride=row_stride,
            column_stride=column_stride,
            half_stride=half_stride(problem),
            tolerance=0.0 if inputs.integers else tolerance,
            least_magnitude=bound.least_magnitude(problem),
            groups=self._groups,
            ends=self._groups + 4 * rows,
            arrays=tuple(array.view("row") for array in arrays),
            reduced=tuple(self._reduced),
        )


def _merge(checks: dict[str, Check]) -> Check:
    """Joins the checks of a launch's outputs into one."""
    if list(checks) == ["out"]:
        return checks["out"]

    def rank(check: Check) -> tuple[bool, float]:
        share = check.worst_error / check.worst_bound if check.worst_bound else 0.0
        return bool(check.failure), 0.0 if math.isnan(share) else share

    return replace(
        max(checks.values(), key=rank),
        failure="; ".join(f"in {name}, {check.failure}" for name, check in checks.items() if check.failure),
        absolute_error=max(check.absolute_error for check in checks.values()),
        relative_error=max(check.relative_error for check in checks.values()),
    )


def _group_bytes(problem: Problem) -> int:
    return aligned(4 * (problem.shape[0] + problem.matrices)) if problem.cuts_rows else 0


def _taken_bytes(problem: Problem) -> int:
    """Counts those of the numbers of a gather's lines, and of a copy of those lines."""
    if not problem.gather:
        return 0
    array = problem.arrays[problem.gather]
    return aligned(4 * array.lines) + aligned(array.bytes)


def _sums(problem: Problem) -> int:
    return problem.results * problem.shape[0] * problem.shape[1]

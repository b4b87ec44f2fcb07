"""The public functions."""

import functools
import operator
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gemmgen.api.library import LibraryProduct, load_library
from gemmgen.api.selection import Selector, complete_for, prepare_kernels
from gemmgen.api.tracing import dynamo_is_tracing, has_jax_tracer, trace_in_jax, trace_in_torch
from gemmgen.completion.complete import complete
from gemmgen.errors import UsageError
from gemmgen.language.reader import ScheduleSource, read_schedule
from gemmgen.language.schedule import Schedule
from gemmgen.language.values import parse_dtype
from gemmgen.runtime import dispatch
from gemmgen.runtime.context import current_device
from gemmgen.runtime.kernel import Kernel
from gemmgen.runtime.problem import CallProblem
from gemmgen.toolchain.artifact import read_artifact
from gemmgen.toolchain.build import build
from gemmgen.toolchain.library import is_library

EpilogueSource = str | Mapping[str, str]


def compile(schedule: ScheduleSource) -> Kernel:
    """Builds a kernel from a file, a shipped schedule's name, a dict or a Schedule. It needs no GPU."""
    parsed = read_schedule(schedule, rules=complete)
    artifact = build(complete_for(parsed, device=current_device()) if parsed.arch == "native" else parsed)
    for warning in artifact.warnings:
        dispatch.warn(warning)
    return Kernel(artifact)


def load(folder: str | os.PathLike[str]) -> Kernel | dict[str, LibraryProduct]:
    """Reads a folder that `gemmgen build` wrote. It needs no compiler. A library gives a dict."""
    if not isinstance(folder, str | os.PathLike):
        raise UsageError(f"load takes the path of a built folder, not a {type(folder).__name__}")
    return load_library(folder) if is_library(folder) else Kernel(read_artifact(folder))


def matmul(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    epilogue: EpilogueSource | None = None,
    out_dtype: Any = None,
    precision: str | None = None,
    schedule: ScheduleSource | None = None,
    batch_invariant: bool | None = None,
    block_scales: tuple[Any, Any] | None = None,
    stream: Any = None,
    workspace: Any = None,
    operands: Mapping[str, Any] | None = None,
    **named: Any,
) -> Any:
    """Multiplies `a` by `b` and applies `epilogue`, whose operands are the further keywords.

    It chooses a kernel for the arrays' types, layouts and sizes, and compiles it on first use.
    It returns `out`, or a new array of the same kind as `a`. Several outputs come as a named tuple.
    """
    if operands is not None or block_scales is not None:
        named = dispatch.merge_operands(named, operands, block_scales)
    if dynamo_is_tracing():
        options = schedule, epilogue, out_dtype, precision, batch_invariant
        return trace_in_torch(options, a, b, out, named, stream, workspace)
    if schedule is epilogue is None and out_dtype is precision is None and batch_invariant is None:
        selector = _PLAIN
    elif type(epilogue) is str and schedule is out_dtype is precision is None and batch_invariant is None:
        selector = _epilogue_selector(epilogue)
    else:
        selector = _selector(schedule, epilogue, out_dtype, precision, batch_invariant)
    try:
        return dispatch.run(selector, a, b, out, named, stream, workspace)
    except UsageError:  # looking for tracers only now costs other calls nothing
        if not has_jax_tracer((a, b, *named.values())):
            raise
    return trace_in_jax(selector, a, b, out, named, stream, workspace)


def grouped_matmul(
    a: Any,
    b: Any,
    offsets: Any,
    *,
    out: Any = None,
    epilogue: EpilogueSource | None = None,
    out_dtype: Any = None,
    precision: str | None = None,
    schedule: ScheduleSource | None = None,
    batch_invariant: bool | None = None,
    block_scales: tuple[Any, Any] | None = None,
    stream: Any = None,
    workspace: Any = None,
    operands: Mapping[str, Any] | None = None,
    **named: Any,
) -> Any:
    """Multiplies each group of `a`'s rows by its own matrix of `b`. Group g ends before row `offsets[g]`.

    Only the device reads the offsets. Rows past the last are left alone. With a 2-D `b` the offsets cut K
    instead, and the result has a matrix for each group.
    """
    if offsets is None:
        raise UsageError("grouped_matmul needs offsets: an int32 array with the end of each group")
    named = dispatch.merge_operands(named, operands, block_scales, offsets)
    if dynamo_is_tracing():
        options = schedule, epilogue, out_dtype, precision, batch_invariant
        return trace_in_torch(options, a, b, out, named, stream, workspace)
    selector = _selector(schedule, epilogue, out_dtype, precision, batch_invariant)
    try:
        return dispatch.run(selector, a, b, out, named, stream, workspace)
    except UsageError:  # looking for tracers only now costs other calls nothing
        if not has_jax_tracer((a, b, *named.values())):
            raise
    return trace_in_jax(selector, a, b, out, named, stream, workspace)


def prepare(
    a: Any,
    b: Any,
    offsets: Any = None,
    *,
    m: int | Iterable[int] | None = None,
    out: Any = None,
    epilogue: EpilogueSource | None = None,
    out_dtype: Any = None,
    precision: str | None = None,
    schedule: ScheduleSource | None = None,
    batch_invariant: bool | None = None,
    block_scales: tuple[Any, Any] | None = None,
    stream: Any = None,
    workspace: Any = None,
    operands: Mapping[str, Any] | None = None,
    **named: Any,
) -> None:
    """Compiles and loads all that this call of `matmul` or `grouped_matmul` would need with `m` rows.

    It launches nothing.
    """
    selector = _selector(schedule, epilogue, out_dtype, precision, batch_invariant)
    named = dispatch.merge_operands(named, operands, block_scales, offsets)
    arguments = dispatch.Arguments(selector, a, b, out, named, stream, workspace)
    with arguments.exchange.borrow() as context:
        problem = arguments.problem()
        artifacts, schedules = [], []
        for each in (_with_rows(problem, rows) for rows in _row_counts(m, problem)):
            if artifact := selector.preloaded_for(each):
                artifacts.append(artifact)
            else:
                schedules.append(selector.schedule_for(each))
        artifacts += [x.artifact for x in prepare_kernels(schedules, max(problem.batch, 1), context.device)]
        for artifact in artifacts:
            for variant in artifact.manifest.variants:
                for launch in variant.launches:
                    context.function(artifact.cubins[launch.module], launch.symbol, launch.shared_bytes)


def _row_counts(m: Any, problem: CallProblem) -> list[int]:
    try:
        counts = (
            [problem.m] if m is None else list(map(operator.index, m if isinstance(m, Iterable) else [m]))
        )
    except TypeError:
        raise UsageError(f"m must be a number of rows or several, such as range(1, 513), not {m!r}") from None
    if any(count < 0 for count in counts):
        raise UsageError(f"m holds {min(counts)}, and a number of rows cannot be negative")
    return counts


def _with_rows(problem: CallProblem, rows: int) -> CallProblem:
    """The strides stay: they decide the layouts, except at one row, where either layout will do."""
    arrays = dict(problem.arrays)
    for name in arrays.keys() & {"a", "out"}:
        shape = arrays[name].shape
        arrays[name] = arrays[name]._replace(shape=(*shape[:-2], rows, shape[-1]))
    return replace(problem, m=rows, arrays=arrays)


class _ByValue:
    """Makes an option a cache key. A dict counts by its contents, and a file by its name and last change."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self._key: object = source if isinstance(source, Schedule) else repr(source)
        if isinstance(source, str | os.PathLike):
            try:
                status = os.stat(source)
                self._key = os.fspath(source), status.st_ino, status.st_mtime_ns, status.st_size
            except (OSError, ValueError):  # a shipped schedule's name, or a fault for the reader to explain
                self._key = os.fspath(source)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByValue) and self._key == other._key


def _selector(
    schedule: ScheduleSource | None, epilogue: Any, out_dtype: Any, precision: Any, batch_invariant: Any
) -> Selector:
    given = None if schedule is None else _ByValue(schedule)
    if isinstance(epilogue, dict):
        epilogue = _ByValue(epilogue)
    if isinstance(out_dtype, dict):
        out_dtype = _ByValue(out_dtype)
    try:
        return _cached_selector(given, epilogue, out_dtype, precision, batch_invariant)
    except TypeError:  # an option that cannot be hashed: read it, for the sake of a clear refusal
        return _cached_selector.__wrapped__(given, epilogue, out_dtype, precision, batch_invariant)


@functools.lru_cache(maxsize=256)
def _cached_selector(
    given: _ByValue | None, epilogue: Any, out_dtype: Any, precision: Any, batch_invariant: Any
) -> Selector:
    epilogue, out_dtype = (x.source if isinstance(x, _ByValue) else x for x in (epilogue, out_dtype))
    options = {"epilogue": epilogue, "precision": precision, "batch_invariant": batch_invariant}
    overrides = {name: value for name, value in options.items() if value is not None}
    template = read_schedule(given.source if given else {}, overrides, needs_types=False)
    out_types = out_dtype if isinstance(out_dtype, Mapping) else {"out": out_dtype}
    return Selector(template, {name: _dtype(x) for name, x in out_types.items() if x is not None})


@functools.lru_cache(maxsize=256)
def _epilogue_selector(epilogue: str) -> Selector:
    """A call whose only option is an epilogue finds its selector sooner here."""
    return _selector(None, epilogue, None, None, None)


def _dtype(dtype: Any) -> str:
    """Reads a type's name, or a type of NumPy, PyTorch, CuPy or JAX."""
    try:
        text = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    except (TypeError, ValueError):
        text = str(dtype)
    try:
        return parse_dtype(text)
    except UsageError as error:
        raise UsageError(f"out_dtype: {error}") from None


_PLAIN = _selector(None, None, None, None, None)

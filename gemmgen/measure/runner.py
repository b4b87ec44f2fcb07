"""A whole run: compile every kernel in parallel, then measure problem after problem in a worker."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gemmgen.errors import UnavailableError, UsageError
from gemmgen.language.schedule import Schedule
from gemmgen.measure import cpu, cublas, intervals, kernels, trial, weights
from gemmgen.measure.compilers import Call, Compilers, build_call
from gemmgen.measure.machine import describe_gpu, limit_seconds
from gemmgen.measure.problem import Candidate, Options, Problem, Row
from gemmgen.runtime import driver
from gemmgen.targets import Gpu
from gemmgen.toolchain.artifact import Artifact
from gemmgen.toolchain.nvrtc import compile_source, nvrtc_version
from gemmgen.toolchain.worker import Worker

START_SECONDS = 120.0  # for the driver and cuBLAS to load

_SLOWDOWN = 200  # besides the timeout, a step may take this many times the problem's limit for each candidate
_REFERENCE_SLOWDOWN = 10  # and this many times the limit in fp64, which most GPUs are slow at


@dataclass(frozen=True)
class Entry:
    """Describes a row to be measured."""

    problem: Problem
    label: str
    kernel: Schedule | Artifact | None = None  # a completed schedule; None with a refusal
    through_matmul: bool = False  # then the schedule is what `matmul` is expected to ask the cache for
    refusal: str = ""  # why the row is not to run


@dataclass(frozen=True)
class Machine:
    gpu: Gpu
    driver: str  # the newest CUDA that it supports
    nvrtc: str
    cublas: str | None  # None if it is missing or not wanted
    numpy: str  # with its BLAS

    @property
    def libraries(self) -> str:
        versions = {"CUDA driver": self.driver, "NVRTC": self.nvrtc, "cuBLAS": self.cublas}
        return ", ".join(f"{name} {version}" for name, version in versions.items() if version)


def describe_machine(with_cublas: bool) -> Machine:
    gpu = describe_gpu()
    arch = gpu.require_arch()
    try:
        version = cublas.version() if with_cublas else None
    except UnavailableError:
        version = None
    cuda, nvrtc = ("{}.{}".format(*each) for each in (driver.driver_version(), nvrtc_version(arch)))
    return Machine(gpu, cuda, nvrtc, version, cpu.describe_numpy())


def run(
    worker: Worker,
    entries: Sequence[Entry],
    gpu: Gpu,
    options: Options,
    timeout: float,
    on_compiled: Callable[[int, int], None] = lambda done, total: None,
) -> Iterator[dict[int, Row]]:
    """Yield the rows of each problem in turn, by their entries' indices. A problem's rows share a race."""
    problems: dict[Problem, dict[int, Candidate]] = {}
    unbuilt = {}
    for index, (entry, result) in enumerate(
        zip(entries, _compile_all(entries, gpu, on_compiled), strict=True)
    ):
        if isinstance(result, Exception):
            unbuilt[index] = Row.of_error(entry.problem, entry.label, result)
        else:
            problems.setdefault(entry.problem, {})[index] = Candidate(entry.label, result)
    yield unbuilt
    for problem, candidates in problems.items():
        rows = measure(worker, problem, candidates, gpu, options, timeout)
        if options.numpy and (timed := [index for index, row in rows.items() if row.timing]):
            baseline = cpu.time_product(problem)
            rows |= {index: replace(rows[index], cpu=baseline) for index in timed}
        yield rows


def measure(
    worker: Worker,
    problem: Problem,
    candidates: dict[int, Candidate],
    gpu: Gpu,
    options: Options,
    timeout: float,
) -> dict[int, Row]:
    """Verifies and races kernels that are compiled already."""
    patience = timeout + options.seconds + _SLOWDOWN * limit_seconds(problem, gpu) * len(candidates)
    patience += _REFERENCE_SLOWDOWN * problem.flops / gpu.rate("fp64")
    return _measure(worker, problem, candidates, options, patience)


def _measure(
    worker: Worker, problem: Problem, candidates: dict[int, Candidate], options: Options, timeout: float
) -> dict[int, Row]:
    """After a hang or a fault, record it for the kernel to blame and measure the others again."""
    rows: dict[int, Row] = {}
    remaining = dict(candidates)
    while remaining:
        steps: list[object] = [trial.SETUP]
        try:
            arguments = problem, list(remaining.values()), options
            measured = worker.call(trial.measure, *arguments, timeout=timeout, on_note=steps.append)
            return rows | dict(zip(remaining, measured, strict=True))
        except UnavailableError:
            raise
        except Exception as error:
            if steps[-1] == trial.CUBLAS:
                alone = _measure(worker, problem, remaining, replace(options, cublas=False), timeout)
                remark = f"no baseline: cuBLAS: {error}"
                return rows | {
                    index: replace(row, message=row.message or remark) for index, row in alone.items()
                }
            if steps[-1] == trial.RACE and len(remaining) > 1:
                # Each had run well alone, and the race does not tell whose turn it was.
                for index, candidate in remaining.items():
                    rows |= _measure(worker, problem, {index: candidate}, options, timeout)
                return rows
            culprits = [list(remaining)[steps[-1]]] if isinstance(steps[-1], int) else list(remaining)
            for index in culprits:
                rows[index] = Row.of_error(problem, remaining.pop(index).label, error)
    return rows


def _compile_all(
    entries: Sequence[Entry], gpu: Gpu, on_compiled: Callable[[int, int], None]
) -> list[Artifact | Exception | None]:
    """Return each entry's artifact or error. Kernels for `matmul` and the verifier go to the cache."""
    problems = {entry.problem for entry in entries if not entry.refusal}
    builds = [build_call(entry.kernel) if isinstance(entry.kernel, Schedule) else None for entry in entries]
    calls = [*dict.fromkeys(filter(None, builds)), *support_calls(problems, gpu)]
    with Compilers(len(calls)) as compilers:
        results = compilers.run(calls, on_compiled)

    def outcome(entry: Entry, call: Call | None) -> Any:
        if entry.refusal:
            return UsageError(entry.refusal)
        return None if entry.through_matmul else results[call] if call else entry.kernel

    return list(map(outcome, entries, builds))


def support_calls(problems: Iterable[Problem], gpu: Gpu) -> list[Call]:
    """List the calls that compile the verifier's kernels for these problems."""
    sources = {kernels.support_source()}
    for problem in problems:
        sources.add(kernels.support_source(problem.is_block_scaled))
        sources.update([weights.quantize_source()] if problem.quantization else [])
        sources.add(intervals.compare_source(problem))
    return [(compile_source, each, gpu.require_arch()) for each in sources]

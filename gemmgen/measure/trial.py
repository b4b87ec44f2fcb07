"""One problem on the GPU: verify every candidate, then race the right ones against cuBLAS."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from gemmgen.api.functions import grouped_matmul, matmul
from gemmgen.api.selection import Selector
from gemmgen.completion import tunings
from gemmgen.errors import DriverError, Error, UnavailableError, UsageError
from gemmgen.language.schedule import Schedule, Types
from gemmgen.language.writer import to_mapping
from gemmgen.manifest.expressions import evaluate
from gemmgen.measure import cublas, timer
from gemmgen.measure.inputs import inputs_for
from gemmgen.measure.kernels import Queue
from gemmgen.measure.machine import describe_gpu, limit_seconds
from gemmgen.measure.operands import GUARD_BYTES, OperandSet
from gemmgen.measure.problem import (
    Baseline,
    BaselineKind,
    Candidate,
    Options,
    Problem,
    Row,
    Timing,
)
from gemmgen.measure.verifier import Verifier
from gemmgen.runtime import dispatch, driver
from gemmgen.runtime.context import Context, on_device
from gemmgen.runtime.device_array import Allocation, DeviceArray
from gemmgen.runtime.kernel import Kernel
from gemmgen.toolchain.worker import note

# Before each step the worker's parent is told whose it is: a candidate's index, or one of these.
SETUP, CUBLAS, RACE = "setup", "cublas", "race"

_FINALISTS = 3
_HEAT_SHARE = 0.25  # of the final race's time, for the one that picks cuBLAS's finalists
_LEAST_HEAT_ROUNDS, _LEAST_ROUNDS = 3, 7
_BYSTANDER_BYTES = 1024
_CHUNK_BYTES = 16  # of the kernel that replicates


@cache
def queue_of(context: Context) -> Queue:
    return Queue(context, describe_gpu())


def measure(problem: Problem, candidates: Sequence[Candidate], options: Options | None = None) -> list[Row]:
    """Returns a row for each candidate, in order. It runs in this process; `runner.run` survives a hang."""
    note(SETUP)
    options = options or Options()
    _check_halves(problem)
    with on_device(options.device) as context, contextlib.ExitStack() as cleanup, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "gemmgen repacks")  # the problem's strides are not the user's doing
        warnings.filterwarnings("ignore", tunings.WARNING)  # the worker's parent has given it
        trial = _Trial(queue_of(context), problem, candidates, options, cleanup)
        trial.verify()
        if trial.options.timed and trial.sound():
            trial.time()
        return trial.rows


def _check_halves(problem: Problem) -> None:
    """A launch would refuse these too, but the reference comes first."""
    multiple, n = problem.signature.n_multiple, problem.shape[1]
    if n % multiple:
        kind = "a gated epilogue with block scales" if problem.is_block_scaled else "a gated epilogue"
        kind += " with a quantized weight" * bool(problem.quantization)
        raise UsageError(f"{kind} needs N to be a multiple of {multiple}, and it is {n}")


def _kernel_of_matmul(problem: Problem, arguments: dict[str, Any]) -> Kernel:
    template = Schedule(Types(acc=problem.dtype.acc), epilogue=problem.epilogue, precision=problem.precision)
    selector = Selector(template, out_types={})
    selector.compiles_ahead = False
    a, b, out, *others = map(arguments.get, ("a", "b", "out", "operands", "block_scales", "offsets"))
    borrowed = dispatch.Arguments(selector, a, b, out, dispatch.merge_operands({}, *others), None, None)
    with borrowed.exchange.borrow():
        return Kernel(selector.artifact_for(borrowed.problem()))


def _options_of_matmul(problem: Problem) -> dict[str, Any]:
    """Returns all that `matmul` cannot read from the arrays."""
    types = problem.dtype
    schedule = {"dtype": {"a": types.a, "b": types.b, "acc": types.acc}} if types.acc == "fp16" else None
    return {"epilogue": problem.epilogue.text, "precision": problem.precision, "schedule": schedule}


class _Trial:
    def __init__(
        self,
        queue: Queue,
        problem: Problem,
        candidates: Sequence[Candidate],
        options: Options,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self.queue, self.problem, self.options, self.cleanup = queue, problem, options, cleanup
        self.kernels = [Kernel(each.artifact) if each.artifact else None for each in candidates]
        self.rows = [
            Row(problem, each.label, "ok", "; ".join(each.artifact.warnings) if each.artifact else "")
            for each in candidates
        ]
        self.workspaces: list[Allocation] = []  # the largest last; graphs may hold the others

        # One allocation. The verifier's operands lie where the timed sets will.
        dense = OperandSet.lay_out(problem, padded=False)
        count = timer.count_sets(problem, queue.gpu) if options.timed else 1
        scratch = _BYSTANDER_BYTES + Verifier.scratch_bytes(problem)
        own = scratch + max(count * dense.size, Verifier.operand_bytes(problem))
        # cuBLAS needs outputs of its own where the problem's is half as wide, or where it has none.
        whole = OperandSet.lay_out(problem.product, padded=False).arrays["out"]
        lacks_room = problem.epilogue.is_gated or "out" not in problem.outputs
        spares = 0
        if lacks_room and options.timed and options.cublas and not (problem.groups or problem.gather):
            spares = min(count, timer.count_copies(whole.size, queue.gpu))
        size = own + spares * whole.size
        if size > (free := driver.free_memory()):
            raise UsageError(f"needs {size / 1e9:,.1f} GB of GPU memory, and {free / 1e9:,.1f} GB are free")
        self.memory = Allocation(size)
        start = self.memory.address
        self.verifier = Verifier(queue, problem, options.seed, start + _BYSTANDER_BYTES, start + scratch)
        self.sets = [dense.moved(start + scratch + index * dense.size) for index in range(count)]
        self.cublas_sets = [each.decoded for each in self.sets]
        for index, each in enumerate(self.cublas_sets if spares else ()):
            out = replace(whole, address=start + own + index % spares * whole.size + GUARD_BYTES)
            self.cublas_sets[index] = OperandSet(problem.product, {**each.arrays, "out": out})

    def sound(self) -> list[int]:
        return [index for index, row in enumerate(self.rows) if row.status == "ok"]

    def verify(self) -> None:
        for inputs in inputs_for(self.problem):
            note(SETUP)
            arguments = self.verifier.prepare(inputs).arguments(self.memory.device)
            for index in self.sound():
                note(index)
                row = self.rows[index]
                try:
                    row = replace(row, schedule=row.schedule or self._schedule(index, arguments))
                    launch = self._launcher(index, arguments)
                    check = self.verifier.check(partial(launch, **arguments))
                except DriverError:
                    raise
                except Error as error:
                    self.rows[index] = Row.of_error(self.problem, row.label, error)
                    continue
                row = replace(row, checks=(*row.checks, check))
                if check.failure:
                    row = replace(row, status="wrong", message=f"on {check.name}: {check.failure}")
                self.rows[index] = row

    def time(self) -> None:
        note(SETUP)
        queue, sets, options = self.queue, self.sets, self.options
        # Caches go by address, so copies serve as well as fresh numbers, and come at memory speed.
        chunks = sets[0].size // _CHUNK_BYTES
        queue.launch_over("replicate", chunks * (len(sets) - 1), sets[0].start, chunks, len(sets))
        queue.wait()
        calls = timer.count_calls(self.problem, queue.gpu, len(sets))
        clock = timer.Timer(queue, calls, self.memory.address if options.interleave else None)
        self.cleanup.callback(clock.close)

        arguments = [each.arguments(self.memory.device) for each in sets]
        graphs = {}
        for index in self.sound():
            note(index)
            launch = self._launcher(index, arguments[0])
            graphs[index] = clock.capture([partial(launch, **each) for each in arguments])

        note(CUBLAS)
        kind: BaselineKind
        rivals, kind, remark = self._enter_cublas(clock) if options.cublas else ([], "plain", "")
        clocks = {}
        if options.sustained:
            timings: dict[int, Timing] = {}
            for whose, graph in (*((CUBLAS, graph) for graph in rivals), *graphs.items()):
                note(whose)
                timings[graph], clocks[graph] = clock.sustain(graph), clock.clock_mhz
        else:
            note(RACE)
            timings = clock.race([*graphs.values(), *rivals], options.seconds, _LEAST_ROUNDS)

        best = min((timings[graph] for graph in rivals), key=lambda timing: timing.seconds, default=None)
        for index, graph in graphs.items():
            self.rows[index] = replace(
                self.rows[index],
                message="; ".join(filter(None, (self.rows[index].message, remark))),
                timing=timings[graph],
                baseline=Baseline(best, timings[rivals[0]], kind) if best else None,
                limit_seconds=limit_seconds(self.problem, queue.gpu) if queue.gpu.has_known_rates else None,
                input_sets=len(sets),
                clock_mhz=clocks.get(graph, clock.clock_mhz),
            )

    def _schedule(self, index: int, arguments: dict[str, Any]) -> dict[str, Any]:
        """Returns the schedule of the variant that runs this problem."""
        schedule = (self.kernels[index] or _kernel_of_matmul(self.problem, arguments)).schedule
        sizes = self.problem.sizes
        chosen = (variant.schedule for variant in schedule.variants if evaluate(variant.condition, sizes))
        return to_mapping(replace(next(chosen, schedule), variants=()))

    def _launcher(self, index: int, arguments: dict[str, Any]) -> Callable[..., object]:
        """Takes the arguments of any set that is laid out like these."""
        kernel, stream = self.kernels[index], self.queue.stream
        if kernel is None:
            function: Callable[..., object] = grouped_matmul if self.problem.groups else matmul
            return partial(function, stream=stream, **_options_of_matmul(self.problem))
        size = kernel.workspace_size(**arguments, stream=stream)
        if not size:
            return partial(kernel, stream=stream)
        # Left to itself a kernel keeps a workspace for each graph for ever, too much for a long sweep.
        if not self.workspaces or self.workspaces[-1].size < size:
            self.workspaces.append(Allocation(size))
        # A new array object has its counters cleared, so none inherits what a faulty kernel left.
        array = DeviceArray(self.workspaces[-1].address, size, "int8", device=self.memory.device)
        return partial(kernel, stream=stream, workspace=array)

    def _enter_cublas(self, clock: timer.Timer) -> tuple[list[int], BaselineKind, str]:
        """Returns its finalists' graphs, the first pick first; the kind of baseline; and any remark."""
        if self.problem.groups:
            return [], "plain", "no baseline: no one product of cuBLAS's does the work of a grouped one"
        if self.problem.gather:
            return [], "plain", "no baseline: cuBLAS cannot gather"
        is_product = self.problem == self.problem.product
        fusion = cublas.find_fusion(self.problem)
        try:
            graphs = []
            if fusion and not is_product:
                with contextlib.suppress(cublas.CublasError):
                    graphs = self._capture_picks(clock, fusion)
            kind: BaselineKind = "product" if is_product else "fused" if graphs else "plain"
            graphs = graphs or self._capture_picks(clock, cublas.Fusion())
        except (cublas.CublasError, UnavailableError) as error:
            return [], "plain", f"no baseline: {cublas.known_gap(self.problem) or error}"
        count = 1 if self.options.sustained else _FINALISTS
        if len(graphs) > count + 1:
            heat = clock.race(graphs, self.options.seconds * _HEAT_SHARE, _LEAST_HEAT_ROUNDS)
            fastest = sorted(graphs, key=lambda graph: heat[graph].seconds)[:count]
            graphs = list(dict.fromkeys([graphs[0], *fastest]))
        return graphs, kind, ""

    def _capture_picks(self, clock: timer.Timer, fusion: cublas.Fusion) -> list[int]:
        product = cublas.Matmul(self.queue.context, self.cublas_sets[0], fusion)
        graphs, refusal = [], "cuBLAS has no algorithm for this problem"
        with contextlib.closing(product):
            for pick in product.picks:
                note(CUBLAS)
                lap = [partial(product.launch, pick, each, self.queue.stream) for each in self.cublas_sets]
                try:
                    graphs.append(clock.capture(lap))
                except cublas.CublasError as error:  # the heuristic may offer one that cannot run
                    refusal = str(error)  # the error itself would keep this frame, and gigabytes, alive
        if not graphs:
            raise cublas.CublasError(refusal)
        return graphs

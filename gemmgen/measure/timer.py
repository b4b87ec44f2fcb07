"""Times kernels by replaying their CUDA graphs in turn."""

import contextlib
import math
import statistics
from collections.abc import Callable, Sequence

from gemmgen.errors import DriverError
from gemmgen.measure.kernels import Queue
from gemmgen.measure.machine import compute_seconds, limit_seconds
from gemmgen.measure.problem import Problem, Timing
from gemmgen.runtime import driver
from gemmgen.targets import Gpu

SUSTAINED_SECONDS = 1.5
MOST_ROUNDS = 100

_GRAPH_SECONDS = 0.5e-3
_LAUNCH_SECONDS = 2e-6  # no product takes less
_ROTATION_BYTES = 200e6
_MEMORY_BOUND_ROTATION_BYTES = 3e9
_MOST_SETS = 200
_MOST_BYTES = 4e9  # outputs included: a large output flushes the cache as well as inputs do
_SPIN_CYCLES = 1_000_000


def count_sets(problem: Problem, gpu: Gpu) -> int:
    """Count the sets of operands to rotate through, so that none is still in L2 when its turn comes."""
    memory_matters = problem.bytes / gpu.bandwidth >= compute_seconds(problem, gpu) / 2
    wanted = _MEMORY_BOUND_ROTATION_BYTES if memory_matters else _ROTATION_BYTES
    arrays = problem.arrays
    inputs = problem.bytes - sum(arrays[name].bytes for name in problem.outputs)
    held = sum(array.bytes for array in arrays.values())  # with the weights of groups that have no row
    held += problem.decoded.arrays["b"].bytes if problem.quantization else 0
    return min(math.ceil(wanted / inputs), count_copies(held, gpu), _MOST_SETS)


def count_copies(size: int, gpu: Gpu) -> int:
    """Count the copies of so many bytes that fill the memory which a rotation may take."""
    return math.ceil(min(_MOST_BYTES, gpu.memory_bytes / 4) / size)


def count_calls(problem: Problem, gpu: Gpu, sets: int) -> int:
    """Count a graph's calls: whole laps of the sets, and enough to fill it even at the hardware's limit."""
    lap = sets * max(limit_seconds(problem, gpu), _LAUNCH_SECONDS)
    return sets * math.ceil(_GRAPH_SECONDS / lap)


class Timer:
    """Times graphs that all hold the same number of calls."""

    def __init__(self, queue: Queue, calls: int, bystander_address: int | None) -> None:
        self._queue, self._calls = queue, calls
        self._bystander_address = bystander_address
        self._replay_seconds: dict[int, float] = {}  # how long one replay of each graph takes
        self._captured: list[int] = []
        self._events: list[int] = []
        self.clock_mhz = 0.0  # at the end of the last race

    def close(self) -> None:
        with contextlib.suppress(DriverError):  # after a fault, which is being reported already
            for graph in self._captured:
                driver.destroy_graph(graph)
            for event in self._events:
                driver.destroy_event(event)

    def capture(self, lap: Sequence[Callable[[], object]]) -> int:
        """Capture and warm up a graph that repeats `lap`, which has one call for each set of operands."""
        stream = self._queue.stream
        self._call(lap[0])  # loads modules and allocates workspaces, which a capture may not
        driver.begin_capture(stream)
        try:
            for index in range(self._calls):
                self._call(lap[index % len(lap)])
        except BaseException:
            with contextlib.suppress(DriverError):
                driver.destroy_graph(driver.end_capture(stream))
            raise
        self._captured.append(driver.end_capture(stream))
        return self.enter(self._captured[-1])

    def enter(self, graph: int) -> int:
        """Warm up a graph for racing. A graph that was captured elsewhere is not destroyed by `close`."""
        # The first replay uploads the graph, so it would overstate the time.
        self._replay_seconds[graph] = self._replay([graph, graph])[1]
        return graph

    def race(self, graphs: Sequence[int], seconds: float, least_rounds: int) -> dict[int, Timing]:
        """Replay the graphs in turn, each round starting one further on, for about that long."""
        rounds = int(seconds / sum(self._replay_seconds[graph] for graph in graphs))
        rounds = min(max(rounds, least_rounds), MOST_ROUNDS)
        order = [
            graphs[(start + turn) % len(graphs)] for start in range(rounds) for turn in range(len(graphs))
        ]
        # An untimed lead keeps the GPU busy until the host is ahead of it.
        times = self._replay([graphs[-1], *order], read_clock=True)[1:]
        samples: dict[int, list[float]] = {graph: [] for graph in graphs}
        for graph, time in zip(order, times, strict=True):
            samples[graph].append(time)
        return {graph: self._summarize(samples[graph]) for graph in graphs}

    def sustain(self, graph: int) -> Timing:
        """Replay one graph alone. Only the second half counts, when the clock has settled."""
        count = max(math.ceil(SUSTAINED_SECONDS / self._replay_seconds[graph]), 4)
        return self._summarize(self._replay([graph] * count, read_clock=True)[count // 2 :])

    def _call(self, call: Callable[[], object]) -> None:
        call()
        if self._bystander_address is not None:
            self._queue.launch("bystander", 1, self._bystander_address)

    def _replay(self, graphs: Sequence[int], read_clock: bool = False) -> list[float]:
        """Return each graph's seconds. All are queued before the first is read, so the GPU never idles."""
        stream, events, count = self._queue.stream, self._events, len(graphs)
        events += [driver.create_event() for _ in range(count + 2 - len(events))]
        driver.record_event(events[0], stream)
        for graph, event in zip(graphs, events[1:], strict=False):
            driver.launch_graph(graph, stream)
            driver.record_event(event, stream)
        if read_clock:
            self._queue.launch("spin", 1, _SPIN_CYCLES, threads=1)
            driver.record_event(events[count + 1], stream)
            self.clock_mhz = _SPIN_CYCLES / driver.elapsed_seconds(events[count], events[count + 1]) / 1e6
        return [driver.elapsed_seconds(events[index], events[index + 1]) for index in range(count)]

    def _summarize(self, samples: Sequence[float]) -> Timing:
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        return Timing(median / self._calls, (high - low) / median, len(samples))

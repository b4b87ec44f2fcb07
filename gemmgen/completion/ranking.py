"""Predicts the times of outlines, each with the stages that lowering gives it.

Lowering every outline would take several times as long as all the rest of a completion. So an outline starts
with an upper bound on its stages. Fewer stages are no faster, so its time is then a lower bound, and only the
outlines that still look best need to be lowered. One is predicted again if its bound was not exact.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from gemmgen.completion.candidates import elaborate, sound_design
from gemmgen.completion.outlines import Outline, Region, outlines, outlines_in
from gemmgen.completion.tabulation import tabulate
from gemmgen.language.schedule import Schedule
from gemmgen.lowering.families import FAMILIES
from gemmgen.model.calibration import calibration_for
from gemmgen.model.counts import count
from gemmgen.model.estimate import estimate
from gemmgen.model.table import KEPT_TABLES, Numbers, Table
from gemmgen.model.workload import Workload
from gemmgen.targets import TARGETS

# The model holds some hundred arrays of outlines by Ms. glibc would return them to the system after each
# prediction, and the next would spend a third of its time on page faults. Freeing a larger block stops that.
np.empty(8 << 20, np.uint8)

_FIRST_BATCH, _LARGEST_BATCH = 4, 64  # outlines that are lowered for one further prediction


def predict(table: Table, workload: Workload, m: Numbers, k: Numbers | None = None) -> Numbers:
    """Returns nanoseconds, with a row for each outline and a column for each M. `k` gives each its own K."""
    times = np.empty((table.rows.size, m.size))
    for name, rows, own_table in _by_family(table):
        own = workload if name == workload.schedule.mma else _in_family(workload, name)
        times[rows] = _predict_family(own_table, own, m, k)
    return times


@lru_cache(maxsize=KEPT_TABLES)
def _by_family(table: Table) -> list[tuple[str, Numbers, Table]]:
    """Lists each family that the table holds, with the numbers of its rows and a table of them."""
    found = ((name, np.flatnonzero(table.family == index)) for index, name in enumerate(FAMILIES))
    return [
        (name, rows, table if rows.size == table.rows.size else table.take(rows))
        for name, rows in found
        if rows.size
    ]


def _in_family(workload: Workload, mma: str) -> Workload:
    return replace(workload, schedule=replace(workload.schedule, mma=mma))


def _spread(row: Numbers, table: Table) -> Numbers:
    """Repeats a row for each outline, in column-major order."""
    return row.T.repeat(table.rows.size, axis=1).T


def _predict_family(table: Table, workload: Workload, m: Numbers, k: Numbers | None) -> Numbers:
    calibration = calibration_for(workload.gpu, TARGETS[str(workload.schedule.arch)])
    if table.rows.size > m.size:  # NumPy's inner loops then run along the longer axis
        m, k = _spread(m, table), None if k is None else _spread(k, table)
    own = workload if k is None else replace(workload, k=k)  # type: ignore[arg-type]
    return estimate(count(table, own, m, calibration.own_rates), calibration.weights).total


@lru_cache(maxsize=KEPT_TABLES)
def _with_stages(table: Table, rows: bytes, stages: bytes) -> Table:
    """Most weights ask for the same rows. They get the same table, for which the model has kept its work."""
    return replace(table.take(np.frombuffer(rows, np.int64)), stages=np.frombuffer(stages)[:, np.newaxis])


class Contenders:
    """Holds a schedule's outlines, and what lowering has said about them so far."""

    def __init__(self, schedule: Schedule, region: Region = (), wide: bool = False) -> None:
        usual = outlines(schedule, wide)
        known = set(usual)
        further = [outline for outline in outlines_in(schedule, region) if outline not in known]
        self._schedule, self.outlines = schedule, (*usual, *further)
        self.bounds = tabulate(schedule, self.outlines)
        self.stages = self.bounds.stages[:, 0].copy()  # an upper bound, until the outline is lowered
        self.is_sound = np.ones(len(self.outlines), bool)  # not known to be illegal or likely to spill
        self._lowered: set[int] = set()

    def table(self, indices: Sequence[int] | Numbers) -> Table:
        rows = np.asarray(indices, np.int64)
        return _with_stages(self.bounds, rows.tobytes(), self.stages[rows].tobytes())

    def lower(self, indices: Iterable[int]) -> None:
        for index in set(indices) - self._lowered:
            self.stages[index] = elaborate(self._schedule, self.outlines[index])[0].stages
            self.is_sound[index] = bool(sound_design(self._schedule, self.outlines[index]))
            self._lowered.add(index)

    def in_order(self, workload: Workload, m: int) -> Iterator[tuple[Outline, float]]:
        """Yields every outline and its nanoseconds, the fastest first. Some may be unsound."""
        size = np.array([[m]], dtype=np.float64)
        bounds = predict(self.bounds, workload, size)[:, 0]
        waiting, step = np.argsort(bounds, kind="stable").tolist(), _FIRST_BATCH
        timed: list[tuple[float, int]] = []
        while waiting:
            batch, waiting, step = waiting[:step], waiting[step:], min(2 * step, _LARGEST_BATCH)
            self.lower(batch)
            for pair in zip(predict(self.table(batch), workload, size)[:, 0].tolist(), batch, strict=True):
                heapq.heappush(timed, pair)
            while timed and (not waiting or timed[0] < (bounds[waiting[0]], waiting[0])):
                time, index = heapq.heappop(timed)
                yield self.outlines[index], time


contenders = lru_cache(maxsize=256)(Contenders)

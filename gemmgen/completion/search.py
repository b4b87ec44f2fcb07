"""Ranks a far wider range of schedules than completion chooses among."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gemmgen.completion.candidates import sound_design
from gemmgen.completion.complete import pose, settled_from, with_design
from gemmgen.completion.outlines import outlines
from gemmgen.completion.ranking import Contenders, predict
from gemmgen.completion.tabulation import tabulate
from gemmgen.language.schedule import DEFAULT_SHAPE, Schedule
from gemmgen.model.table import Numbers, Table
from gemmgen.model.workload import Workload
from gemmgen.targets import Gpu


def ranked(
    schedule: Schedule, *, batch: int = 1, gpu: Gpu | None = None, wide: bool = True
) -> Iterator[tuple[Schedule, float]]:
    """Yields the legal completions for its `shape`, without variants, by rising predicted seconds."""
    sizes = (*(schedule.shape or DEFAULT_SHAPE), batch)
    workload = pose(schedule, sizes, gpu)
    settled = replace(settled_from(workload, schedule), variants=())
    field = Contenders(workload.schedule, workload.region, wide)
    for outline, nanoseconds in field.in_order(workload, sizes[0]):
        if design := sound_design(workload.schedule, outline):
            yield with_design(settled, design), nanoseconds * 1e-9


def pose_completed(completed: Schedule, batch: int, gpu: Gpu | None) -> tuple[Table, Workload, Numbers]:
    """Returns the arguments of `count` and `predict` for one schedule at its `shape`."""
    m, n, k = completed.shape or DEFAULT_SHAPE
    workload = pose(completed, (m, n, k, batch), gpu)
    table = tabulate(workload.schedule, outlines(workload.schedule))
    return table, workload, np.array([[m]], dtype=np.float64)


def predicted_seconds(completed: Schedule, *, batch: int = 1, gpu: Gpu | None = None) -> float:
    """Predicts a schedule's time at its `shape`, with its own stages, warps and raster."""
    return float(predict(*pose_completed(completed, batch, gpu))[0, 0]) * 1e-9

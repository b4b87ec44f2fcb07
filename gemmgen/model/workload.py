"""A problem as the model takes it."""

from dataclasses import dataclass
from functools import cached_property

from gemmgen.language.schedule import Schedule
from gemmgen.lowering.arithmetic import Arithmetic, choose_arithmetic
from gemmgen.lowering.families import FAMILIES
from gemmgen.targets import Gpu

# The share of an H100's SMs that clusters can occupy, indexed by their size.
CLUSTER_REACH = (0, 1, 1, 0.89, 0.91, 0.84, 0.78, 0.8, 0.91)


@dataclass(frozen=True)
class Workload:
    """Holds all of a problem except its M."""

    schedule: Schedule  # with its arch, types, family and precision
    n: int
    k: int
    batch: int  # or groups, all of which M, or K, then counts together
    gpu: Gpu

    @property
    def depth(self) -> float:
        """Each product has so long a K, on average."""
        return self.k / self.batch if self.schedule.cut == "k" else self.k

    @cached_property
    def arithmetic(self) -> Arithmetic:
        return arithmetic_of(self.schedule)


def arithmetic_of(schedule: Schedule, mma: str | None = None) -> Arithmetic:
    family = FAMILIES[mma or str(schedule.mma)]
    return choose_arithmetic(family, schedule.dtype, str(schedule.precision), schedule.epilogue, False)

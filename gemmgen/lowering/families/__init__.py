"""The families of multiply-add instructions: the values of a schedule's `mma`."""

from gemmgen.language.schedule import Schedule
from gemmgen.lowering.families.base import Family
from gemmgen.lowering.families.mma_sync import MmaSync
from gemmgen.lowering.families.simt import Simt
from gemmgen.lowering.families.wgmma import Wgmma
from gemmgen.targets import DEFAULT_ARCH, TARGETS

__all__ = ["FAMILIES", "Family", "family_of", "obstacle_for", "usable_families"]

# The fastest comes first.
FAMILIES: dict[str, Family] = {family.name: family for family in (Wgmma(), MmaSync(), Simt())}


def obstacle_for(family: Family, schedule: Schedule) -> str | None:
    """Says why the family cannot compute the schedule's product on its chip."""
    target, precision = TARGETS[schedule.arch or DEFAULT_ARCH], schedule.precision or "full"
    return family.obstacle(schedule.dtype, precision, target) or family.loading_obstacle(schedule)


def usable_families(schedule: Schedule) -> list[str]:
    return [name for name, family in FAMILIES.items() if not obstacle_for(family, schedule)]


def family_of(schedule: Schedule) -> str:
    """Returns the given `mma`, the one that `thread_tile` implies, or else the fastest that can work."""
    usable = usable_families(schedule)
    return schedule.mma or (Simt.name if schedule.thread_tile or not usable else usable[0])

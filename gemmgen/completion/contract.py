"""Separates what a schedule computes from how it runs."""

import functools
from dataclasses import replace

from gemmgen.completion.complete import settle
from gemmgen.language.fields import FIELDS, VARYING_FIELDS
from gemmgen.language.schedule import Schedule

# These say what a kernel computes, and the tuned ones how it runs.
CONTRACT_FIELDS = tuple(
    name for name in FIELDS if name not in (*VARYING_FIELDS, "name", "arch", "variants", "format")
)
TUNED_FIELDS = tuple(name for name in VARYING_FIELDS if name != "shape")
# These tuned fields limit what a kernel accepts or occupies, so leaving one out is a choice too.
LIMITING_FIELDS = ("alignment", "max_sms")


def untuned(schedule: Schedule) -> Schedule:
    """Leaves every choice of speed to completion, on any chip."""
    free = dict.fromkeys(name for name in TUNED_FIELDS if name not in LIMITING_FIELDS)
    return replace(schedule, arch=None, shape=None, variants=(), **free)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def contract_of(schedule: Schedule) -> Schedule:
    """Returns a value that is equal for all schedules that take the same arrays and compute the same."""
    settled = settle(untuned(schedule))
    return Schedule(**{name: getattr(settled, name) for name in CONTRACT_FIELDS})

"""Describes a product as a row of a suite.

Whatever has no column of its own goes into the column `fields`, so a new field of the schedule language is
recorded without any change here.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from gemmgen.completion.complete import settle
from gemmgen.errors import ScheduleError
from gemmgen.language.fields import FIELDS, Parts
from gemmgen.language.reader import read_schedule
from gemmgen.language.schedule import Schedule
from gemmgen.language.writer import to_mapping

_NOT_RECORDED = ("name", "arch", "format")
_ALWAYS_RECORDED = ("dtype.a", "dtype.b", "layout.a", "layout.b", "layout.out", "epilogue")


class ProductCells(NamedTuple):
    """These cells tell one product from another. The attributes are the columns' names."""

    m: str
    n: str
    k: str
    batch: str
    groups: str
    dtype: str
    a: str
    b: str
    out: str
    epilogue: str
    fields: str


def _flattened(schedule: Schedule) -> Iterator[tuple[str, Any]]:
    """Yields the given fields as overrides, with a key such as `dtype.out` for each part."""
    for name, value in to_mapping(schedule).items():
        form = FIELDS[name].form
        if isinstance(form, Parts):
            parts = value if isinstance(value, dict) else form.expand(value)
            yield from ((f"{name}.{key}", part) for key, part in parts.items())
        elif name not in _NOT_RECORDED:
            yield name, schedule.epilogue.text if name == "epilogue" else value


@functools.lru_cache(maxsize=1024)
def _essential_fields(schedule: Schedule, arch: str) -> dict[str, Any]:
    """Returns the fewest overrides that ask for the same, so that two spellings of a call share a row.

    A field that says how the kernel runs stays even at its default, since the tuner must keep it.
    """

    def settled(fields: dict[str, Any]) -> Schedule | None:
        try:
            return settle(read_schedule({"arch": arch}, fields))
        except ScheduleError:
            return None

    fields = dict(_flattened(schedule))
    meaning = settled(fields)
    for key in list(fields):
        if meaning and key not in _ALWAYS_RECORDED and not FIELDS[key.partition(".")[0]].varies:
            others = {name: value for name, value in fields.items() if name != key}
            fields = others if settled(others) == meaning else fields
    return fields


def describe_product(schedule: Schedule, arch: str, shape: tuple[int, int, int], batch: int) -> ProductCells:
    """`schedule` is the partial one that the call asks for. The batch of a grouped one counts its groups."""
    fields = dict(_essential_fields(schedule, arch))
    dtype, b_dtype, a, b, out, epilogue = map(fields.pop, _ALWAYS_RECORDED)
    if b_dtype != dtype:
        fields = {"dtype.b": b_dtype, **fields}
    if fields.get("grouped") is True:  # which the column `groups` implies
        del fields["grouped"]
    if epilogue.startswith("-"):  # a spreadsheet would take it for a formula
        epilogue = f"({epilogue})"
    counts = ("1", str(batch)) if schedule.grouped else (str(batch), "")
    others = yaml.safe_dump(fields, default_flow_style=True, sort_keys=False, width=float("inf")).strip()
    m, n, k = map(str, shape)
    return ProductCells(m, n, k, *counts, dtype, a, b, out, epilogue, others if fields else "")

"""The winners that `gemmgen tune` saved for a GPU, and which of them a problem gets."""

import contextlib
import json
import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from gemmgen.completion.complete import complete, settle
from gemmgen.completion.contract import CONTRACT_FIELDS, LIMITING_FIELDS, TUNED_FIELDS
from gemmgen.errors import ScheduleError, UsageError
from gemmgen.language.fields import FIELDS
from gemmgen.language.reader import read_schedule
from gemmgen.language.schedule import Schedule
from gemmgen.resources import gpu_files, holding_lock, publish
from gemmgen.targets import Gpu

FORMAT = 1
WARNING = "passing over saved tunings"
# A tuning serves only the schedules that agree with it in these fields. An index's type hardly changes a
# kernel's speed, and `fixed_fields` sees to batch invariance.
_MATCHED = (
    *(name for name in CONTRACT_FIELDS if name not in ("index_dtype", "batch_invariant")),
    *("arch", "backend", *LIMITING_FIELDS),
)
_MOST_BYTES = 64 << 20


class NewerFormatError(UsageError):
    """The file is probably sound, and belongs to a later gemmgen."""


@dataclass(frozen=True, eq=False)
class Tuning:
    m: int
    n: int
    k: int
    batch: int
    least_m: int  # it serves every M from here to `m`
    schedule: dict[str, Any]  # completed, in the file's form. Read only when a problem has these sizes
    fixed: list[str]  # the fields that the search was not free to choose
    is_general: bool  # False: they made it slower than the model's free choice

    def identity(self) -> str:
        """A later tuning replaces an earlier one that has the same identity."""
        names = (*_MATCHED, *self.fixed)
        values = {name: self.schedule.get(name) for name in names}
        return json.dumps([self.m, self.n, self.k, self.batch, values], sort_keys=True)

    def describe_weight(self) -> str:
        """Describes the whole problem except its M."""

        def text(name: str) -> str:
            value = self.schedule.get(name)
            if isinstance(value, dict) and name == "epilogue":
                return "; ".join(f"{output}: {formula}" for output, formula in value.items())
            return "/".join(map(str, value.values())) if isinstance(value, dict) else str(value)

        count = f"{self.batch} groups" if "grouped" in self.schedule else f"batch {self.batch}"
        sizes = [f"N = {self.n}", f"K = {self.k}", *[count] * (self.batch > 1)]
        words = {
            "scaling": "block-scaled",
            "grouped": "grouped along K" if text("grouped") == "k" else "grouped",
            "gather": f"{text('gather')} gathered",
            "group_size": f"groups of {text('group_size')}",
            "zero_points": "zero points",
        }
        kinds = [word for name, word in words.items() if name in self.schedule]
        fixed = [f"fixed {' '.join(self.fixed)}"] if self.fixed else []
        return ", ".join([*sizes, *map(text, ("dtype", "precision", "layout", "epilogue")), *kinds, *fixed])


def fixed_fields(schedule: Schedule) -> list[str]:
    given = [name for name in TUNED_FIELDS if getattr(schedule, name) is not None]
    return [name for name in given if name not in _MATCHED] + ["batch_invariant"] * bool(
        schedule.batch_invariant
    )


def tunings_paths(gpu: str) -> tuple[Path, ...]:
    """All these files are read, and the first is written."""
    return gpu_files("tunings", gpu)


def read_tunings(path: Path) -> list[Tuning]:
    """Returns the newest first. Bad contents raise UsageError, and an unreadable file raises OSError."""
    try:
        with path.open("rb") as file:
            content = json.loads(file.read(_MOST_BYTES))
        if (version := content["format"]) > FORMAT:
            raise NewerFormatError(f"{path} has format {version}, and this gemmgen reads {FORMAT}")
        return [_read_tuning(each) for each in content["tunings"]]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except NewerFormatError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged ({type(error).__name__}: {error})") from error


def _read_tuning(record: dict[str, Any]) -> Tuning:
    tuning = Tuning(**{field.name: record[field.name] for field in fields(Tuning)})
    sizes = tuning.m, tuning.n, tuning.k, tuning.batch, tuning.least_m
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError("a size is not a positive whole number")
    if not isinstance(tuning.schedule, dict) or not set(tuning.fixed) <= FIELDS.keys():
        raise ValueError("a schedule is not a mapping of fields")
    return tuning


def save_tunings(gpu: str, tunings: Sequence[Tuning]) -> Path:
    """Adds to the GPU's file. A damaged file is first moved aside, and one of a newer format raises.

    Any tunings in the cache are copied too, so that deleting the cache no longer loses them.
    """
    path, *former_paths = tunings_paths(gpu)
    path.parent.mkdir(parents=True, exist_ok=True)
    # The lock is a second file, since publishing replaces the path's own.
    with path.with_suffix(".lock").open("a") as lock, holding_lock(lock.fileno()):
        try:
            earlier = read_tunings(path)
        except NewerFormatError:
            raise
        except UsageError as error:
            aside = path.rename(path.with_suffix(f".damaged-{os.urandom(4).hex()}"))
            warnings.warn(f"{error}; it is kept as {aside.name}", stacklevel=1)
            earlier = []
        kept = _merged(tunings, earlier)
        for former in former_paths:
            with contextlib.suppress(UsageError, OSError):  # whoever reads it next gives the warning
                kept = _merged(kept, read_tunings(former))
        content = {"format": FORMAT, "gpu": gpu, "tunings": list(map(asdict, kept))}
        publish(path, json.dumps(content, indent=1).encode() + b"\n")
    _by_weight.cache_clear()
    return path


def _merged(newer: Sequence[Tuning], older: Sequence[Tuning]) -> list[Tuning]:
    replaced = {tuning.identity() for tuning in newer}
    return [*newer, *(each for each in older if each.identity() not in replaced)]


@cache
def _by_weight(paths: tuple[Path, ...]) -> dict[tuple[int, int, int], list[Tuning]]:
    """Indexes the tunings by N, K and batch. A process reads each file once."""
    tunings: list[Tuning] = []
    for path in paths:
        try:
            tunings = _merged(tunings, read_tunings(path))
        except (UsageError, OSError) as error:
            warnings.warn(f"{WARNING}: {error}", stacklevel=1)
    index: dict[tuple[int, int, int], list[Tuning]] = {}
    for tuning in tunings:
        index.setdefault((tuning.n, tuning.k, tuning.batch), []).append(tuning)
    return index


@cache
def _schedule_of(tuning: Tuning) -> Schedule | None:
    try:
        return complete(read_schedule(tuning.schedule, {"variants": None}))
    except ScheduleError as error:
        size = f"{tuning.m}x{tuning.n}x{tuning.k}"
        warnings.warn(f"{WARNING} for {size}: {error.faults[0]}; tune it again", stacklevel=1)
        return None


def _suits(tuning: Tuning, tuned: Schedule, asked: Schedule) -> bool:
    settled, given = settle(asked), fixed_fields(asked)
    # Families round differently, and the other Ms get the default one.
    same = (*_MATCHED, *given, *("mma",) * bool(asked.batch_invariant))
    is_wanted = tuning.is_general or set(tuning.fixed) <= set(given)
    return is_wanted and all(getattr(tuned, name) == getattr(settled, name) for name in same)


def covering_tunings(gpu: Gpu, shape: tuple[int, int, int], batch: int) -> list[Tuning]:
    m, n, k = shape
    saved = _by_weight(tunings_paths(gpu.name)).get((n, k, batch), ())
    return [each for each in saved if each.least_m <= m <= each.m]


def with_saved_tuning(schedule: Schedule, batch: int, gpu: Gpu) -> Schedule:
    """Takes the omitted fields from a saved result for the `shape`, if one agrees with the given fields."""
    if not (gpu.is_present and schedule.shape) or schedule.variants:
        return schedule
    covering = covering_tunings(gpu, schedule.shape, batch)
    for tuning in sorted(covering, key=lambda each: (each.m, len(each.fixed))):
        if (tuned := _schedule_of(tuning)) and _suits(tuning, tuned, schedule):
            return replace(schedule, **{name: getattr(tuned, name) for name in TUNED_FIELDS})
    return schedule

"""Compares a run with an earlier report, to find the rows that became slower."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gemmgen.errors import UsageError
from gemmgen.measure import report
from gemmgen.measure.problem import Options, Row, Timing, noise_of
from gemmgen.measure.runner import Entry, Machine

Record = Mapping[str, Any]  # a row as a report holds it
Verdict = Literal["same", "faster", "SLOWER", "BROKEN", "new", "not run"]

# What separate runs differ by, though nothing has changed. No spread within one run shows it.
THRESHOLDS = {"ratio": 0.03, "time": 0.10}

_SIZES = ("m", "n", "k", "batch")
_WORDS = ("dtype", "b_dtype", "acc_dtype", "out_dtype", "precision", "a", "b", "out", "epilogue", "target")
_OPTIONAL = {"groups": int, "groups_along": str, "gather": str, "scaling": str}  # null or absent in most rows
_METHODS = ("sustained", "interleave")
_MOST_BYTES = 256 << 20


@dataclass(frozen=True)
class Change:
    verdict: Verdict
    old: Record | None
    new: Record | None
    basis: str = ""  # a key of THRESHOLDS
    slowdown: float | None = None  # 0.05 is 5% more time
    allowed: float | None = None

    @property
    def is_regression(self) -> bool:
        return self.verdict in ("SLOWER", "BROKEN")


@dataclass(frozen=True)
class OldReport:
    path: Path
    is_complete: bool
    gpu: tuple[str, int]  # its name and SM count
    cublas: str | None
    method: dict[str, bool]
    rows: dict[tuple[object, ...], Record]  # those that were timed

    def check_method(self, options: Options) -> None:
        for name, was_used in self.method.items():
            if was_used != getattr(options, name):
                how = "with" if was_used else "without"
                raise UsageError(f"--compare {self.path}: it was measured {how} --{name}; do the same")

    def check_run(self, machine: Machine, entries: Iterable[Entry]) -> None:
        """Refuses, before anything is measured, a run that could only pass."""
        if self.gpu != (present := (machine.gpu.name, machine.gpu.sm_count)):
            then, now = ("{} with {} SMs".format(*each) for each in (self.gpu, present))
            raise UsageError(f"--compare {self.path}: it is from another GPU, {then}, and this is {now}")
        if not any(_key(report.record(Row(x.problem, x.label, "ok"))) in self.rows for x in entries):
            raise UsageError(
                f"--compare {self.path}: it timed none of these rows; give the same targets and problems"
            )

    def compare(self, rows: Sequence[Row], machine: Machine, threshold: float | None) -> list[Change]:
        """Return a change for each row that either run timed."""
        records = list(map(report.record, rows))
        changes = []
        for new in records:
            if old := self.rows.get(_key(new)):
                changes.append(_change(old, new, self.cublas == machine.cublas, threshold))
            elif new["us"]:
                changes.append(Change("new", None, new))
        ran = set(map(_key, records))
        return changes + [Change("not run", old, None) for key, old in self.rows.items() if key not in ran]


def read_report(path: Path) -> OldReport:
    try:
        with path.open("rb") as file:
            content = json.loads(file.read(_MOST_BYTES))
        if (version := content["format"]) == report.FORMAT:
            gpu = content["machine"]["gpu"]
            return OldReport(
                path,
                bool(content["complete"]),
                (gpu["name"], gpu["sm_count"]),
                content["machine"]["cublas"],
                {name: bool(content["method"][name]) for name in _METHODS},
                {_key(row): _checked(row) for row in content["rows"] if row["us"] is not None},
            )
        cause = f"it has format {version!r}, and this gemmgen reads {report.FORMAT}"
    except OSError as error:
        cause = str(error.strerror)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        cause = f"it is damaged, or not from `bench --json` ({type(error).__name__}: {error})"
    raise UsageError(f"--compare {path}: {cause}")


def _key(record: Record) -> tuple[object, ...]:
    """Return what identifies a row across runs. Its name and suite are only labels, and are left out."""
    return *(record[name] for name in (*_SIZES, *_WORDS)), *map(record.get, _OPTIONAL)


def _checked(record: Record) -> Record:
    kinds: dict[str, type] = {**dict.fromkeys(_SIZES, int), **dict.fromkeys(_WORDS, str)}
    kinds |= {name: kind for name, kind in _OPTIONAL.items() if record.get(name) is not None}
    if not all(isinstance(record[name], kind) for name, kind in kinds.items()):
        raise ValueError("a row does not name a problem")
    for timing in _timings(record, record["baseline"] is not None):
        if not (0 < timing.seconds < math.inf and 0 <= timing.spread < math.inf and timing.samples >= 1):
            raise ValueError("a row has an impossible time")
    return record


def _timings(record: Record, with_cublas: bool) -> list[Timing]:
    """Return gemmgen's timing and, if asked, cuBLAS's. They share a count, as both ran the same rounds."""
    sides = [("us", "spread"), ("cublas_best_us", "cublas_best_spread")][: 1 + with_cublas]
    return [Timing(record[us] * 1e-6, float(record[spread]), int(record["samples"])) for us, spread in sides]


def _change(old: Record, new: Record, is_same_cublas: bool, threshold: float | None) -> Change:
    if new["us"] is None:
        return Change("BROKEN", old, new)
    by_ratio = is_same_cublas and old["baseline"] is not None and old["baseline"] == new["baseline"]
    basis = "ratio" if by_ratio else "time"
    growth = new["us"] / old["us"] * (old["cublas_best_us"] / new["cublas_best_us"] if by_ratio else 1)
    allowed = THRESHOLDS[basis] if threshold is None else threshold
    allowed += noise_of(*_timings(old, by_ratio), *_timings(new, by_ratio))
    verdict: Verdict = "SLOWER" if growth > 1 + allowed else "faster" if 1 / growth > 1 + allowed else "same"
    return Change(verdict, old, new, basis, growth - 1, allowed)

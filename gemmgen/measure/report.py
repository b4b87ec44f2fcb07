"""Rows as JSON and CSV."""

import csv
import io
import json
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from gemmgen.lowering.families import FAMILIES
from gemmgen.measure import cublas, timer
from gemmgen.measure.problem import Options, Row
from gemmgen.measure.runner import Machine

FORMAT = 1
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Summary:
    """Sums up one target's ratios to cuBLAS, over the rows that have a ratio."""

    target: str
    suite: str | None  # None: all of the target's rows
    dtype: str | None  # with the precision; None: all types
    rows: int
    geometric_mean: float
    worst: float
    worst_problem: str
    first_pick_geometric_mean: float
    first_pick_worst: float


def summarize(rows: Sequence[Row]) -> list[Summary]:
    """Summarize each target, preceded by its suites and each suite's types where there are several."""
    summaries = []
    for target, own in _grouped([row for row in rows if row.baseline], lambda row: row.label).items():
        suites = _grouped(own, lambda row: row.problem.suite)
        for suite, members in suites.items():
            if len(types := _grouped(members, lambda row: row.problem.arithmetic)) > 1:
                summaries += [_summarize(target, suite, dtype, each) for dtype, each in types.items()]
            if suite and len(suites) > 1:
                summaries.append(_summarize(target, suite, None, members))
        summaries.append(_summarize(target, None, None, own))
    return summaries


def _grouped(rows: Sequence[Row], key: Callable[[Row], str]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def _summarize(target: str, suite: str | None, dtype: str | None, rows: list[Row]) -> Summary:
    ratios = [row.ratio for row in rows if row.ratio]
    firsts = [row.first_ratio for row in rows if row.first_ratio]
    worst = rows[ratios.index(min(ratios))].problem.size
    mean = statistics.geometric_mean
    return Summary(
        target, suite, dtype, len(rows), mean(ratios), min(ratios), worst, mean(firsts), min(firsts)
    )


def describe_schedule(schedule: Mapping[str, Any] | None) -> str:
    """Describe how a kernel runs in a few words, such as its tile, stages and scheduler."""
    if not schedule:
        return ""
    words = [
        not FAMILIES[schedule["mma"]].is_asynchronous and schedule["mma"],
        "x".join(map(str, schedule["tile"])),
        "thread_tile" in schedule and "x".join(map(str, schedule["thread_tile"])) + " a thread",
        f"{schedule['stages']} stage" + "s" * (schedule["stages"] > 1),
        schedule.get("warp_specialization", "none") != "none" and schedule["warp_specialization"],
        "load_bytes" in schedule and "loads of {} and {} B".format(*schedule["load_bytes"]),
        schedule["scheduler"] + (f" {schedule['split_k']}" if schedule.get("split_k", 1) > 1 else ""),
        math.prod(schedule.get("cluster", ())) > 1 and "cluster " + "x".join(map(str, schedule["cluster"])),
        schedule.get("swap_ab") and "swap_ab",
    ]
    return ", ".join(word for word in words if word)


def describe_method(options: Options) -> str:
    turns = (
        f"each side alone for {timer.SUSTAINED_SECONDS} s"
        if options.sustained
        else f"replayed in turn for up to {timer.MOST_ROUNDS} rounds or {options.seconds:g} s"
    )
    between = ", a small kernel between launches" if options.interleave else ""
    return f"medians of CUDA graphs over rotating inputs{between}, {turns}"


def record(row: Row) -> dict[str, Any]:
    """Flatten a row into a report's columns. A figure that was not measured is None."""
    problem, timing, baseline, cpu = row.problem, row.timing, row.baseline, row.cpu
    return {
        "suite": problem.suite,
        "name": problem.name,
        **dict(zip("mnk", problem.shape, strict=True)),
        "batch": problem.batch,
        "groups": problem.groups,
        "groups_along": "k" if problem.cuts_k else None,
        "gather": problem.gather,
        "dtype": problem.dtype.a,
        "b_dtype": problem.dtype.b,
        "acc_dtype": problem.dtype.acc,
        "out_dtype": problem.out_dtype,
        "precision": problem.precision,
        "scaling": "block" if problem.is_block_scaled else problem.quantization and str(problem.quantization),
        **asdict(problem.layout),
        "epilogue": problem.epilogue.text,
        "target": row.label,
        "status": row.status,
        "us": timing and timing.seconds * 1e6,
        "spread": timing and timing.spread,
        "samples": timing and timing.samples,
        "tflops": timing and problem.flops / timing.seconds / 1e12,
        "gb_per_s": timing and problem.bytes / timing.seconds / 1e9,
        "share_of_limit": timing and row.limit_seconds and row.limit_seconds / timing.seconds,
        "baseline": baseline and baseline.kind,
        "cublas_best_us": baseline and baseline.best.seconds * 1e6,
        "cublas_best_spread": baseline and baseline.best.spread,
        "cublas_first_us": baseline and baseline.first.seconds * 1e6,
        "ratio": row.ratio,
        "ratio_to_first": row.first_ratio,
        "numpy_us": cpu and cpu.seconds * 1e6,
        "numpy_dtype": cpu and cpu.dtype,
        "numpy_timed": cpu and cpu.timed,
        "ratio_to_numpy": cpu and timing and cpu.seconds / timing.seconds,
        "input_sets": row.input_sets,
        "clock_mhz": row.clock_mhz,
        "message": row.message,
    }


def to_json(rows: Sequence[Row], machine: Machine, options: Options, is_complete: bool) -> str:
    def finite(fields: dict[str, Any]) -> dict[str, Any]:
        """JSON has no NaN or infinity."""
        return {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in fields.items()
        }

    method = {"description": describe_method(options), **asdict(options)}
    hidden = ("flops", "is_present", "has_known_rates")
    gpu = {name: value for name, value in asdict(machine.gpu).items() if name not in hidden}
    libraries = {"nvrtc": machine.nvrtc, "cublas": machine.cublas, "numpy": machine.numpy}
    report = {
        "format": FORMAT,
        "complete": is_complete,
        "machine": {"gpu": {**gpu, "driver": machine.driver}, **libraries},
        "method": {**method, "cublas_picks": cublas.PICKS, "cublas_workspace_bytes": cublas.WORKSPACE_BYTES},
        "summary": [asdict(summary) for summary in summarize(rows)],
        "rows": [
            {
                **record(row),
                "schedule": row.schedule,
                "checks": [finite(asdict(check)) for check in row.checks],
            }
            for row in rows
        ],
    }
    return json.dumps(report, indent=1, allow_nan=False) + "\n"


def to_csv(rows: Sequence[Row], machine: Machine, options: Options) -> str:
    """Every line carries the conditions, so that files can be joined."""
    conditions = {
        "gpu": machine.gpu.name,
        "driver": machine.driver,
        "nvrtc": machine.nvrtc,
        "cublas": machine.cublas,
        "numpy": machine.numpy if options.numpy else None,
        "seed": options.seed,
        "method": describe_method(options),
        "format": FORMAT,
    }
    records = [{**record(row), "schedule": describe_schedule(row.schedule), **conditions} for row in rows]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(records[:1])
    writer.writerows(map(_cell, each.values()) for each in records)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value

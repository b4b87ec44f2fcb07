"""Rows as tables for a terminal."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gemmgen.measure import report
from gemmgen.measure.compare import Change, Record
from gemmgen.measure.problem import Check, Options, Problem, Row, describe_size
from gemmgen.measure.runner import Machine

_WIDTH = 1000  # a line may wrap on the screen, but no number is ever cut short
_STYLES = {"wrong": "bold red", "failed": "bold red", "refused": "dim"}
_TIMES = {
    "us": ("us", ",.1f"),
    "spread": ("spread", ".1%"),
    "TFLOP/s": ("tflops", ",.1f"),
    "GB/s": ("gb_per_s", ",.0f"),
    "of limit": ("share_of_limit", ".0%"),
    "speedup": ("speedup", ",.2f"),
    "cuBLAS us": ("cublas_best_us", ",.1f"),
    "ratio": ("ratio", ".3f"),
    "to first": ("ratio_to_first", ".3f"),
    "NumPy us": ("numpy_us", ",.1f"),
    "to NumPy": ("ratio_to_numpy", ",.1f"),
}
_ERRORS = ("abs error", "rel error", "worst error", "its bound")
_RATIOS = ("rows", "geometric mean", "worst", "to first: mean", "to first: worst")
_CHANGES = ("old us", "new us", "old ratio", "new ratio", "change", "allowed")
_BASELINES = {  # by kind, and by the scales that the problem has
    ("fused", None): "cuBLASLt fuses the same epilogue.",
    ("plain", None): "* cuBLASLt cannot fuse this epilogue, so its time is that of the plain product.",
    (
        "plain",
        "block",
    ): "* Beside block scales, cuBLASLt's time is that of the plain FP8 product, which has none.",
    (
        "plain",
        "weight",
    ): "* Beside a quantized weight, cuBLASLt's time is the plain product's with 16-bit weights.",
}


def print_rows(rows: Sequence[Row], machine: Machine, options: Options) -> None:
    console = Console(width=_WIDTH, markup=False, emoji=False, highlight=False)
    gpu, libraries = machine.gpu, machine.libraries
    console.print(
        f"{gpu.name}, {gpu.sm_count} SMs, {gpu.bandwidth / 1e12:.2f} TB/s; {libraries}; seed {options.seed}"
    )
    if clocks := [row.clock_mhz for row in rows if row.clock_mhz]:
        method = report.describe_method(options)
        console.print(f"{method[0].upper()}{method[1:]}; SM clock {min(clocks):.0f} to {max(clocks):.0f} MHz")

    # What all the rows have in common is said once.
    names = [_name(row) for row in rows]
    shared = {
        key: value
        for key, value in names[0].items()
        if key != "MxNxK" and all(each[key] == value for each in names)
    }
    console.print("; ".join(f"{key} {value}" for key, value in shared.items() if value))
    notes = list(dict.fromkeys(row.message for row in rows if row.message))
    lines = []
    for row, name, speedup in zip(rows, names, _speedups(rows), strict=True):
        mark = f"[{notes.index(row.message) + 1}]" if row.message else ""
        status = "" if options.timed and row.status == "ok" else row.status
        cells = {key: value for key, value in name.items() if key not in shared}
        cells |= _times(row, speedup) if options.timed else _errors(row.checks)
        lines.append(
            cells | {"result": f"{status} {mark}".strip(), "schedule": report.describe_schedule(row.schedule)}
        )
    legend = _shorten(lines) if console.is_terminal and _width(lines) > Console().width else []
    _print_table(console, lines, [_STYLES.get(row.status) for row in rows])

    for text in legend:
        console.print(text)
    for kind, text in _BASELINES.items():
        if any(row.baseline and (row.baseline.kind, _scales(row.problem)) == kind for row in rows):
            console.print(text)
    for text in _describe_cpu(rows, machine):
        console.print(text)
    for number, text in enumerate(notes, 1):
        console.print(f"[{number}] {text}", soft_wrap=True)
    _print_summary(console, rows)


def _width(lines: list[dict[str, str]]) -> int:
    widths = {title: max(len(line[title]) for line in lines) for title in lines[0]}
    return sum(max(width, len(title)) + 2 for title, width in widths.items() if width)


def _shorten(lines: list[dict[str, str]]) -> list[str]:
    """Fit a narrow screen by dropping the names and numbering the schedules. Return the legend."""
    schedules = list(dict.fromkeys(line["schedule"] for line in lines if line["schedule"]))
    for line in lines:
        line.update(
            suite="", name="", schedule=line["schedule"] and f"s{schedules.index(line['schedule']) + 1}"
        )
    return [f"s{number}: {text}" for number, text in enumerate(schedules, 1)]


def _name(row: Row) -> dict[str, str]:
    problem, layout = row.problem, row.problem.layout
    return {
        "suite": problem.suite,
        "name": problem.name,
        "MxNxK": problem.size,
        "dtype": problem.arithmetic
        + (f" to {problem.out_dtype}" if problem.out_dtype != problem.dtype.a else ""),
        "layout": f"{layout.a}/{layout.b}" + ("/col" if layout.out == "col" else ""),
        "epilogue": "" if problem.epilogue.text == "acc" else problem.epilogue.text,
        "target": row.label,
    }


def _speedups(rows: Sequence[Row]) -> list[float | None]:
    """Return each row's speedup over the first row timed on its problem, where there are several."""
    times: dict[Problem, list[float]] = {}
    for row in rows:
        if row.timing:
            times.setdefault(row.problem, []).append(row.timing.seconds)
    return [
        times[row.problem][0] / row.timing.seconds if row.timing and len(times[row.problem]) > 1 else None
        for row in rows
    ]


def _describe_cpu(rows: Sequence[Row], machine: Machine) -> list[str]:
    timed = {row.problem.size: row.cpu.timed for row in rows if row.cpu}
    types = " and ".join(sorted({row.cpu.dtype for row in rows if row.cpu}))
    lines = [f"NumPy {machine.numpy}: the plain product in {types}, by the wall clock."] if timed else []
    return lines + [
        f"~ {size} is scaled up from the time of {part}." for size, part in timed.items() if part != size
    ]


def _times(row: Row, speedup: float | None) -> dict[str, str]:
    record = {**report.record(row), "speedup": speedup}
    cells = {
        title: "" if record[key] is None else format(record[key], style)
        for title, (key, style) in _TIMES.items()
    }
    if record["baseline"] == "plain":
        cells["cuBLAS us"] = "*" + cells["cuBLAS us"]
    if row.cpu and row.cpu.timed != row.problem.size:
        cells["NumPy us"] = "~" + cells["NumPy us"]
    return cells


def _scales(problem: Problem) -> str | None:
    return "block" if problem.is_block_scaled else "weight" if problem.quantization else None


def _errors(checks: Sequence[Check]) -> dict[str, str]:
    """Format the errors of the last check, which is the one on real numbers or the one that failed."""
    if not checks:
        return dict.fromkeys(_ERRORS, "")
    check = checks[-1]
    values = check.absolute_error, check.relative_error, check.worst_error, check.worst_bound
    return {title: f"{value:.2e}" for title, value in zip(_ERRORS, values, strict=True)}


def _print_summary(console: Console, rows: Sequence[Row]) -> None:
    summaries = report.summarize(rows)
    lines = []
    for each in summaries:
        ratios = each.geometric_mean, each.worst, each.first_pick_geometric_mean, each.first_pick_worst
        numbers = dict(zip(_RATIOS, (str(each.rows), *(f"{ratio:.3f}" for ratio in ratios)), strict=True))
        suite = "all" if each.suite is None and any(other.suite for other in summaries) else each.suite
        dtype = each.dtype or ("all" if any(other.dtype for other in summaries) else "")
        names = {"target": each.target, "suite": suite or "", "dtype": dtype}
        lines.append({**names, **numbers, "worst at": each.worst_problem})
    if any(each.rows > 1 for each in summaries):
        _print_table(console, lines, [None] * len(lines))


def print_changes(changes: Sequence[Change], old: Path, stderr: bool) -> None:
    console = Console(width=_WIDTH, markup=False, emoji=False, highlight=False, stderr=stderr)
    names = [_name_record(change.new or change.old or {}) for change in changes]
    shown = [key for key in names[0] if key == "MxNxK" or len({name[key] for name in names}) > 1]
    lines = [
        {key: name[key] for key in shown} | _describe_change(change)
        for name, change in zip(names, changes, strict=True)
    ]
    _print_table(console, lines, ["bold red" if change.is_regression else None for change in changes])
    if any(change.basis == "time" for change in changes):
        console.print("By time: the two runs share no cuBLAS baseline for that row, so more is allowed.")
    counts = Counter(change.verdict.lower() for change in changes)
    console.print(f"Against {old}: " + ", ".join(f"{count} {verdict}" for verdict, count in counts.items()))


def _name_record(record: Record) -> dict[str, str]:
    inputs = "/".join(dict.fromkeys((record["dtype"], record["b_dtype"])))
    return {
        "MxNxK": describe_size(
            (record["m"], record["n"], record["k"]),
            record["batch"],
            *map(record.get, ("groups", "groups_along", "gather")),
        ),
        "dtype": f"{inputs}{' block-scaled' * (record.get('scaling') == 'block')} to {record['out_dtype']}",
        "acc": record["acc_dtype"],
        "layout": "{a}/{b}/{out}".format_map(record),
        **{key: record[key] for key in ("precision", "epilogue", "target")},
    }


def _describe_change(change: Change) -> dict[str, str]:
    sides = change.old or {}, change.new or {}
    times = [f"{side['us']:,.1f}" if side.get("us") else "" for side in sides]
    ratios = [f"{side['cublas_best_us'] / side['us']:.3f}" if side.get("baseline") else "" for side in sides]
    shares = [f"{change.slowdown:+.1%}", f"{change.allowed:.1%}"] if change.basis else ["", ""]
    cells = dict(zip(_CHANGES, (*times, *ratios, *shares), strict=True))
    return cells | {"by": change.basis, "verdict": change.verdict}


def _print_table(console: Console, lines: list[dict[str, str]], styles: Sequence[str | None]) -> None:
    titles = [title for title in lines[0] if any(line[title] for line in lines)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for title in titles:
        table.add_column(
            title, justify="right" if title in (*_TIMES, *_ERRORS, *_RATIOS, *_CHANGES) else "left"
        )
    for line, style in zip(lines, styles, strict=True):
        table.add_row(*(Text(line[title]) for title in titles), style=style)
    console.print()
    console.print(table)

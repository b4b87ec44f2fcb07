"""Lists of problems: the shipped suites, and CSV files as people and spreadsheets write them."""

import codecs
import difflib
import functools
import os
import re
import unicodedata
import warnings
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gemmgen.errors import Fault, ScheduleError, UsageError, capped
from gemmgen.language import document
from gemmgen.language.epilogue import parse_epilogue
from gemmgen.language.fields import FIELDS, Parts, find_field, parse_precision
from gemmgen.language.messages import abridged, listed, show, suggestion
from gemmgen.language.numerics import type_objections
from gemmgen.language.reader import read_schedule
from gemmgen.language.schedule import Schedule
from gemmgen.language.thousands import find_split_number
from gemmgen.language.values import MAX_SIZE, Count, fold, parse_dtype
from gemmgen.measure.profilers import ProfilerRow, find_profiler
from gemmgen.measure.sheets import Sheet, clean, is_error_value, read_sheets
from gemmgen.recording.file import check_format
from gemmgen.resources import SUITES

_DEFAULT_GROUPS = 8
_MOST_BYTES = 16 << 20
_MOST_CALLS = 10**18
_MOST_SPELL_CHECKS = 1000  # of a header's unknown columns
_COLUMNS = (
    "name",
    "m",
    "n",
    "k",
    "batch",
    "dtype",
    "precision",
    "a",
    "b",
    "out",
    "epilogue",
    "scaling",
    "groups",
    "count",
    "fields",
)
# A title that resembles one of these is more likely a column of the user's own than a slip.
_NOT_SPELL_CHECKED = ("count", "fields")
_COUNTS = ("m", "n", "k", "batch", "groups")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([, '\u2019])[0-9]{3}(\1[0-9]{3})*")
_ZERO_FRACTION = re.compile(r"[.,]0{1,2}$")  # three zeros could be thousands
_EXPONENT = re.compile(r"([1-9])[.,]([0-9]+)[eE]\+?([0-9]{1,2})")


@dataclass(frozen=True)
class Case:
    """A problem as the user gave it. What it leaves out comes from the target."""

    name: str = ""
    shape: tuple[int, int, int] | None = None
    batch: int = 1
    fields: Mapping[str, Any] = field(default_factory=dict)  # overrides of a schedule's
    suite: str = ""
    groups: int | None = None
    count: int = 1  # of a program's calls

    def overrides(self, schedule: Schedule) -> dict[str, Any]:
        """Return the fields to lay over a schedule. One with groups along K keeps them there."""
        is_kept = self.groups and schedule.cut == "k"
        return {**self.fields, **({"grouped": "k"} if is_kept else {})}

    def batch_for(self, schedule: Schedule) -> int:
        """Return the batch as completion counts it, which is the number of groups if there are any."""
        if not schedule.grouped:
            return self.batch
        if self.batch > 1:
            raise UsageError("a grouped product takes no batch; --groups gives its number of groups")
        return self.groups or _DEFAULT_GROUPS


def shipped_suites() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SUITES.glob("*.csv"))}


def read_suite(source: str) -> list[Case]:
    """Read the rows of a CSV file, or of the shipped suite of that name."""
    check_format(text := _read_text(source), source)
    sheets = read_sheets(text, source)
    if not sheets:
        example = ",".join(_COLUMNS)
        raise UsageError(f"{source}: has no header line with the columns m, n and k, as in: {example}")
    reader = _SuiteReader(source)
    total = _pop_total(sheets)
    for sheet in sheets:
        reader.read(sheet)
    if reader.faults:
        raise UsageError(capped(reader.faults))
    if not (cases := list(reader.cases.values())):
        raise UsageError(f"{source}: has a header but no problems")
    for note, line in (reader.notes | total).items():
        warnings.warn(f"{source}:{line}: {note}", stacklevel=1)
    return cases


def _pop_total(sheets: list[Sheet]) -> dict[str, int]:
    """Remove a last row that sums up the others, and return the warning for it with its line."""
    last = sheets[-1]
    if last.rows and sum(len(sheet.rows) for sheet in sheets) > 2:
        name = dict(zip(last.columns, last.rows[-1][1], strict=False)).get("name", "")
        if fold(name) in ("total", "totals", "sum", "grandtotal"):
            return {f"ignoring the row {show(name)}": last.rows.pop()[0]}
    return {}


def suite_path(source: str) -> Path:
    if os.path.exists(source) and not os.path.isdir(source):
        return Path(source)
    if source.lower() not in (shipped := shipped_suites()):
        hint = suggestion(source, shipped) or f"; those shipped are {listed(shipped, 'and')}"
        raise UsageError(f"{source}: no such file or shipped suite{hint}")
    return shipped[source.lower()]


def _read_text(source: str) -> str:
    try:
        with suite_path(source).open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {source}: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise UsageError(f"{source}: is larger than {_MOST_BYTES >> 20} MiB")
    if data.startswith(b"PK\3\4"):
        raise UsageError(f"{source}: is a workbook or an archive; save it as CSV")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")  # what Excel writes; only names can tell


class _SuiteReader:
    def __init__(self, source: str) -> None:
        self.cases: dict[int, Case] = {}  # by line
        self.faults: list[Fault] = []
        self.notes: dict[str, int] = {}  # each warning, and the first line that earned it
        self._source, self._suite = source, clean(Path(source).stem)
        self._profiled: set[str] = set()

    def read(self, sheet: Sheet) -> None:
        columns = ["batch" if column == "batchcount" else column for column in sheet.columns]
        profiler = find_profiler(columns, sheet.first_cell)
        # In B,M,N,K the first column holds batch counts, where gemmgen's own b holds layouts.
        if sheet.first_cell("b")[:1].isdigit() and not {"a", "batch"} & set(columns):
            columns[columns.index("b")] = "batch"
        self._check_header(sheet, columns, is_profiled=bool(profiler))
        blanks = dict.fromkeys(columns, "")
        for line, cells in sheet.rows:
            try:
                if is_error_value(cells):
                    raise UsageError(f"{show(cells[0])} is a spreadsheet's error; repair or delete the row")
                if profiler and 2 * sum(map(bool, cells)) < len(columns) and not any(map(str.isdigit, cells)):
                    continue  # a profiler prints messages between its rows
                if any(cells[len(columns) :]):
                    counts = f"{len(cells)} cells and the header {len(columns)}"
                    raise UsageError(f"has {counts}; quote a cell with a comma, or write 4,096 as 4096")
                row = dict(zip(columns, cells, strict=False))
                if profiler:
                    self._read_profiled(line, ProfilerRow(ChainMap(row, blanks)), profiler)
                    continue
                sizes = (
                    cell if column in _COUNTS and cell.isdigit() else "-" for column, cell in row.items()
                )
                if note := find_split_number(",".join(sizes)):
                    self.notes.setdefault(note, line)
                self.cases[line] = _read_case(row, self._suite)
            except UsageError as error:
                self.faults.append(Fault("", str(error), self._source, line))

    def _check_header(self, sheet: Sheet, columns: list[str], is_profiled: bool) -> None:
        place = f"{self._source}:{sheet.line}"
        for column in _COLUMNS:
            if columns.count(column) > 1:
                raise UsageError(f"{place}: the column {column} is given twice")
        if is_profiled:  # the columns that are not read describe the profiler's kernels and their times
            return
        titles = zip(columns, sheet.titles, strict=True)
        ignored = {title: column for column, title in titles if title.strip("#") and column not in _COLUMNS}
        absent = [column for column in _COLUMNS if column not in (*columns, *_NOT_SPELL_CHECKED)]
        for title in list(ignored)[:_MOST_SPELL_CHECKS]:
            if near := difflib.get_close_matches(ignored[title], absent, 1, 0.7):
                raise UsageError(f"{place}: unknown column {show(title)}; did you mean {near[0]}?")
        if ignored:
            note = f"ignoring {abridged([*map(show, ignored)])}; the columns are {listed(_COLUMNS, 'and')}"
            self.notes.setdefault(note, sheet.line)

    def _read_profiled(self, line: int, row: ProfilerRow, profiler: Callable[[ProfilerRow], None]) -> None:
        profiler(row)
        theirs = ("a", "b", "dtype") if row.has_d_type else ("a", "b")
        own = {column: row.cells.get(column, "") for column in _COLUMNS if column not in theirs}
        case = _read_case(own, self._suite)
        case = replace(case, fields={**row.fields, **case.fields})
        if repr(case) in self._profiled:
            row.notes.append("this row repeats an earlier problem; each problem runs once")
        else:
            for name, cause in type_objections(read_schedule({"dtype": "bf16"}, case.fields)):
                raise UsageError(f"{name}: {cause}")
            self._profiled.add(repr(case))
            self.cases[line] = case
        for note in row.notes:
            self.notes.setdefault(note, line)


def _read_case(cells: Mapping[str, str], suite: str) -> Case:
    given = {column: cell for column, cell in cells.items() if cell}
    layout, scaling = FIELDS["layout"].form, FIELDS["scaling"].form
    assert isinstance(layout, Parts) and callable(scaling)
    counts = {"batch": 1, "count": 1}
    fields: dict[str, Any] = {}
    for column in _COLUMNS:
        try:
            if column in ("m", "n", "k") or (column in _COUNTS and column in given):
                counts[column] = _read_count(given.get(column, ""))
            elif column not in given:
                continue
            elif column == "count":
                counts[column] = _read_count(given[column], _MOST_CALLS)
            elif column == "dtype":
                is_tf32 = fold(given[column]) == "tf32"
                fields["dtype.a"] = fields["dtype.b"] = "fp32" if is_tf32 else parse_dtype(given[column])
                fields |= {"precision": "tf32"} if is_tf32 else {}
            elif column == "precision":
                if fields.setdefault(column, precision := parse_precision(given[column])) != precision:
                    raise UsageError(f"{precision} contradicts the dtype tf32; use fp32")
            elif column == "epilogue":
                fields[column] = parse_epilogue(given[column]).text
            elif column == "scaling":
                fields[column] = scaling(given[column])
            elif column in layout.keys:
                fields[f"layout.{column}"] = layout.form(given[column])
        except UsageError as error:
            raise UsageError(f"{column}: {error}") from None
    shape = counts["m"], counts["n"], counts["k"]
    if "groups" in counts:
        if counts["batch"] > 1:
            raise UsageError("has both a batch and groups; a grouped product takes no batch")
        fields["grouped"] = "true"
    if "fields" in given:
        fields = _with_further_fields(tuple(fields.items()), given["fields"])
    name = given.get("name", "")
    return Case(name, shape, counts["batch"], fields, suite, counts.get("groups"), counts["count"])


@functools.lru_cache(maxsize=1024)
def _with_further_fields(columns: tuple[tuple[str, str], ...], cell: str) -> dict[str, Any]:
    """Lay a cell such as `{dtype.out: fp32, gather: a}` over the fields that the other columns gave."""
    faults: list[Fault] = []
    try:
        written = document.load(cell if cell.startswith("{") else f"{{{cell}}}", None, faults)
        if faults:
            raise ScheduleError(faults)
        if not isinstance(written, dict) or None in written.values():
            raise UsageError(f"fields: needs pairs such as {{dtype.out: fp32, gather: a}}; got {show(cell)}")
        further = {spell_key(key): value for key, value in written.items()}
        fields = {key: value for key, value in columns if key.partition(".")[0] not in further} | further
        read_schedule({"dtype": "bf16"}, fields)
    except ScheduleError as error:
        raise UsageError(f"fields: {replace(error.faults[0], line=None)}") from None
    return fields


def spell_key(key: str) -> str:
    """Return an override's key, such as `num_stages` or `dtype.out`, with the field's own name."""
    head, dot, part = key.partition(".")
    return f"{found.name}{dot}{part}" if (found := find_field(head)) else key


def _read_count(cell: str, most: int = MAX_SIZE) -> int:
    cell = unicodedata.normalize("NFKC", cell) if cell.isdecimal() else cell  # full-width digits
    digits = _ZERO_FRACTION.sub("", cell)
    if match := _EXPONENT.fullmatch(cell):
        first, fraction, exponent = match[1], match[2], int(match[3])
        if len(fraction) < exponent:
            raise UsageError(f"{show(cell)} may have been rounded; write all of its digits")
        digits = first + fraction[:exponent] if not fraction[exponent:].strip("0") else cell
    return Count(most)(re.sub(r"\D", "", digits) if _GROUPED.fullmatch(digits) else digits)

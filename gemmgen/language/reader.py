"""Reads a Schedule from a file, a mapping or a shipped name, and reports all its faults together.

Only form is checked here. Whether the fields can work together is for the rules of lowering.
"""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from gemmgen import resources
from gemmgen.errors import Fault, ScheduleError, UsageError
from gemmgen.language import document
from gemmgen.language.conditions import parse_condition
from gemmgen.language.epilogue import LineError
from gemmgen.language.fields import FIELDS, SPELLINGS, WEIGHT_FORMATS, Parts, find_field
from gemmgen.language.messages import label, listed, show, suggestion
from gemmgen.language.names import name_from
from gemmgen.language.schedule import FORMAT, SCALE_KEYS, Expr, Layout, Origin, Schedule, Types, Variant
from gemmgen.language.tree import Epilogue
from gemmgen.language.values import Size, fold
from gemmgen.language.writer import to_mapping

MAX_VARIANTS = 64


def shipped_schedules() -> dict[str, Path]:
    return {path.stem: path for path in sorted(resources.SCHEDULES.glob("*.yaml"))}


ScheduleSource = str | os.PathLike[str] | Mapping[str, Any] | Schedule


def read_schedule(
    source: ScheduleSource,
    overrides: Mapping[str, object] | None = None,
    *,
    rules: Callable[[Schedule], object] | None = None,
    needs_types: bool = True,
) -> Schedule:
    """Read a schedule, with `overrides` in place of its own fields. Raises ScheduleError.

    An override's key may name a part, as `dtype.out` and `tile.m` do. Its value may be YAML text; None
    takes the field away. If some fields are faulty, `rules` is given the others, and its faults are added.
    Without `needs_types`, a mapping may leave out `dtype`.
    """
    if isinstance(source, Schedule):
        # Anyone can construct a Schedule, so it gets the same checks as a file.
        reader = _Reader(source.origin.file, rules)
        schedule = reader.schedule(to_mapping(source), overrides or {}, source.origin)
        return source if schedule == source else schedule  # the first knows the lines of its variants
    if isinstance(source, Mapping):
        return _Reader(None, rules, needs_types=needs_types).schedule(source, overrides or {}, Origin())
    if not isinstance(source, str | os.PathLike):
        raise ScheduleError([Fault("", f"a schedule is a path, a dict or a Schedule, not {show(source)}")])
    path = _locate(source)
    reader = _Reader(str(path), rules, name_from(path.stem))
    return reader.schedule(_load_fields(path, reader.faults), overrides or {}, Origin())


def _load_fields(path: Path, faults: list[Fault]) -> Mapping[str, object]:
    try:
        content = document.load(document.read_text(path), str(path), faults)
        if isinstance(content, Mapping):
            return content
        message = f"needs a field on each line, such as 'dtype: bf16'; it holds {show(content)}"
        raise ScheduleError([Fault("", message, str(path))])
    except ScheduleError:
        if path.suffix.lower() != ".csv":
            raise
        message = f"is not a schedule; if it is a suite, write --suite {path}"
        raise ScheduleError([Fault("", message, str(path))]) from None


def _locate(source: str | os.PathLike[str]) -> Path:
    text = os.fsdecode(source)
    if os.path.exists(text) and not os.path.isdir(text):
        return Path(text)
    shipped = shipped_schedules()
    if path := shipped.get(text.replace("-", "_")):
        return path
    if os.path.isdir(text):
        raise ScheduleError([Fault("", "is a folder, not a schedule file", text)])
    hint = suggestion(Path(text).stem, shipped) or f"; those shipped are {', '.join(shipped)}"
    place = text if text and text.isprintable() else show(text)
    raise ScheduleError([Fault("", f"no such file or shipped schedule{hint}", place)])


@dataclass(frozen=True)
class _Written:
    """Holds a value as it was written."""

    value: object
    line: int | None
    edits: tuple[tuple[str, object], ...] = ()  # overrides of its parts


@dataclass
class _Reader:
    file: str | None
    rules: Callable[[Schedule], object] | None
    default_name: str = "gemm"
    needs_types: bool = True
    faults: list[Fault] = field(default_factory=list)

    def fault(self, name: str, line: int | None, message: str) -> None:
        self.faults.append(Fault(name, message, self.file, line))

    @contextmanager
    def noting(self, name: str, line: int | None, value: object = None) -> Iterator[None]:
        """Record a refusal and go on to the next field."""
        try:
            yield
        except UsageError as error:
            own = document.line_of(value, error.key) if isinstance(error, LineError) else None
            self.fault(name, own or line, str(error))

    def schedule(
        self, mapping: Mapping[Any, object], overrides: Mapping[str, object], known: Origin
    ) -> Schedule:
        entries = self.entries(mapping, "", known.lines)
        self.override(entries, overrides)
        needs_types = self.needs_types or "dtype" in entries
        entries = {name: entry for name, entry in entries.items() if entry.value is not None or entry.edits}
        values = self.values(entries, "")
        if (version := values.pop("format", FORMAT)) > FORMAT:
            # Reported alone, since the rest may well be right in that format.
            message = f"is {version}, and this gemmgen reads up to {FORMAT}; upgrade gemmgen"
            raise ScheduleError([Fault("format", message, self.file, entries["format"].line)])

        if "layout" in entries:
            values["layout"] = Layout(**self.parts("layout", entries["layout"]))
        if "dtype" in entries:
            # After a faulty epilogue there is no telling which arrays the types may name.
            epilogue = values.get("epilogue", None if "epilogue" in entries else Epilogue())
            values.update(self.types(entries["dtype"], epilogue, values.get("precision")))
        elif needs_types:
            self.fault("dtype", None, "is required; add a line such as 'dtype: bf16'")
        variants = list(self.variants(entries["variants"])) if "variants" in entries else []
        origin = Origin(self.file, _lines(entries))
        if self.faults:
            # Leaving a field out only frees the rules' choice, unless it has a fixed default.
            has_layout = not any(fault.field.startswith("layout") for fault in self.faults)
            if self.rules and "dtype" in values and has_layout:
                try:
                    self.rules(replace(Schedule(**values, origin=origin), arch=None))  # "native" needs a GPU
                except ScheduleError as error:
                    self.faults += error.faults
            raise ScheduleError(sorted(self.faults, key=lambda fault: (fault.line is None, fault.line)))

        base = Schedule(**{"name": self.default_name, "dtype": Types(), **values}, origin=origin)
        return replace(base, variants=tuple(build(base) for build in variants))

    def entries(
        self, mapping: Mapping[Any, object], prefix: str, lines: Mapping[str, int]
    ) -> dict[str, _Written]:
        """Returns the mapping's values under the fields' own names."""
        entries: dict[str, _Written] = {}
        keys: dict[str, object] = {}
        for key, value in mapping.items():
            line = document.line_of(mapping, key) or lines.get(key)
            found = find_field(key)
            name = found.name if found else "when" if prefix and fold(key) == "when" else None
            if name is None:
                self.fault(prefix + label(key), line, _unknown(key))
            elif name in entries:
                self.fault(prefix + name, line, f"is given twice, as {show(keys[name])} and {show(key)}")
            else:
                entries[name], keys[name] = _Written(value, line), key
        return entries

    def override(self, entries: dict[str, _Written], overrides: Mapping[str, object]) -> None:
        # Whole fields first, so that `dtype.out` and `dtype` work together in either order.
        for key, value in sorted(overrides.items(), key=lambda item: "." in str(item[0])):
            head, dot, part = str(key).partition(".")
            if (found := find_field(head)) is None:
                self.fault(label(key), None, _unknown(head))
                continue
            with self.noting(label(key), None):
                if isinstance(value, str) and found.name not in ("name", "epilogue"):
                    value = _load_value(value)
                if not dot:
                    entries[found.name] = _Written(value, None)
                elif isinstance(found.form, Parts | Size):
                    entry = entries.get(found.name, _Written(None, None))
                    entries[found.name] = replace(entry, edits=(*entry.edits, (part, value)))
                else:
                    raise UsageError(f"{found.name} has no parts; set it whole")

    def values(self, entries: Mapping[str, _Written], prefix: str) -> dict[str, Any]:
        """Reads the fields that stand on their own, and leaves out the faulty ones."""
        values: dict[str, Any] = {}
        for name, entry in entries.items():
            form = FIELDS[name].form
            with self.noting(prefix + name, None if entry.edits else entry.line, entry.value):
                if isinstance(form, Size) and entry.edits:
                    given = (
                        {} if entry.value is None else dict(zip(form.axes, form(entry.value), strict=True))
                    )
                    values[name] = form(given | {fold(axis): count for axis, count in entry.edits})
                elif callable(form):
                    values[name] = None if entry.value is None else form(entry.value)
                if isinstance(form, Size) and (doubt := form.doubt(entry.value)):
                    warnings.warn(str(Fault(prefix + name, doubt, self.file, entry.line)), stacklevel=1)
        return values

    def parts(self, name: str, entry: _Written) -> dict[str, str]:
        form = FIELDS[name].form
        assert isinstance(form, Parts)
        parts = {}
        for key, part in self.split(name, entry, form, ()).items():
            with self.noting(f"{name}.{label(key)}", part.line):
                if key not in form.keys:
                    raise UsageError(f"unknown matrix; use {listed(form.keys)}")
                parts[key] = form.form(part.value)
        return parts

    def split(self, name: str, entry: _Written, form: Parts, exact: tuple[str, ...]) -> dict[str, _Written]:
        """Splits a field into its parts, by the form's own keys or by the `exact` ones."""

        def spell(key: object) -> str:
            if key not in exact and fold(key) in form.keys:
                return fold(key)
            return key if isinstance(key, str) else show(key)

        mapping = entry.value if isinstance(entry.value, Mapping) else {}
        if entry.value is not None and not isinstance(entry.value, Mapping):
            with self.noting(name, entry.line):
                mapping = form.expand(entry.value)
        parts: dict[str, _Written] = {}
        for key, value in mapping.items():
            line = entry.line and (document.line_of(mapping, key) or entry.line)
            if spell(key) in parts:
                self.fault(f"{name}.{label(spell(key))}", line, "is given twice")
            parts[spell(key)] = _Written(value, line)
        parts.update((spell(key), _Written(value, None)) for key, value in entry.edits)
        return {key: part for key, part in parts.items() if part.value is not None}

    def types(self, entry: _Written, epilogue: Epilogue | None, precision: str | None) -> dict[str, Any]:
        """Reads the field dtype, and the precision if `tf32` implies one."""
        form = FIELDS["dtype"].form
        assert isinstance(form, Parts)
        arrays = epilogue.arrays if epilogue else ()
        faults_before = len(self.faults)
        parts = self.split("dtype", entry, form, arrays)
        if len(self.faults) == faults_before and not {"a", "b"} <= parts.keys():
            self.fault("dtype", entry.line, "needs both a and b, as in {a: bf16, b: bf16, out: fp32}")
        result: dict[str, Any] = {}
        types = {}
        for key, part in parts.items():
            with self.noting(f"dtype.{label(key)}", part.line):
                if epilogue and key not in (*form.keys, *arrays):
                    raise UsageError(_no_such_array(key, epilogue, (*form.keys, *arrays)))
                if key in ("a", "b") and fold(part.value) == "tf32":
                    types[key], result["precision"] = "fp32", "tf32"
                elif key == "b" and (format := WEIGHT_FORMATS.find(part.value)):
                    types[key] = format
                else:
                    types[key] = form.form(part.value)
        if result and precision not in (None, "tf32"):
            self.fault("dtype", entry.line, f"tf32 contradicts precision: {precision}; use fp32")
        if len(self.faults) == faults_before:
            scales = types.pop(SCALE_KEYS[0], None), types.pop(SCALE_KEYS[1], None)
            matrices = {key: types.pop(key) for key in form.keys if key in types}
            result["dtype"] = Types(**matrices, arrays=tuple(sorted(types.items())), scales=scales)
        return result

    def variants(self, entry: _Written) -> Iterator[Callable[[Schedule], Variant]]:
        """Yields, for each sound variant, a function that lays it over the base."""
        example = "{when: m <= 64, tile: [64, 128, 64]}"
        if not isinstance(entry.value, list | tuple):
            self.fault("variants", entry.line, f"needs a list of items such as {example}")
            return
        if len(entry.value) > MAX_VARIANTS:
            self.fault("variants", entry.line, f"has {len(entry.value):,}, and the limit is {MAX_VARIANTS}")
            return
        for index, item in enumerate(entry.value):
            place = f"variants[{index}]"
            if not isinstance(item, Mapping):
                self.fault(place, entry.line, f"needs a mapping such as {example}; got {show(item)}")
                continue
            entries = self.entries(item, f"{place}.", {})
            first = next((each.line for each in entries.values()), entry.line)
            when = entries.pop("when", _Written(None, first))
            for name in [name for name in entries if not FIELDS[name].varies]:
                message = "is shared by all variants, which may change only how the kernel runs"
                self.fault(f"{place}.{name}", entries.pop(name).line, message)
            values = self.values(entries, f"{place}.")
            with self.noting(f"{place}.when", when.line):
                yield partial(_variant, *parse_condition(when.value), values, _lines(entries))


def _variant(
    when: str, condition: Expr, values: dict[str, Any], lines: dict[str, int], base: Schedule
) -> Variant:
    inherited = {name: line for name, line in base.origin.lines.items() if name not in values}
    return Variant(
        when, condition, replace(base, **values, origin=Origin(base.origin.file, inherited | lines))
    )


def _lines(entries: Mapping[str, _Written]) -> dict[str, int]:
    return {name: entry.line for name, entry in entries.items() if entry.line and not entry.edits}


def _load_value(text: str) -> object:
    faults: list[Fault] = []
    try:
        value = document.load(text, None, faults)
    except ScheduleError as error:
        faults = list(error.faults)
    if faults:
        raise UsageError(str(replace(faults[0], line=None)))
    return value


def _unknown(key: object) -> str:
    if isinstance(key, str) and len(key) == 3 and key.isdigit():  # YAML splits {when: m <= 1,024} in two
        return "unknown field; write a number without thousands separators, since a comma ends a value"
    if isinstance(key, str) and (key == "out" or key.startswith("let ") or key.endswith("]")):
        return "unknown field; if it is a line of the epilogue, indent it under epilogue:"
    return "unknown field" + (suggestion(key, SPELLINGS) or f"; the fields are {listed(FIELDS, 'and')}")


def _no_such_array(key: str, epilogue: Epilogue, known: tuple[str, ...]) -> str:
    if any(operand.name == key for operand in epilogue.operands):
        return "is a launch scalar, and only arrays take a type"
    usual = [each for each in known if each not in SCALE_KEYS or "scale" in fold(key)]
    return f"names no array of the epilogue; the keys here are {listed(usual, 'and')}"

"""Writes a schedule in the form of its file."""

import textwrap
from typing import Any

import yaml

from gemmgen.language.fields import FIELDS, VARYING_FIELDS
from gemmgen.language.schedule import FORMAT, SCALE_KEYS, Layout, Schedule, Types, Variant
from gemmgen.language.tree import Epilogue


def to_mapping(schedule: Schedule) -> dict[str, Any]:
    """Returns plain data that JSON can hold and that reads back equal. Omitted fields stay out."""
    values = {name: getattr(schedule, name) for name in FIELDS if name != "format"}
    mapping = {name: _plain(value, schedule) for name, value in values.items() if value is not None}
    if mapping.get("variants") == []:
        del mapping["variants"]
    return {**mapping, "format": FORMAT}


def to_yaml(schedule: Schedule) -> str:
    """Returns a schedule file with one line for each field, each variant and each line of a reduction."""
    lines = []
    for name, value in to_mapping(schedule).items():
        if name == "variants":
            lines += ["variants:\n", *(f"  - {_dump(variant, flow=True)}" for variant in value)]
        elif name == "epilogue" and isinstance(value, dict) and not all(map(str.isidentifier, value)):
            lines += ["epilogue:\n", textwrap.indent(_dump(value, flow=False), "  ")]
        elif isinstance(value, dict | list):
            lines.append(f"{name}: {_dump(value, flow=True)}")
        else:
            lines.append(_dump({name: value}, flow=False))
    return "".join(lines)


def _dump(value: object, flow: bool) -> str:
    return yaml.safe_dump(value, default_flow_style=flow, sort_keys=False, width=float("inf"))


def _plain(value: object, base: Schedule) -> object:
    match value:
        case Types(a, b, None, None, (), (None, None)) if a == b:
            return a
        case Types(a, b, acc, out, arrays, scales):
            others = (*zip(SCALE_KEYS, scales, strict=True), *arrays)
            entries = (("a", a), ("b", b), ("acc", acc), ("out", out), *others)
            return {name: dtype for name, dtype in entries if dtype is not None}
        case Layout(a, b, out):
            return {"a": a, "b": b, "out": out}
        case Epilogue(lines):
            return value.text if value.is_one_expression else {line.head: line.text for line in lines}
        case Variant(when, _, schedule):
            # A field that only the base has is written as null, which takes it away.
            own = {name: getattr(schedule, name) for name in VARYING_FIELDS}
            changes = {name: _plain(own[name], base) for name in own if own[name] != getattr(base, name)}
            return {"when": when, **changes}
        case tuple() | list():
            return [_plain(item, base) for item in value]
        case "16":
            return 16  # the alignment, which YAML would otherwise quote
    return value

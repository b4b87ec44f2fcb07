"""The inputs that two checkouts are compared on, by name."""

import csv
import random
from collections.abc import Iterator
from typing import Any

from gemmgen.language.reader import read_schedule, shipped_schedules
from gemmgen.language.writer import to_mapping
from gemmgen.resources import SUITES
from tests.cases.cute import CUTE_SCHEDULES
from tests.cases.pairs import FIELDS, file_form
from tests.cases.schedules import CHOICES, SCHEDULES
from tests.equivalence.calls import call_probes

Probe = dict[str, Any]

_FEATURES = {
    "bf16": {"dtype": "bf16"},
    "gated": {"dtype": "bf16", "epilogue": "swiglu"},
    "residual": {"dtype": "fp16", "epilogue": "acc + c[m, n]", "layout": "row"},
    "grouped": {"dtype": "bf16", "grouped": True},
    "block-scaled": {"dtype": "e4m3", "scaling": "block"},
    "fp32": {"dtype": "fp32"},
    "split": {"dtype": "fp32", "precision": "split"},
    "fp64": {"dtype": "fp64", "layout": "col"},
    "sm_80": {"dtype": "bf16", "arch": "sm_80"},
    "sm_89": {"dtype": "int8", "arch": "sm_89"},
    "sm_75": {"dtype": "fp16", "arch": "sm_75"},
    "cute": {"dtype": "bf16", "backend": "cute"},
}
_SHAPES_OF_A_FEATURE = 25
# These would more than double the shapes, and change every feature's sample of them.
_SKIPPED_SUITES = ("classes", "recorded")
_CHOSEN_FIELDS = ("tile", "warps", "stages", "cluster", "mma", "thread_tile", "raster", "swap_ab")


def _builds() -> Iterator[tuple[str, Probe]]:
    shipped = {f"unchanged-{name}": to_mapping(read_schedule(name)) for name in shipped_schedules()}
    cute = {f"cute-{name}": fields for name, fields in CUTE_SCHEDULES.items()}
    for name, fields in (SCHEDULES | shipped | cute).items():
        yield f"build/{name}", {"kind": "build", "schedule": fields}


def _picks() -> Iterator[tuple[str, Probe]]:
    """What completion chooses for the shipped suites' shapes."""
    rows = (
        row
        for path in sorted(SUITES.glob("*.csv"))
        if path.stem not in _SKIPPED_SUITES
        for row in csv.DictReader(x for x in path.read_text().splitlines() if not x.startswith("#"))
    )
    shapes = list(dict.fromkeys(("{m}x{n}x{k}".format(**row), row.get("batch") or "1") for row in rows))
    for name, fields in _FEATURES.items():
        sample = shapes if name == "bf16" else random.Random(name).sample(shapes, _SHAPES_OF_A_FEATURE)
        for shape, batch in sample:
            options = ["--shape", shape, *(("--groups", "8") if "grouped" in fields else ("--batch", batch))]
            yield f"pick/{name}-{shape}-{batch}", {"kind": "explain", "schedule": fields, "options": options}


def _faults() -> Iterator[tuple[str, Probe]]:
    """Legal schedules with a few fields changed or left out, of which the rules refuse about half."""
    for name, choice in CHOICES.items():
        chance, values = random.Random(name), FIELDS[choice["family"]]
        for index in range(4):
            changed = {field: chance.choice(values[field]) for field in chance.sample(sorted(values), 3)}
            fields = file_form(choice | changed)
            for field in chance.sample(_CHOSEN_FIELDS, index):
                fields.pop(field, None)
            if index == 3:
                fields["mma"] = chance.choice(("wgmma", "mma_sync", "simt"))
            yield f"fault/{name}-{index}", {"kind": "explain", "schedule": fields}


def all_probes() -> dict[str, Probe]:
    return dict((*_picks(), *_faults(), *call_probes(), *_builds()))

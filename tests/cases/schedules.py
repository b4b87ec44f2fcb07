"""The schedules of the cases, by name. A new kind of kernel joins them in `STRUCTURES` or `pairs.FIELDS`."""

from dataclasses import replace
from typing import Any

from gemmgen.language.epilogue import parse_epilogue
from gemmgen.language.reader import read_schedule, shipped_schedules
from gemmgen.language.tree import Epilogue
from gemmgen.language.writer import to_mapping
from gemmgen.lowering.rules import check_schedule
from gemmgen.targets import TARGETS
from tests.cases.epilogues import BY_CANONICAL_TEXT, FORMULAS
from tests.cases.pairs import Choice, covering_choices, file_form
from tests.cases.structures import STRUCTURES, structure, typed

_DEFAULTS = {
    f"default-{arch}-{name}": fields
    for arch in TARGETS
    for name in ("bf16", "fp32", "fp64", "tf32", "int8", "e4m3")
    if not check_schedule(read_schedule(fields := {"arch": arch, **typed(name)}))
}

_VARIANTS = structure("residual", "128x128x64", "cooperative", "persistent") | {
    "variants": [
        {"when": "m <= 64", "tile": "32x64x64", "swap_ab": True},
        {"when": "batch > 1", "tile": "64x64x32", "cluster": "2x1"},
        {"when": "k > 1000", "scheduler": "stream_k"},
    ]
}


def _most_like(epilogue: Epilogue) -> str:
    """Names the exact formula that is nearest to it in structure."""
    if epilogue.blocks:
        return "gated_blocks" if epilogue.is_gated else "blocks_of_128"
    if epilogue.reductions:
        return "gated_extremes" if epilogue.is_gated else "positions" if "out" in epilogue.roots else "rows"
    return "gated" if epilogue.is_gated else "two_outputs" if epilogue.further_outputs else "bias"


def _shipped(name: str) -> dict[str, Any]:
    """With an exact epilogue in place of any other."""
    schedule = read_schedule(name)
    if schedule.epilogue.text in BY_CANONICAL_TEXT:
        return to_mapping(schedule) | {"epilogue": schedule.epilogue.text}
    text = FORMULAS[_most_like(schedule.epilogue)].text
    arrays = tuple(each for each in schedule.dtype.arrays if each[0] in parse_epilogue(text).arrays)
    return to_mapping(replace(schedule, dtype=replace(schedule.dtype, arrays=arrays))) | {"epilogue": text}


def _name(index: int, choice: Choice) -> str:
    kind = "{input}-{chip[0]}-{chip[1]}-{scheduler[0]}-{cluster[0]}x{cluster[1]}".format(**choice)
    return f"{choice['family']}-{index:03}-{kind}"


CHOICES = {
    _name(index, choice): choice
    for choices in covering_choices().values()
    for index, choice in enumerate(choices)
}


# Quantized weights have cases of their own, in weights.py.
SHIPPED = {
    name: _shipped(name) for name in sorted(shipped_schedules()) if not read_schedule(name).quantization
}

# Of the CUDA backend.
SCHEDULES = {
    **STRUCTURES,
    "variants": _VARIANTS,
    **{f"shipped-{name}": fields for name, fields in SHIPPED.items() if fields.get("backend") != "cute"},
    **_DEFAULTS,
    **{name: file_form(choice) for name, choice in CHOICES.items()},
}

"""Every case on the emulator, and evidence that the cases cover what they claim to."""

import functools
import itertools
import os
import random
import re

import pytest

from gemmgen.completion.complete import complete
from gemmgen.language.reader import read_schedule
from gemmgen.lowering.design import Design
from gemmgen.lowering.grid import PARTIALS_BYTES, slot_bytes
from gemmgen.lowering.plan import lower
from tests.cases.building import compile_for_hopper
from tests.cases.pairs import (
    FIELDS,
    covering_choices,
    design_of,
    family_fields,
    file_form,
    is_legal,
    pairs_of,
)
from tests.cases.problems import NAMES, grid_of, problems
from tests.cases.running import run_case, seed_of
from tests.cases.schedules import CHOICES, SCHEDULES
from tests.emulated.device import SM_COUNT

EVERYTHING = bool(os.environ.get("GEMMGEN_ALL_CASES"))
COVERED_FAMILIES = [family for family in FIELDS if EVERYTHING or not family.startswith("indexed_")]


def sample():
    """Every sixteenth of the pairs' schedules, if plain or fused, and any that adds a value to its family.

    Of those with gathers or groups along K it takes two for each MMA, which between them use every loader.
    """
    names = [name for name in list(CHOICES)[::16] if not name.startswith(("reducing_", "indexed_"))]
    names += [name for name in CHOICES if re.match(r"indexed_\w+-00[12]", name)]
    seen = {(CHOICES[name]["family"], item) for name in names for item in CHOICES[name].items()}
    for name, choice in CHOICES.items():
        new = {(choice["family"], item) for item in choice.items()} - seen
        if new and choice["family"] in COVERED_FAMILIES:
            seen |= new
            names.append(name)
    return [name for name in SCHEDULES if name not in CHOICES] + sorted(names)


EMULATED = list(SCHEDULES) if EVERYTHING else sample()
# The chips' defaults and the shipped schedules add only their sizes to the others, and are the slowest.
# Reductions change neither the loads nor the main loop.
SHORT_LISTS = {
    ("default-", "shipped-"): ("above_tile", "ring_laps", "misaligned"),
    ("reducing_",): ("one", "odd_tiles", "negative_strides", "short_rounds"),
    ("indexed_",): ("no_depth", "ring_laps", "odd_tiles", "negative_strides"),
    ("gathered_", "groups_along_k"): ("one", "ring_laps", "misaligned", "short_rounds"),
}


def problems_of(schedule):
    short = (names for prefixes, names in SHORT_LISTS.items() if schedule.startswith(prefixes))
    return NAMES if EVERYTHING else next(short, NAMES)


CASES = [(schedule, problem) for schedule in EMULATED for problem in problems_of(schedule)]


@functools.cache
def emulated_kernel(schedule):
    return compile_for_hopper(SCHEDULES[schedule])


@pytest.mark.parametrize(("schedule", "problem"), CASES)
def test_case(device, schedule, problem):
    device.seed = seed_of(schedule, problem)
    run_case(emulated_kernel(schedule), schedule, problem)


def test_there_are_a_thousand_cases():
    assert len(CASES) >= 1000


def test_each_choice_is_what_gets_built():
    for choice in CHOICES.values():
        assert Design.of(complete(read_schedule(file_form(choice)))) == design_of(choice)


@pytest.mark.parametrize("family", COVERED_FAMILIES)
def test_every_value_is_emulated(family):
    choices = [CHOICES[name] for name in EMULATED if name in CHOICES and CHOICES[name]["family"] == family]
    for name, values in FIELDS[family].items():
        assert {choice[name] for choice in choices} == set(values), name


@pytest.mark.parametrize("family", COVERED_FAMILIES)
def test_no_legal_schedule_has_a_pair_that_is_not_covered(family):
    """Tries each missing pair in random company, which shares nothing with the search that gave it up."""
    covered = {pair for choice in covering_choices()[family] for pair in pairs_of(choice)}
    chance, fields = random.Random(1), FIELDS[family]
    for first, second in itertools.combinations(fields, 2):
        for x, y in itertools.product(fields[first], fields[second]):
            if ((first, x), (second, y)) not in covered:
                for _ in range(300):
                    choice = {name: chance.choice(values) for name, values in fields.items()}
                    assert not is_legal(choice | family_fields(family) | {first: x, second: y}), (
                        first,
                        x,
                        second,
                        y,
                    )


@pytest.mark.parametrize("sm_count", [SM_COUNT, 120, 132])
def test_blocks_take_several_tiles_and_share_some(sm_count):
    for name, fields in SCHEDULES.items():
        plan = lower(schedule := complete(read_schedule(fields)))[-1]
        tiling = plan.structure.tiling
        if tiling.scheduler == "single" or schedule.grouped:
            continue
        room = min(sm_count, schedule.max_sms or sm_count) // tiling.cluster_size
        sized = problems(schedule, room)
        long, short = (grid_of(plan, sized[each], room) for each in ("long_rounds", "short_rounds"))
        assert long["tiles"] > long["clusters"] and short["tiles"] > 3 * short["clusters"], name
        fits = 2 * room * slot_bytes(plan) <= PARTIALS_BYTES or schedule.split_k > 1
        if tiling.reduction and fits and (room > 1 or schedule.split_k > 1):
            assert long["shares"] > long["shared_tiles"] > 0, name

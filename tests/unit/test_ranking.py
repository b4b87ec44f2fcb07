"""The model ranks each outline with the stages that lowering gives it, though it lowers only a few."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from gemmgen.completion import choice
from gemmgen.completion.candidates import elaborate
from gemmgen.completion.complete import pose, settle
from gemmgen.completion.ranking import Contenders, predict
from gemmgen.completion.search import ranked
from gemmgen.language.reader import read_schedule

FIELDS = [
    {"dtype": "bf16"},
    {"dtype": "fp16", "epilogue": "acc + c[m, n]", "layout": "row"},
    {"dtype": "e4m3", "epilogue": "swiglu"},
    {"dtype": "e4m3", "scaling": "block"},
    {"dtype": "fp32"},
    {"dtype": "int8", "arch": "sm_89"},
    {"dtype": "fp16", "arch": "sm_75"},
]
SHAPES = [(16, 4096, 4096), (512, 6144, 4096), (4096, 50258, 768), (200, 1280, 5120)]
each_schedule = pytest.mark.parametrize("fields", FIELDS, ids=str)


def workload_of(fields, shape):
    return pose(settle(read_schedule(fields)), (*shape, 1), None)


def all_lowered(schedule, region=()):
    contenders = Contenders(schedule, region)
    contenders.lower(range(len(contenders.outlines)))
    return contenders


@each_schedule
def test_no_legal_outline_gets_more_stages_than_its_bound(fields):
    schedule = workload_of(fields, SHAPES[0]).schedule
    bounds, exact = Contenders(schedule), all_lowered(schedule)
    for outline, bound, stages in zip(bounds.outlines, bounds.stages, exact.stages, strict=True):
        design, objections = elaborate(schedule, outline)
        assert objections or design.stages == stages <= bound, outline


@pytest.mark.parametrize("fields", FIELDS[:2], ids=str)
def test_the_bound_on_the_stages_is_usually_exact(fields):
    """Each miss costs a menu a further prediction."""
    schedule = workload_of(fields, SHAPES[0]).schedule
    exact = all_lowered(schedule)
    assert np.mean((Contenders(schedule).stages == exact.stages)[exact.is_sound]) > 0.85


@each_schedule
def test_the_menu_is_that_of_lowering_every_outline(fields, monkeypatch):
    for shape in SHAPES:
        workload, menus = workload_of(fields, shape), []
        for contenders in (Contenders, all_lowered):
            monkeypatch.setattr(choice, "contenders", contenders)
            menus.append(list(choice._menu(workload, None, 1)))
        assert menus[0] == menus[1] != [], shape


@each_schedule
def test_the_order_is_that_of_lowering_every_outline(fields):
    for shape in SHAPES:
        workload = workload_of(fields, shape)
        exact = all_lowered(workload.schedule)
        rows = range(len(exact.outlines))
        times = predict(exact.table(rows), workload, np.array([[float(shape[0])]]))[:, 0]
        legal = [row for row in np.argsort(times, kind="stable") if exact.is_sound[row]]
        order = dict(Contenders(workload.schedule).in_order(workload, shape[0]))
        expected = [exact.outlines[row] for row in legal]
        assert [outline for outline in order if outline in expected] == expected, shape


def test_stating_the_stages_that_a_candidate_gets_changes_no_prediction():
    given = read_schedule({"dtype": "bf16", "shape": (16, 4096, 4096)})
    for schedule, seconds in islice(ranked(given), 20):
        ((_, stated),) = ranked(replace(schedule, warps=None, raster=None))
        assert stated == pytest.approx(seconds, rel=1e-12), schedule


def test_a_menu_lowers_few_outlines(monkeypatch):
    workload = workload_of(FIELDS[0], SHAPES[0])
    contenders = Contenders(workload.schedule)
    monkeypatch.setattr(choice, "contenders", lambda *_: contenders)
    choice._menu(workload, None, 1)
    assert 0 < len(contenders._lowered) < len(contenders.outlines) / 4

"""What `matmul` does when a weight meets one token count after another. Nothing is compiled here."""

import random
from unittest import mock

import numpy as np
import pytest

import gemmgen
from gemmgen import DeviceArray, UsageError
from gemmgen.api import functions, selection
from gemmgen.completion import choice
from gemmgen.completion.candidates import sound_design
from gemmgen.completion.complete import pose
from gemmgen.completion.ranking import contenders, predict
from gemmgen.language.reader import read_schedule
from gemmgen.language.schedule import Schedule, Types
from gemmgen.runtime import driver
from gemmgen.toolchain import background
from tests.fake_gpu.driver import FakeDriver
from tests.unit.test_api import Builder

N, K = 384, 256
COUNTS = random.Random(0).sample(range(1, 4000), 40)


def empty(*shape):
    return DeviceArray.empty(shape, "bf16")


def forward(tokens):
    return empty(tokens, K), empty(N, K).T


def weight_gradient(tokens):
    return empty(tokens, N).T, empty(tokens, K)


products = pytest.mark.parametrize("product", [forward, weight_gradient])


@pytest.fixture
def built(monkeypatch):
    FakeDriver(monkeypatch)
    monkeypatch.setattr(selection, "build_completed", builder := Builder())
    monkeypatch.setattr(selection, "_prepared", {})
    monkeypatch.setattr(functions, "_PLAIN", selection.Selector(Schedule(Types()), {}))  # has met no weight
    selection._recent_kernel.cache_clear()
    choice._kept_menu.cache_clear()
    yield builder
    selection._recent_kernel.cache_clear()


@pytest.fixture
def ahead(built, monkeypatch):
    monkeypatch.setenv("GEMMGEN_COMPILE_WORKERS", "2")
    monkeypatch.setattr(background, "compile_ahead", spy := mock.Mock())
    return spy


@products
def test_a_call_runs_the_kernel_that_completion_chooses(built, monkeypatch, product):
    monkeypatch.setattr(selection, "_pick", spy := mock.Mock(wraps=selection._pick))
    for tokens in COUNTS:
        a, b = product(tokens)
        gemmgen.matmul(a, b)
        layout = {"a": "row", "b": "col"} if product is forward else {"a": "col", "b": "row"}
        schedule = read_schedule({"dtype": "bf16", "layout": layout, "shape": [a.shape[0], *b.shape[::-1]]})
        assert spy.call_args.args[0] == selection._key(schedule, 1, driver.device_info(0)), tokens
    assert 1 < len(built) <= choice.MENU_SIZE


@products
def test_a_new_count_asks_the_model_nothing(built, ahead, monkeypatch, product):
    for tokens in (2000, 1999):
        gemmgen.matmul(*product(tokens))
    monkeypatch.setattr(choice, "predict", None)
    monkeypatch.setattr(selection, "complete", None)
    for tokens in COUNTS:
        gemmgen.matmul(*product(tokens))
    assert len(built) > 1


@products
def test_a_new_weight_takes_one_prediction(built, monkeypatch, product):
    gemmgen.matmul(*product(700))  # which lowers the outlines
    choice._kept_menu.cache_clear()
    monkeypatch.setattr(functions, "_PLAIN", selection.Selector(Schedule(Types()), {}))
    monkeypatch.setattr(choice, "predict", spy := mock.Mock(wraps=predict))
    gemmgen.matmul(*product(777))
    assert spy.call_count == 1


@pytest.mark.parametrize("tokens", [1, 77, 512, 3000])
def test_a_pick_does_not_depend_on_which_count_came_first(tokens):
    workload, picks = workload_of(4096, 4096, a="row", b="col"), set()
    for first in (tokens, 9):
        choice._kept_menu.cache_clear()
        picks.add(choice.menu_for(workload, first).pick(tokens))
    assert len(picks) == 1


@products
def test_the_first_call_starts_on_every_kernel_but_its_own(built, ahead, product):
    for tokens in (1000, *COUNTS, 2, 16384):
        gemmgen.matmul(*product(tokens))
    (ranks,), _ = ahead.call_args
    assert ahead.call_count == 1
    assert built[0] not in ranks and set(built[1:]) <= ranks.keys() and len(ranks) < choice.MENU_SIZE


def test_a_prepared_weight_compiles_nothing_more(built, ahead):
    gemmgen.prepare(*forward(64))
    gemmgen.matmul(*forward(64))
    assert len(built) == 1 and not ahead.called


def workload_of(n, k, **layout):
    return pose(read_schedule({"dtype": "bf16", "layout": layout}), (1, n, k, 1), None)


def test_a_pick_is_the_fastest_of_the_menu_for_that_very_m():
    workload = workload_of(4096, 4096, a="row", b="col")
    menu, outlines = choice.menu_for(workload, 1), list(choice._menu(workload, None, 1))
    table = contenders(workload.schedule, workload.region).table(outlines)
    for m in (1, 250, 251, 1031, 2433, 16385, *COUNTS):
        assert menu.pick(m) == outlines[predict(table, workload, np.array([[float(m)]])).argmin()], m


@pytest.mark.parametrize(
    "shape", [(6144, 4096, 8192), (3072, 768, 16384), (768, 768, 32768), (16, 2048, 1500)]
)
def test_a_weight_gradient_loses_little_by_its_menu(shape):
    m, n, k = shape
    workload = workload_of(n, k, a="col", b="row")
    field, pick = contenders(workload.schedule, workload.region), choice.menu_for(workload, m).pick(k)
    best = next(time for each, time in field.in_order(workload, m) if sound_design(workload.schedule, each))
    assert predict(field.table([pick]), workload, np.array([[float(m)]]))[0, 0] <= 1.01 * best


@pytest.mark.parametrize("text", ["-1", "many", "1.5"])
def test_a_bad_number_of_workers_is_refused(built, monkeypatch, text):
    monkeypatch.setenv("GEMMGEN_COMPILE_WORKERS", text)
    with pytest.raises(UsageError, match=f"GEMMGEN_COMPILE_WORKERS must be a number.*{text}"):
        gemmgen.matmul(*forward(8))


@pytest.mark.parametrize(
    ("cores", "quota", "ranks", "workers"),
    [(2, "max", 1, 0), (8, "max", 1, 6), (64, "max", 1, 12), (64, "max", 8, 6), (64, "450000", 1, 3)],
)
def test_workers_take_the_cores_that_are_spare(monkeypatch, tmp_path, cores, quota, ranks, workers):
    (path := tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    monkeypatch.setattr(background, "_QUOTA", path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    monkeypatch.delenv("GEMMGEN_COMPILE_WORKERS")
    assert background.worker_count() == workers


def test_an_outer_product_takes_the_layout_that_needs_no_copy(built, monkeypatch):
    monkeypatch.setattr(selection, "_pick", spy := mock.Mock(wraps=selection._pick))
    gemmgen.matmul(empty(256, 1), empty(1, 32))
    with pytest.warns(UserWarning, match="repacks"):
        gemmgen.matmul(empty(256, 1), empty(1, 32), schedule={"tile": [64, 32, 64]})
    assert [call.args[0].layout.along_k for call in spy.call_args_list] == [(False, False), (True, True)]

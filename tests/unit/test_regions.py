"""Small, narrow, deep and unaligned products get kernels of their own kind."""

import pytest

from gemmgen.completion import choice
from gemmgen.completion.complete import complete, pose
from gemmgen.completion.explain import explain
from gemmgen.language.reader import read_schedule
from gemmgen.lowering.plan import lower

GRADIENT = {"a": "col", "b": "row"}


def completed(shape, batch=1, **fields):
    return complete(read_schedule({"dtype": "fp16", "shape": shape, **fields}), batch=batch)


def launches(schedule, batch=1):
    return [(x["role"], x["blocks"]) for x in explain(schedule, *lower(schedule), batch, None)["launches"]]


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_tiny_matrices_get_a_tiny_tile(arch):
    schedule = completed((10, 7, 24), 60_000, arch=arch)
    assert (schedule.mma, schedule.tile[:2], schedule.warps) == ("mma_sync", (16, 16), (1, 1))


@pytest.mark.parametrize(("tokens", "width"), [(100, 8), (210, 4), (81, 2)])
def test_unaligned_attention_is_read_in_place(tokens, width):
    schedule = completed((tokens, 64, tokens), 900, layout="row")
    assert schedule.load_bytes == (width, 16)
    assert [role for role, _ in launches(schedule, 900)] == ["product"]


@pytest.mark.parametrize("shape", [(32, 32, 400_000), (64, 192, 150_000)])
def test_a_long_k_fills_the_gpu(shape):
    (_, blocks), (role, _) = launches(completed(shape, layout=GRADIENT))
    assert blocks >= 120 and role == "summing"


@pytest.mark.parametrize("given", [{"mma": "wgmma"}, {"stages": 4}, {"batch_invariant": True}], ids=str)
def test_a_schedule_that_says_how_keeps_the_usual_family(given):
    schedule = completed((10, 7, 25), 60_000, **given)
    assert (schedule.mma, schedule.load_bytes) == ("wgmma", None)


def test_a_promise_of_alignment_gets_no_narrow_loads():
    assert completed((100, 64, 100), 900, layout="row", alignment=16).load_bytes is None


@pytest.mark.parametrize("layout", ["row", GRADIENT], ids=str)
def test_the_tokens_do_not_change_a_region(layout):
    schedule = read_schedule({"dtype": "fp16", "layout": layout})
    shapes = [(tokens, 20, 50) if layout == "row" else (50, 20, tokens) for tokens in (1, 49, 4096, 10**6)]
    (menu,) = {choice.menu_for(pose(schedule, (*shape, 64), None), shape[0]) for shape in shapes}
    assert 1 < len({menu.pick(tokens) for tokens in range(1, 3000, 7)}) <= choice.MENU_SIZE

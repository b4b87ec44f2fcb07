"""Inputs that have broken other GEMM kernels, and promises about bits, on the emulator."""

import pickle

import pytest

import gemmgen
from tests.cases.building import compile_for_hopper
from tests.cases.edges import EDGES, INVARIANT, batch_invariance
from tests.cases.problems import CaseProblem
from tests.cases.running import run_problem
from tests.fake_gpu.driver import FakeDriver


def test_every_check_can_be_sent_to_the_gpus_worker():
    checks = [edge.check for edge in EDGES.values()]
    assert all(map(callable, pickle.loads(pickle.dumps(checks))))


@pytest.mark.parametrize("name", [name for name, edge in EDGES.items() if not edge.large])
def test_edge(device, name):
    EDGES[name].check(compile_for_hopper(EDGES[name].schedule))


@pytest.mark.parametrize("name", INVARIANT)
def test_a_row_has_the_same_bits_at_every_m(device, name):
    row_counts, k = ((1, 2, 16, 17, 64, 65, 200, 512), 2048) if name == "bf16" else ((1, 65, 300), 528)
    batch_invariance(name, row_counts, 256, k)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tile": "128x128x24"}, "K is 24.* 32 would work"),
        ({"tile": "128x256x64", "stages": 5}, "245,760 B.* 232,448 B; stages: 4 would work"),
        ({"tile": "256x256x64", "warps": "8x1"}, r"needs \d+ registers"),
    ],
)
def test_a_kernel_that_cannot_work_is_refused(fields, message):
    with pytest.raises(gemmgen.ScheduleError, match=message):
        gemmgen.compile({"dtype": "bf16", **fields})


@pytest.mark.parametrize(("dtype", "room"), [("bf16", 45), ("int8", 140), ("fp64", 40)])
def test_a_kernel_of_its_own_adds_up_many_slices(device, dtype, room, monkeypatch):
    monkeypatch.setattr(FakeDriver, "resident_clusters", lambda *_: room)
    fields = {"dtype": dtype, "mma": "mma_sync", "tile": "16x48x32", "warps": "1x1", "scheduler": "stream_k"}
    kernel = compile_for_hopper(fields | {"warp_specialization": "none"})
    for tiles in (1, 2):
        run_problem(kernel, CaseProblem(15, 48 * tiles, 32 * 14 * room - 3, forms=("dense",)), seed=tiles)

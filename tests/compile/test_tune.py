"""`tune`, what it saves for `matmul`, and `bench --compare`, on the stand-in."""

import json
import shutil
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import gemmgen
from gemmgen.api import selection
from gemmgen.completion import tunings
from gemmgen.completion.complete import complete
from gemmgen.errors import UnavailableError
from gemmgen.language.reader import read_schedule
from gemmgen.language.writer import to_mapping
from gemmgen.measure import trial
from gemmgen.measure.machine import describe_gpu
from gemmgen.resources import cache_dir, data_dir
from gemmgen.runtime import driver
from gemmgen.tuning import journal, space
from tests.embedding import tools
from tests.fake_gpu.commands import invoke
from tests.fake_gpu.numpy_runner import needs_compiler
from tests.fake_gpu.tuning import CANDIDATES

pytestmark = needs_compiler
SHAPE = ("--shape", "16x64x64")
GPU = "Fake H100"
ROOT = Path(__file__).parents[2]


@pytest.fixture
def races(monkeypatch):
    """The device, the schedules and whether cuBLAS ran, for each."""
    seen, measure = [], trial.measure

    def spy(problem, candidates, options):
        seen.append(
            (options.device, [each.artifact.manifest.schedule for each in candidates], options.cublas)
        )
        return measure(problem, candidates, options)

    monkeypatch.setattr(trial, "measure", spy)
    return seen


def tune(*arguments, status=0):
    return invoke("tune", "--debug", "-o", "best.yaml", *arguments, status=status)


def pace(fake, microseconds):
    """Of a kernel's schedule and M."""
    fake.runner.seconds_of = lambda manifest, shape: (
        1e-6 * microseconds(read_schedule(manifest.schedule), shape[-2])
    )


def untuned(m=16, **fields):
    given = read_schedule({"dtype": "bf16", "shape": [m, 64, 64], **fields})
    return complete(given, gpu=describe_gpu())


def picked(m=16, n=64, batch=1, **fields):
    given = read_schedule({"dtype": "bf16", "shape": [m, n, 64], **fields})
    return selection.complete_for(given, batch=batch)


def bare(schedule):
    return replace(schedule, shape=None, name="gemm", variants=())


def save(m=16, least_m=16, fixed=(), is_general=True, **fields):
    """A result that the model would never pick."""
    schedule = to_mapping(untuned(m, **{"stages": 2, "raster": 6, **fields}))
    tunings.save_tunings(GPU, [tunings.Tuning(m, 64, 64, 1, least_m, schedule, list(fixed), is_general)])


def test_the_fastest_sound_kernel_is_written_saved_and_run(fake):
    fake.built.fates = {1: "errs", 2: "spills", 3: "faults"}
    pace(fake, lambda x, m: {1: 1, 2: 1, 3: 1, 6: 2}.get(fake.built.index(bare(x)), 4))
    output = tune(*SHAPE)
    assert bare(read_schedule("best.yaml")) == fake.built[6] and read_schedule("best.yaml").name == "best"
    comments = [line for line in Path("best.yaml").read_text().splitlines() if line.startswith("#")]
    assert GPU in comments[0] and "16x64x64: 2.00 us, 2.000x untuned, 2.500x cuBLAS" in comments[-1]
    assert "passed over 1" in output and "wrong" in output and "ILLEGAL_ADDRESS" in output
    assert not list(cache_dir().glob("journals-*/*"))

    compiled = len(fake.built)
    (row,) = json.loads(invoke("bench", *SHAPE, "--json", "-"))["rows"]
    assert bare(read_schedule(row["schedule"])) == fake.built[6] and row["us"] == pytest.approx(2)
    assert len(fake.built) == compiled
    assert "N = 64, K = 64" in (info := invoke("info")) and "M = 16" in info and "calibration shipped" in info
    assert bare(complete(read_schedule({"dtype": "bf16", "shape": [16, 64, 64]}))) != fake.built[6]


def test_the_untuned_pick_stays_unless_clearly_beaten(fake):
    pace(fake, lambda x, m: 4 if bare(x) == bare(untuned()) else 3.99)
    tune(*SHAPE, "--no-save")
    assert bare(read_schedule("best.yaml")) == bare(untuned())
    assert not tunings.tunings_paths(GPU)[0].exists()


def test_fixed_fields_are_kept_and_free_ones_refined(fake):
    Path("mine.yaml").write_text("dtype: bf16\ntile: 256x64x64\nshape: 999x64x64\n")
    deepest = untuned(tile="256x64x64").stages
    pace(fake, lambda x, m: 1 if x.tile != (256, 64, 64) else 3 + 0.1 * abs(x.stages - (deepest - 2)))
    assert "fix the same fields" in tune("mine.yaml", "--m", "16", "--set", "raster=4")
    winner = read_schedule("best.yaml")
    assert (winner.name, winner.stages, winner.shape) == ("mine", deepest - 2, (16, 64, 64))
    assert {(x.tile, x.raster) for x in fake.built if bare(x) != bare(untuned())} == {((256, 64, 64), 4)}
    assert picked() == untuned() and picked(tile="256x64x64", raster=4).stages == deepest - 2


def test_a_wrong_untuned_pick_is_replaced_and_all_wrong_is_a_failure(fake):
    fake.built.fates = {0: "errs"}
    tune(*SHAPE)
    assert (
        bare(read_schedule("best.yaml")) != fake.built[0] and "x untuned" not in Path("best.yaml").read_text()
    )
    before = Path("best.yaml").read_text()
    assert "no kernel passed" in tune(*SHAPE, "--set", "name=errs", status=1)
    assert "GB of GPU memory" in tune("--shape", "99999x99999x64", status=2)
    assert Path("best.yaml").read_text() == before


def test_the_least_budget_runs_one_heat_and_the_final(fake, races):
    tune(*SHAPE, "--seconds", "0.001")
    assert [with_cublas for _, _, with_cublas in races] == [False, True]


def test_near_duplicates_wait(fake, monkeypatch):
    monkeypatch.setattr(space, "MOST_CANDIDATES", 60)
    first = space.list_candidates(read_schedule({"dtype": "bf16"}), 1, None)[:8]
    assert len({(x.warp_specialization, x.scheduler, *sorted(x.tile)) for x in first}) >= 5


def test_like_gpus_share_the_heats_through_one_reference(fake, races):
    fake.names = [GPU, "Other", GPU]
    # The third is twice as fast, so its kernels would all win on time alone.
    pace(fake, lambda x, m: (3 if fake.built.index(bare(x)) == 1 else 4) / (2 if races[-1][0] else 1))
    assert f"2 x {GPU}" in tune(*SHAPE)
    assert bare(read_schedule("best.yaml")) == fake.built[1]
    assert {where for where, _, _ in races} == {0, 2} and races[-1][::2] == (0, True)
    assert all(schedules[0] == races[0][1][0] for _, schedules, _ in races)


def test_a_gpu_without_memory_is_left_out(fake, monkeypatch):
    fake.names = [GPU, GPU]
    monkeypatch.setattr(fake, "free_memory", lambda: 0 if fake.context_device() else 1 << 30)
    output = tune(*SHAPE)
    assert "going on without GPU 1" in output and "left out a kernel" not in output


def test_only_the_same_search_resumes(fake, races, monkeypatch):
    spy = trial.measure

    def interrupt_the_final(problem, candidates, options):
        if options.cublas:
            raise KeyboardInterrupt
        return spy(problem, candidates, options)

    with monkeypatch.context() as patch:
        patch.setattr(trial, "measure", interrupt_the_final)
        assert "will resume" in tune(*SHAPE, status=130)
    assert not Path("best.yaml").exists()
    quick = "--seconds", "0.001"
    assert "Resuming" not in tune(*SHAPE, *quick, "--batch", "2")
    with monkeypatch.context() as patch:
        patch.setattr(journal.resources, "program_digest", lambda: "another")
        assert "Resuming" not in tune(*SHAPE, *quick)
        patch.undo()
        patch.setattr(fake, "names", ["Fake H200"])
        assert "Resuming" not in tune(*SHAPE, *quick)
    races.clear()
    assert "Resuming after" in tune(*SHAPE) and len(races) == 1


@pytest.mark.parametrize(("how", "status"), [(signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_a_signal_during_a_hang_loses_only_that_heat(fake, how, status):
    arguments = "tune", *SHAPE, "-o", Path("again.yaml").resolve()
    command = [sys.executable, "-m", "tests.fake_gpu.tuning", str(CANDIDATES - 2), *arguments]
    with subprocess.Popen(command, cwd=ROOT) as process:
        while not list(cache_dir().glob("journals-*/*.journal")) and process.poll() is None:
            time.sleep(0.05)
        time.sleep(0.3)
        process.send_signal(how)
        assert process.wait(10) == status
    assert "Resuming after 4 timed" in tune(*SHAPE)


_C_PROGRAM = """
import sys
from pathlib import Path
import gemmgen
from tests.embedding import stand_in
from tests.embedding.binding import CArray, link_launchers

stand_in.set_context(stand_in.PRIMARY_CONTEXT)
(launcher,) = link_launchers([sys.argv[1]], Path(sys.argv[2]))
launcher.load()
kernel = gemmgen.load(launcher.folder)
places = dict(a=1 << 40, b=2 << 40, out=3 << 40)
for m in (1, 16, 17, 5000):
    args = launcher.args(m=m, n=64, k=64, **{name: CArray(place) for name, place in places.items()})
    launcher.launch(args, 4 << 40, 1 << 30)
    shapes = (m, 64), (64, 64), (m, 64)
    a, b, out = (gemmgen.DeviceArray(*each, "bf16", device=0) for each in zip(places.values(), shapes))
    kernel(a, b.T, out=out, workspace=gemmgen.DeviceArray(4 << 40, 1 << 30, "int8", device=0))
    print(*(line.split()[1].rstrip(",") for line in stand_in.take_record() if line.startswith("launch")))
"""


def test_a_list_of_m_gives_variants_that_dispatch_from_python_and_c(fake, tmp_path):
    fields = {"tile": "64x64x64", "scheduler": "persistent", "cluster": "1x1", "swap_ab": "false"}
    deepest = untuned(**fields).stages
    pace(fake, lambda x, m: 2 if x.stages == deepest - (m <= 16) else 4)
    settings = [word for item in fields.items() for word in ("--set", "=".join(item))]
    tune("--m", "64,8,16", "--n", "64", "--k", "64", *settings)
    written = read_schedule("best.yaml")
    assert [(x.when, x.schedule.stages) for x in written.variants] == [("m <= 16", deepest - 1)]
    assert (written.stages, written.shape) == (deepest, (64, 64, 64))
    assert [(x.least_m, x.m) for x in tunings.read_tunings(tunings.tunings_paths(GPU)[0])] == [
        *((8, 8), (9, 16), (33, 64))
    ]
    if missing := tools.missing_tool():
        pytest.skip(missing)
    command = sys.executable, "-c", _C_PROGRAM, tmp_path / "best.yaml", tmp_path
    lines = tools.run(*command, env=tools.build_stand_in(tmp_path), cwd=ROOT).splitlines()
    assert lines == ["best_v1_kernel best_v1_kernel"] * 2 + ["best_kernel best_kernel"] * 2


def test_text_stays_in_its_comment(fake):
    fake.names = ["H100\nstages: 1\u2028raster: 2\x85tile: 3"]
    tune(*SHAPE, "--seconds", "0.001", "--epilogue", "relu(acc\n + 1)")
    assert read_schedule("best.yaml").stages > 1 and Path("best.yaml").read_text().isascii()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-o absent/best.yaml", "no folder absent"),
        ("-o .", "directory"),
        ("-o -", "file's name"),
        ("-o /dev/null", "ordinary file"),
        ("-o " + "x" * 300, "cannot be written"),
        ("mine.yaml -o mine.yaml", "being tuned"),
        ("mine.yaml", "variants=null"),
        ("--m 1 --n 8,16 --k 8", "one N and one K"),
        ("--m 1", "add --n and --k"),
        ("--n 8 --k 8 --m " + ",".join(map(str, range(1, 70))), "limit is 65"),
        ("--set tile=128x256x64 --set stages=50", "stages"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_usage_is_refused_before_the_gpu_is_sought(fake, monkeypatch, arguments, cause):
    monkeypatch.setattr(driver, "device_count", None)
    variants = "variants: [{when: m < 9, stages: 2}]" * (cause == "variants=null")
    Path("mine.yaml").write_text(f"dtype: bf16\n{variants}")
    assert cause in invoke("tune", "-o", "best.yaml", *arguments.split(), status=2)


def test_without_a_gpu_the_status_is_3(fake, monkeypatch):
    def refuse():
        raise UnavailableError("no NVIDIA driver is installed")

    monkeypatch.setattr(driver, "device_count", refuse)
    assert invoke("tune", "-o", "best.yaml", status=3) == "error: no NVIDIA driver is installed\n"


# Saved results


def test_a_saved_result_serves_only_calls_that_agree_with_it(fake):
    save(least_m=9)
    for call in ({}, {"m": 9}, {"stages": 2}, {"batch_invariant": False}):
        assert picked(**call).raster == 6, call
    others = [
        *({"m": 8}, {"m": 17}, {"n": 72}, {"batch": 2}, {"dtype": "fp16"}, {"layout": "row"}),
        *({"epilogue": "relu"}, {"stages": 3}, {"batch_invariant": True}, {"max_sms": 2}),
        {"dtype": {"a": "bf16", "b": "bf16", "out": "fp32"}},
    ]
    for call in others:
        assert picked(**call).raster != 6, call

    save(32, 32, alignment=16)
    save(48, 48, ["mma", "batch_invariant"], mma="mma_sync", batch_invariant=True)
    assert picked(32).raster != 6 and picked(32, alignment=16).raster == 6
    assert picked(48, batch_invariant=True).mma == "wgmma"


def test_prepare_compiles_the_saved_kernel(fake, monkeypatch):
    monkeypatch.setattr(selection, "_prepared", {})
    save()
    a, b = (gemmgen.DeviceArray.empty(shape, "bf16") for shape in ((4, 64), (64, 64)))
    gemmgen.prepare(a, b.T, m=[16, 17])
    assert sorted(key.raster == 6 for key in selection._prepared) == [False, True]


def test_tuners_at_once_lose_nothing_and_a_second_result_replaces_the_first(fake):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda m: save(m, m), range(1, 17)))
    save(raster=10)
    assert len(tunings.read_tunings(tunings.tunings_paths(GPU)[0])) == 16 and picked().raster == 10


def test_results_in_the_cache_are_read_and_outlive_it_after_the_next_save(fake, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("GEMMGEN_DATA_DIR", str(cache_dir()))
        save(), save(32, 32)
    former = tunings.tunings_paths(GPU)[1]
    content = former.read_bytes()
    assert picked().raster == 6 and f"2 in {former}" in invoke("info") and not data_dir().exists()
    save(raster=10)
    assert (picked().raster, picked(32).raster, former.read_bytes()) == (10, 6, content)
    shutil.rmtree(former.parent)
    tunings._by_weight.cache_clear()
    assert (picked().raster, picked(32).raster) == (10, 6)


def test_the_data_folder_is_apart_from_the_cache(monkeypatch):
    monkeypatch.delenv("GEMMGEN_DATA_DIR")
    monkeypatch.setenv("XDG_DATA_HOME", "/somewhere")
    assert tunings.tunings_paths(GPU)[0] == Path("/somewhere/gemmgen/tunings/fake-h100.json")
    monkeypatch.setenv("XDG_DATA_HOME", "")
    assert data_dir() == Path.home() / ".local/share/gemmgen"


@pytest.mark.parametrize(
    "text", ['{"format": 1, "tunings": [{"m"', '{"format": 1, "tunings": [3]}', '{"format": 2}']
)
def test_an_unreadable_file_warns_once_and_is_not_lost(fake, text):
    path = tunings.tunings_paths(GPU)[0]
    path.parent.mkdir(parents=True)
    path.write_text(text)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert picked() == untuned() and picked(17) == untuned(17)
    assert len(caught) == 1 and str(path) in str(caught[0].message)
    assert "passed over" in invoke("info")
    assert ("not saved" in tune(*SHAPE, "--seconds", "0.001")) == ("2" in text)
    assert text in [each.read_text() for each in path.parent.iterdir()]


def test_a_saved_schedule_that_is_no_longer_legal_is_passed_over(fake):
    save()
    path = tunings.tunings_paths(GPU)[0]
    path.write_text(path.read_text().replace('"stages": 2', '"stages": 999'))
    with pytest.warns(UserWarning, match="tune it again"):
        assert picked() == untuned()


# bench --compare


@pytest.fixture
def old(fake):
    invoke("bench", "--m", "16,8", "--n", "64", "--k", "64", "--json", "old.json")
    return json.loads(Path("old.json").read_text())


def compare(*arguments, status=0):
    return invoke("bench", "--compare", "old.json", *arguments, status=status)


def rewrite(report, **changes):
    Path("old.json").write_text(json.dumps({**report, "rows": [row | changes for row in report["rows"]]}))


def test_a_slowdown_beyond_the_noise_gives_status_1(fake, old):
    assert "1 same, 1 new, 1 not run" in compare(*SHAPE, "--shape", "24x64x64")
    pace(fake, lambda x, m: 4.3)
    output = compare(*SHAPE, status=1)
    assert "SLOWER" in output and "+7.5%" in output
    compare(*SHAPE, "--threshold", "8")
    rewrite(old, spread=0.3)
    compare(*SHAPE)
    rewrite(old, us=2, cublas_best_us=2.3)  # the whole machine was faster
    compare(*SHAPE)
    rewrite(old, us=9)
    assert "1 faster" in compare(*SHAPE)
    rewrite(old, baseline=None)
    assert "By time" in compare(*SHAPE)
    rewrite(old, baseline=None, us=3.5)
    compare(*SHAPE, status=1)


def test_a_row_that_no_longer_runs_gives_status_1(fake, old):
    rewrite(old, target="stages=99")
    assert "BROKEN" in compare(*SHAPE, "--sweep", "stages=2,99", status=1)


def test_the_old_report_is_replaced_only_by_one_that_passes(fake, old):
    pace(fake, lambda x, m: 8)
    assert "left as it was" in compare(*SHAPE, "--json", "./old.json", status=1)
    assert json.loads(Path("old.json").read_text()) == old
    pace(fake, lambda x, m: 2)
    compare(*SHAPE, "--json", "old.json")
    assert json.loads(Path("old.json").read_text())["rows"][0]["us"] == pytest.approx(2)


def test_what_cannot_be_compared_is_refused(fake, old):
    assert "none of these rows" in compare(*SHAPE, "--dtype", "fp16", status=2)
    assert "without --sustained" in compare(*SHAPE, "--sustained", status=2)
    assert "an input" in compare(*SHAPE, "--csv", "old.json", status=2)
    assert "0 to 1000" in compare(*SHAPE, "--threshold", "nan", status=2)
    assert "needs --compare" in invoke("bench", "--threshold", "3", status=2)
    rewrite({**old, "complete": False})
    assert "cut short" in compare(*SHAPE)
    fake.names = ["Fake H200"]
    assert "another GPU" in compare(*SHAPE, status=2)
    rewrite({**old, "format": 2})
    assert "format 2" in compare(*SHAPE, status=2)
    for changes in ({"us": float("nan")}, {"us": "4"}, {"samples": 0}, {"cublas_best_us": None}, {"m": [1]}):
        rewrite(old, **changes)
        assert "damaged" in compare(*SHAPE, status=2)
    Path("old.json").unlink()
    assert "No such file" in compare(*SHAPE, status=2)


def test_a_quantized_weight_is_tuned_apart_from_others(fake):
    tune("decode_int4", *SHAPE, "--set", "stages=3")
    (tuning,) = tunings.read_tunings(tunings.tunings_paths(GPU)[0])
    assert "bf16/int4" in tuning.describe_weight() and "groups of 128" in tuning.describe_weight()
    gpu = describe_gpu()
    for size, is_covered in ((128, True), (64, False)):
        asked = read_schedule(
            "decode_int4", {"shape": SHAPE[1], "stages": 3, "group_size": size, "arch": "sm_90a"}
        )
        assert (tunings.with_saved_tuning(asked, 1, gpu) != asked) == is_covered

"""`verify`, `bench`, `tune` and `explain` on gates, several outputs, block scales and groups."""

import json
from itertools import product
from pathlib import Path

import pytest
import yaml

from gemmgen.completion.tunings import with_saved_tuning
from gemmgen.errors import UsageError
from gemmgen.language.reader import read_schedule
from gemmgen.measure import timer
from gemmgen.measure.machine import describe_gpu
from gemmgen.measure.suites import read_suite
from tests.fake_gpu.checking import problem_of
from tests.fake_gpu.commands import invoke
from tests.fake_gpu.numpy_runner import needs_compiler
from tests.gpu.test_verifier_fused import EVERYTHING, GATED, TWO

pytestmark = needs_compiler
SHAPE = ("--shape", "16x256x128")
SCALED = ("--dtype", "e4m3", "--scaling", "block")
ALL_AT_ONCE = (*SCALED, "--groups", "4", "--epilogue", EVERYTHING["epilogue"])


@pytest.fixture(autouse=True)
def schedules(fake):
    Path("grouped.yaml").write_text("dtype: bf16\ngrouped: true\n")
    Path("scaled.yaml").write_text("dtype: e4m3\nscaling: block\n")


def bench(*arguments, status=0):
    output = invoke(
        "bench", "--debug", *arguments, "--seconds", "1e-5", "--json", "report.json", status=status
    )
    return output, json.loads(Path("report.json").read_text())["rows"]


@pytest.mark.parametrize(
    ("arguments", "traffic", "remark"),
    [
        (("--epilogue", GATED), 2 * (16 * 128 + 128 * 256 + 256 + 2 * 16 * 128) + 4 * 128, "cannot fuse"),
        (("--epilogue", TWO["epilogue"]), 2 * (16 * 128 + 128 * 256 + 256 + 2 * 16 * 256), "cannot fuse"),
        (SCALED, 16 * 128 + 128 * 256 + 4 * (16 + 2) + 2 * 16 * 256, "plain FP8 product"),
        (("--dtype", "{a: bf16, b: int4}"), 2 * 16 * 128 + 256 * (64 + 2) + 2 * 16 * 256, "16-bit weights"),
        (("--groups", "3"), 2 * (16 * 128 + 3 * 128 * 256 + 16 * 256) + 4 * 3, "no baseline"),
        (("--groups", "20"), 2 * (16 * 128 + 16 * 128 * 256 + 16 * 256) + 4 * 20, "in 20 groups"),
    ],
)
def test_bench_counts_the_work_and_names_the_baseline(arguments, traffic, remark):
    output, (row,) = bench(*SHAPE, *arguments)
    assert row["status"] == "ok" and remark in output
    assert row["baseline"] == (None if "--groups" in arguments else "plain")
    assert row["tflops"] * row["us"] * 1e6 == pytest.approx(2 * 16 * 256 * 128)
    assert row["gb_per_s"] * row["us"] * 1e3 == pytest.approx(traffic)


def test_all_at_once_is_reported_and_told_apart_from_other_rows():
    output, (row,) = bench(*SHAPE, *ALL_AT_ONCE, "--baseline", "numpy")
    assert (row["status"], row["batch"], row["groups"], row["scaling"]) == ("ok", 1, 4, "block")
    assert (row["schedule"]["scaling"], row["schedule"]["grouped"]) == ("block", True)
    assert "e4m3 block-scaled" in output and len(row["checks"]) == 4 and row["numpy_us"] > 0
    assert "1 same" in invoke("bench", *SHAPE, *ALL_AT_ONCE, "--compare", "report.json")
    for other in (("--groups", "5"), ("--scaling", "none")):
        output = invoke("bench", *SHAPE, *ALL_AT_ONCE, *other, "--compare", "report.json", status=2)
        assert "timed none of these rows" in output


def test_a_report_without_the_keys_of_groups_and_scaling_is_of_plain_rows():
    bench(*SHAPE)
    report = json.loads(Path("report.json").read_text())
    del report["rows"][0]["groups"], report["rows"][0]["scaling"]
    Path("old.json").write_text(json.dumps(report))
    assert "1 same" in invoke("bench", *SHAPE, "--compare", "old.json")


def test_a_grouped_schedule_has_eight_groups_unless_told():
    assert "in 8 groups" in invoke("verify", "grouped.yaml", *SHAPE)
    for arguments, groups in (((), 8), (("--groups", "32"), 32)):
        report = json.loads(invoke("explain", "grouped.yaml", *SHAPE, *arguments, "--json"))
        assert report["problem"] == {"m": 16, "n": 256, "k": 128, "batch": 1, "groups": groups}
        assert report["counts"]["flops"] == 2 * 16 * 256 * 128


def test_every_command_keeps_a_schedules_gather_and_its_groups_along_k(fake):
    arguments = ("expert_gradients", "--shape", "16x32x200", "--groups", "5")
    report = json.loads(invoke("explain", *arguments, "--json"))
    assert report["outputs"][0]["shape"] == [5, 16, 32] and report["counts"]["flops"] == 2 * 16 * 32 * 200
    assert [each["role"] for each in report["launches"]] == ["sorting", "product"]
    output, (row,) = bench(*arguments)
    assert (row["status"], row["groups"], row["groups_along"], row["gather"]) == ("ok", 5, "k", "b")
    traffic = 2 * (16 * 200 + 200 * 32 + 5 * 16 * 32) + 4 * (200 + 5)
    assert row["gb_per_s"] * row["us"] * 1e3 == pytest.approx(traffic)
    output = invoke("tune", *arguments, "--seconds", "0.01", "-o", "tuned.yaml")
    assert "16x32x200 in 5 groups along K, b gathered" in output
    winner = yaml.safe_load(Path("tuned.yaml").read_text())
    assert (winner["grouped"], winner["gather"]) == ("k", "b")
    for gather, is_served in (("b", True), ("none", False)):
        asked = read_schedule("expert_gradients", {"arch": "sm_90a", "shape": "16x32x200", "gather": gather})
        assert (with_saved_tuning(asked, 5, describe_gpu()) != asked) == is_served


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("verify --groups 0", "--groups: must be a whole number"),
        ("verify --groups 4 --batch 2", "takes no batch"),
        ("verify grouped.yaml --batch 2", "takes no batch"),
        ("explain grouped.yaml --batch 2", "takes no batch"),
        ("verify --scaling blocks", "block"),
        ("verify --scaling block --shape 8x8x8", "FP8"),
        ("verify --epilogue swiglu --shape 8x1x8", "N to be a multiple of 2, and it is 1"),
        ("verify scaled.yaml --epilogue swiglu --shape 8x128x128", "N to be a multiple of 256"),
    ],
)
def test_what_cannot_run_is_refused(arguments, cause):
    assert cause in invoke(*arguments.split(), status=2)


def test_a_suite_has_columns_for_scaling_and_groups():
    Path("mine.csv").write_text("m,n,k,dtype,Scaling,Groups\n8,16,16,fp8,Block,\n8,8,8,,,3\n8,8,8,,,\n")
    _, rows = bench("--suite", "mine.csv")
    assert [(row["scaling"], row["groups"]) for row in rows] == [("block", None), (None, 3), (None, None)]
    Path("bad.csv").write_text("m,n,k,batch,groups,scaling\n8,8,8,2,3\n8,8,8,,0\n8,8,8,,,row\n")
    with pytest.raises(UsageError, match=r"(?s):2: has both a batch and groups.*:3: groups: .*:4: scaling: "):
        read_suite("bad.csv")


def test_a_built_folder_refuses_other_groups_and_scaling():
    invoke("build", "scaled.yaml", "-o", "out")
    output = invoke("verify", "out/scaled", *SHAPE, "--scaling", "none", "--groups", "2", status=2)
    assert "was built with block scales and without groups" in output


def test_idle_experts_count_against_memory_but_not_as_traffic(monkeypatch):
    monkeypatch.setattr(timer, "_MOST_SETS", 200)
    problem = problem_of((2, 4096, 4096), 256, grouped=True)
    assert problem.bytes == pytest.approx(2 * 2 * 4096**2, rel=0.01)
    assert timer.count_sets(problem, describe_gpu()) == 1


def test_what_tune_finds_for_groups_is_what_grouped_matmul_runs(fake):
    def seconds_of(manifest, shape):
        return 4e-6 if not fake.built or manifest.schedule["tile"] == list(fake.built[0].tile) else 2e-6

    fake.runner.seconds_of = seconds_of
    output = invoke("tune", *SHAPE, *ALL_AT_ONCE, "--seconds", "0.01", "-o", "tuned.yaml")
    assert "16x256x128 in 4 groups: 2.00 us, 2.000x untuned" in output
    winner = yaml.safe_load(Path("tuned.yaml").read_text())
    assert (winner["grouped"], winner["scaling"]) == (True, "block")
    _, (row,) = bench(*SHAPE, *ALL_AT_ONCE)
    assert row["schedule"]["tile"] == winner["tile"]


def test_a_saved_tuning_serves_only_its_own_kind_of_problem(fake):
    invoke("tune", *SHAPE, *SCALED, "--groups", "4", "--seconds", "0.01", "-o", "tuned.yaml")
    for scaling, grouped, count in product(("block", "none"), (True, False), (4, 5)):
        fields = {
            "arch": "sm_90a",
            "dtype": "e4m3",
            "shape": SHAPE[1],
            "scaling": scaling,
            "grouped": grouped,
        }
        asked = read_schedule(fields)
        is_served = with_saved_tuning(asked, count, describe_gpu()) != asked
        assert is_served == ((scaling, grouped, count) == ("block", True, 4))

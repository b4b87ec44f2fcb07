"""`verify`, `bench`, `tune` and `info`, each in a process of its own."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml


def gemmgen(*arguments):
    command = [sys.executable, "-m", "gemmgen", "--debug", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_info_names_the_gpu(gpu):
    assert gpu.name in gemmgen("info")


def test_verify_runs_a_schedule_on_an_odd_shape():
    assert " ok " in gemmgen("verify", "residual", "--shape", "129x257x191")


def test_verify_runs_every_fused_feature_at_once():
    epilogue = "pre: gate + bias[group, gate]; out: silu(pre) * up"
    features = "--dtype", "e4m3", "--scaling", "block", "--groups", "9", "--epilogue", epilogue
    assert " ok " in gemmgen("verify", "--shape", "700x512x400", *features)


def test_bench_runs_the_shipped_fused_schedules():
    names = "swiglu", "mlp_train", "fp8_block", "experts"
    report = json.loads(
        gemmgen("bench", *names, "--shape", "272x512x384", "--seconds", "0.02", "--json", "-")
    )
    assert [(row["target"], row["status"]) for row in report["rows"]] == [(name, "ok") for name in names]
    if report["machine"]["cublas"]:
        assert [row["baseline"] for row in report["rows"]] == ["plain", "plain", "plain", None]


def test_bench_times_matmul_beside_cublas():
    # Other tests share the GPU, so the times are only required to be possible.
    options = ["--shape", "16x1024x1024", "--epilogue", "bias_relu", "--interleave", "--seconds", "0.02"]
    report = json.loads(gemmgen("bench", *options, "--json", "-"))
    (row,) = report["rows"]
    assert 1e12 < report["machine"]["gpu"]["bandwidth"] < 6e12
    assert 0 < row["share_of_limit"] < 1, row
    assert 0 < row["clock_mhz"] < 2500, row
    if report["machine"]["cublas"]:
        assert row["baseline"] == "fused" and row["ratio"] > 0, row


def test_matmul_runs_what_tune_found_and_is_compared_with_before(tmp_path):
    tuned, report, shape = tmp_path / "tuned.yaml", tmp_path / "report.json", ("--shape", "512x1024x1024")
    bench = "bench", *shape, "--seconds", "0.02", "--json", report
    with ThreadPoolExecutor() as pool:
        before = pool.submit(gemmgen, *bench)
        assert "x untuned" in gemmgen("tune", *shape, "--seconds", "0.1", "-o", tuned)
        before.result()
    # Other tests share the GPU, so only a slowdown of many times could be believed.
    assert f"Against {report}: 1 " in gemmgen(*bench, "--compare", report, "--threshold", "1000")
    (row,) = json.loads(report.read_text())["rows"]
    winner = yaml.safe_load(tuned.read_text())
    assert all(row["schedule"][name] == winner[name] for name in ("tile", "stages", "cluster", "scheduler"))

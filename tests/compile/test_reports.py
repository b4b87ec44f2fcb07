"""A command's files replace no input, and a write that fails costs nothing else."""

import errno
import json
import os
from pathlib import Path

import pytest

from gemmgen.cli import job, tables
from gemmgen.resources import SCHEDULES, gpu_files, publish
from tests.fake_gpu.commands import invoke
from tests.fake_gpu.numpy_runner import needs_compiler

pytestmark = [needs_compiler, pytest.mark.usefixtures("fake")]
BENCH = ("bench", "--shape", "16x64x64", "--seconds", "0.001")


def fill_the_disk(monkeypatch, prefix):
    """Make each write to a file whose name starts so stop halfway."""
    write = Path.write_bytes

    def write_half(path, content):
        if not path.name.startswith(prefix):
            return write(path, content)
        write(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_half)


def files():
    return sorted(path.name for path in Path().iterdir() if path.is_file())


@pytest.mark.parametrize("lost", ["one.json", "two.csv", "three.svg"])
def test_a_failed_write_keeps_the_old_report_and_the_others_are_written(monkeypatch, lost):
    names = ["one.json", "three.svg", "two.csv"]
    for name in names:
        Path(name).write_text("old")
    monkeypatch.setattr(job, "_SAVE_SECONDS", -1)
    fill_the_disk(monkeypatch, Path(lost).stem)
    output = invoke(*BENCH, "--json", "one.json", "--csv", "two.csv", "--plot", "three.svg", status=1)
    assert f"{lost}: not written: No space left on device; the file is left as it was" in output
    assert files() == names
    assert [name for name in names if Path(name).read_text() == "old"] == [lost]


def test_the_rows_of_an_unfinished_run_go_beside_an_old_report(monkeypatch):
    Path("report.json").write_text("old")
    monkeypatch.setattr(job, "_SAVE_SECONDS", -1)
    fill_the_disk(monkeypatch, "report.json")
    output = invoke(*BENCH, "--json", "report.json", status=1)
    (partial,) = Path().glob("report.partial-*.json")
    assert Path("report.json").read_text() == "old" and partial.name in output
    assert json.loads(partial.read_text())["rows"][0]["status"] == "ok"


def test_a_failure_to_print_costs_no_report(monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "the terminal is gone")

    monkeypatch.setattr(tables, "print_rows", fail)
    invoke(*BENCH, "--json", "report.json", status=1)
    assert json.loads(Path("report.json").read_text())["complete"]


def test_links_permissions_long_names_and_devices_survive():
    (real := Path("x" * 250)).touch(mode=0o600)
    Path("link.json").symlink_to(real)
    invoke(*BENCH, "--json", "link.json", "--csv", os.devnull)
    assert Path("link.json").is_symlink() and real.stat().st_mode & 0o777 == 0o600
    assert json.loads(real.read_text())["complete"] and Path(os.devnull).is_char_device()


def test_a_report_replaces_no_input(monkeypatch):
    invoke("build", "gemm_bf16", "-o", ".")
    Path("gemm_bf16").rename("built")
    Path("mine.csv").write_text("m,n,k\n8,8,8\n")
    os.link("mine.csv", "hard.csv")
    Path("soft.json").symlink_to("built/gemm_bf16.json")
    publish(tunings := gpu_files("tunings", "Fake H100")[0], b"{}")
    monkeypatch.setattr(job, "Worker", None)  # nothing may be measured
    for path in (
        *("built/gemm_bf16.json", "built/../built/gemm_bf16.cubin", "built/gemm_bf16.h", "built/built.json"),
        *("soft.json", "hard.csv", str(tunings), str(SCHEDULES / "gemm_fp16.yaml")),
    ):
        output = invoke("bench", "built", "gemm_fp16", "--suite", "mine.csv", "--json", path, status=2)
        assert f"--json {path}: that is an input" in output
    assert "another output" in invoke(*BENCH, "--json", "-", "--csv", "-", status=2)
    assert "saved tunings" in invoke("calibrate", "--json", str(tunings), status=2)
    assert "saved tunings" in invoke("tune", "-o", str(tunings), status=2)


def test_a_report_replaces_no_header_and_no_other_kernels_file(monkeypatch):
    invoke("build", "gemm_bf16", "-o", "out")
    folder = Path("out/gemm_bf16")
    (folder / "mine.inc").write_text("// mine")
    (folder / "gemm_bf16.cuh").write_text(f'#include "mine.inc"\n{(folder / "gemm_bf16.cuh").read_text()}')
    invoke("build", str(folder))
    monkeypatch.setattr(job, "Worker", None)  # nothing may be measured
    for name in ("gemm_bf16.cuh", "mine.inc"):
        assert "that is an input" in invoke("bench", str(folder), "--csv", str(folder / name), status=2)
    for name in ("gemm_bf16.json", "gemm_bf16.cu", "gemm_bf16.h"):
        output = invoke("bench", "gemm_bf16", "--json", str(folder / name), status=2)
        assert "a file of a built kernel" in output

"""The wheel works away from the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import gemmgen

ROOT = Path(__file__).resolve().parents[2]


def test_an_installed_wheel_builds_a_shipped_schedule(tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel", reason="the dev extra has hatchling")
    (wheel,) = builders.WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    assert Path(wheel).name == f"gemmgen-{gemmgen.__version__}-py3-none-any.whl"
    shipped = set(zipfile.ZipFile(wheel).namelist())
    resources = [path for folder in ("templates", "schedules") for path in (ROOT / folder).rglob("*.*")]
    assert {f"gemmgen/{path.relative_to(ROOT)}" for path in resources} <= shipped
    stem = f"gemmgen-{gemmgen.__version__}"
    assert {name.split("/")[0] for name in shipped} == {"gemmgen", f"{stem}.dist-info", f"{stem}.data"}
    assert f"{stem}.data/data/share/cmake/gemmgen/gemmgen-config.cmake" in shipped

    # The dependencies come from this environment, so the test needs no network.
    site = tmp_path / "site"
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-index",
        "--no-deps",
        "--target",
        site,
        wheel,
    ]
    subprocess.run(pip, check=True)
    away = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}, "text": True}
    where = "from gemmgen.resources import TEMPLATES; print(TEMPLATES)"
    assert subprocess.check_output([sys.executable, "-c", where], **away) == f"{site}/gemmgen/templates\n"
    subprocess.run([site / "bin/gemmgen", "build", "mlp_up"], check=True, **away)
    assert gemmgen.load(tmp_path / "generated/mlp_up").name == "mlp_up"

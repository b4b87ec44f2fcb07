"""Which NVRTC is loaded, and that NVRTC 12 compiles what is shipped."""

import os

import pytest
from click.testing import CliRunner

from gemmgen.cli.build import build as build_command
from gemmgen.cli.info import info
from gemmgen.errors import UnavailableError, UsageError
from gemmgen.language.reader import read_schedule, shipped_schedules
from gemmgen.targets import TARGETS, target_for
from gemmgen.toolchain import installed
from gemmgen.toolchain.build import build
from gemmgen.toolchain.nvrtc import compile_source

EXTRA = r"pip install 'gemmgen\[cu12\]'"
SOURCE = 'extern "C" __global__ void nothing() {}'


@pytest.fixture
def machine(monkeypatch):
    """Pretends that there is such a driver, and only these compilers."""
    real = installed._compiler
    if not (real(12) and real(13)):
        pytest.skip("NVRTC 12 is not installed beside NVRTC 13; the dev extra has it")

    def pretend(driver=None, majors=(12, 13), chosen=""):
        monkeypatch.setattr(installed, "driver_cuda", lambda: driver)
        monkeypatch.setattr(installed, "_compiler", lambda major: real(major) if major in majors else None)
        monkeypatch.setenv("GEMMGEN_NVRTC", chosen)

    return pretend


@pytest.mark.parametrize(
    ("setting", "arch", "major"),
    [
        ({}, "sm_90a", 13),
        ({}, "sm_61", 12),
        ({"driver": (13, 0)}, "sm_75", 13),
        ({"driver": (13, 0)}, "sm_61", 12),
        ({"driver": (14, 1)}, "sm_80", 13),
        ({"driver": (12, 0)}, "sm_90a", 12),
        ({"driver": (12, 4), "majors": [13]}, "sm_90a", 13),  # for another machine
        ({"driver": (12, 4), "chosen": "13"}, "sm_90a", 13),
        ({"chosen": "12"}, "sm_90a", 12),
    ],
)
def test_the_compiler_suits_the_driver_and_the_arch(machine, setting, arch, major):
    machine(**setting)
    compiled = compile_source(SOURCE, arch)
    assert compiled.cuda == major and compiled.cubin.startswith(b"\x7fELF")


def test_the_cache_tells_the_compilers_apart(machine):
    cubins = []
    for chosen in ("12", "13", "12"):
        machine(chosen=chosen)
        cubins.append(compile_source(SOURCE, "sm_80").cubin)
    assert cubins[0] == cubins[2] != cubins[1]


@pytest.mark.parametrize(
    ("setting", "arch", "error", "message"),
    [
        ({"majors": [13]}, "sm_61", UnavailableError, f"cannot compile for sm_61.*{EXTRA}"),
        ({"chosen": "13"}, "sm_61", UnavailableError, "GEMMGEN_NVRTC=13 asks for, cannot compile"),
        ({"majors": [13], "chosen": "12"}, "sm_80", UnavailableError, f"cannot be loaded.*{EXTRA}"),
        ({"majors": []}, "sm_80", UnavailableError, r"pip install .*nvidia-cuda-nvrtc"),
        ({"chosen": "11"}, "sm_80", UsageError, "GEMMGEN_NVRTC must be 12 or 13"),
    ],
)
def test_a_missing_compiler_says_what_to_install(machine, setting, arch, error, message):
    machine(**setting)
    with pytest.raises(error, match=message):
        compile_source(SOURCE, arch)


def test_the_commands_name_the_extra_to_an_old_driver(machine, tmp_path):
    machine(driver=(12, 4), majors=[13])
    built = CliRunner().invoke(build_command, ["decode", "-o", str(tmp_path)])
    described = CliRunner().invoke(info)
    assert (built.exit_code, described.exit_code) == (0, 3)
    assert "gemmgen[cu12]" in built.output and "gemmgen[cu12]" in described.output
    machine(driver=(12, 4))
    assert "; also installed: 13." in CliRunner().invoke(info).output


CUDA_SHIPPED = [x for x in shipped_schedules() if read_schedule(x).backend != "cute"]


@pytest.mark.parametrize("name", CUDA_SHIPPED if os.environ.get("GEMMGEN_ALL_CASES") else CUDA_SHIPPED[::3])
def test_nvrtc_12_compiles_a_shipped_schedule(machine, name):
    machine(chosen="12")
    artifact = build(read_schedule(name))
    assert {module.cuda for module in artifact.manifest.modules} == {12}
    assert artifact.warnings == ()


def test_fp32_builds_for_pascal(machine):
    machine()
    artifact = build(read_schedule({"dtype": "fp32", "arch": "sm_61"}))
    assert (artifact.manifest.modules[0].cuda, artifact.warnings) == (12, ())
    static = {report.symbol: report.static_shared_bytes for report in artifact.reports}
    for launch in artifact.manifest.variants[0].launches:
        assert launch.shared_bytes + static[launch.symbol] <= TARGETS["sm_61"].shared_bytes
        assert (launch.cluster, launch.programmatic) == ((1, 1, 1), False)
        assert all(parameter.type != "tensor_map" for parameter in launch.parameters)


def test_a_gpu_gets_the_newest_target_that_runs_on_it():
    expected = {
        (6, 0): None,
        (7, 0): None,
        (6, 2): None,
        (8, 7): None,
        (10, 1): None,
        (9, 1): None,
        (10, 3): "sm_100",
        (12, 1): "sm_120",
    }
    expected |= {target.capability: arch for arch, target in TARGETS.items()}
    assert {each: getattr(target_for(each), "arch", None) for each in expected} == expected

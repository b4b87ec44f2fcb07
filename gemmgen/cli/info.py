"""`gemmgen info`."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import click

import gemmgen
from gemmgen.cli.options import debug_option
from gemmgen.errors import UnavailableError, UsageError
from gemmgen.targets import TARGETS, Gpu

_MOST_WEIGHTS = 20  # that are listed


@click.command()
@debug_option
def info() -> None:
    """Describe the GPU, the libraries, the folders and what is saved in them, and say what is missing."""
    from gemmgen.language.reader import shipped_schedules
    from gemmgen.measure import cublas
    from gemmgen.measure.machine import describe_gpu
    from gemmgen.measure.suites import shipped_suites
    from gemmgen.resources import cache_dir, data_dir
    from gemmgen.runtime import driver
    from gemmgen.toolchain.cute import installed_version

    def show(title: str, value: object) -> None:
        click.echo(f"{title:<12}{value}")

    def probe(title: str, describe: Callable[[], str]) -> UnavailableError | None:
        try:
            show(title, describe())
        except UnavailableError as error:
            show(title, f"missing: {error}")
            return error
        return None

    gpus: list[Gpu] = []  # once it is found

    def gpu() -> str:
        found = describe_gpu()
        show("driver", "CUDA {}.{}".format(*driver.driver_version()))
        arch = found.require_arch()
        gpus.append(found)
        processors = f"{found.sm_count} SMs at up to {found.sm_clock_mhz:.0f} MHz"
        memory = f"{found.memory_bytes / 2**30:.0f} GiB at {found.bandwidth / 1e12:.2f} TB/s"
        return f"{found.name}, {arch}, {processors}, {memory}"

    show("gemmgen", gemmgen.__version__)
    needed = (
        probe("GPU", gpu),
        probe("NVRTC", lambda: _describe_nvrtc(*(each.require_arch() for each in gpus))),
    )
    probe("cuBLAS", cublas.version)
    show(
        "matplotlib",
        "installed" if find_spec("matplotlib") else "missing; for --plot: pip install matplotlib",
    )
    show("CuTe DSL", installed_version() or "missing; for backend: cute: pip install 'gemmgen[cute]'")
    show("cache", cache_dir())
    show("data", data_dir())
    for each in gpus:
        show("calibration", _describe_calibration(each))
        for index, line in enumerate(_describe_tunings(each)):
            show("" if index else "tunings", line)
    show("schedules", ", ".join(shipped_schedules()))
    show("suites", ", ".join(shipped_suites()))
    if any(needed):
        raise click.exceptions.Exit(UnavailableError.exit_status)


def _describe_calibration(gpu: Gpu) -> str:
    from gemmgen.model.calibration import calibration_for

    calibration = calibration_for(gpu, TARGETS[gpu.require_arch()])
    if calibration.gpu is None:
        return "none, so the datasheet's figures; `gemmgen calibrate` makes one"
    error = f", median error {calibration.median_error:.1%}" if calibration.median_error else ""
    return f"{calibration.path or 'shipped'}, measured on {calibration.gpu}{error}"


def _describe_tunings(gpu: Gpu) -> list[str]:
    from gemmgen.completion.tunings import tunings_paths

    lines = [line for path in tunings_paths(gpu.name) for line in _describe_tunings_in(path)]
    return lines or ["none; `gemmgen tune` saves them"]


def _describe_tunings_in(path: Path) -> list[str]:
    from gemmgen.completion.tunings import read_tunings

    try:
        tunings = read_tunings(path)
    except (UsageError, OSError) as error:
        return [f"passed over: {error}"]
    if not tunings:
        return []
    weights: dict[str, list[str]] = {}
    for tuning in sorted(tunings, key=lambda each: (each.n, each.k, each.m)):
        weights.setdefault(tuning.describe_weight(), []).append(
            f"{tuning.least_m}-{tuning.m}" if tuning.least_m < tuning.m else str(tuning.m)
        )
    lines = [f"{weight}: M = {', '.join(ms)}" for weight, ms in weights.items()]
    rest = [f"and {len(lines) - _MOST_WEIGHTS} more"] if len(lines) > _MOST_WEIGHTS else []
    return [f"{len(tunings)} in {path}", *lines[:_MOST_WEIGHTS], *rest]


def _describe_nvrtc(arch: str | None = None) -> str:
    from gemmgen.toolchain.installed import driver_cuda, driver_objection, find_compiler, installed_compilers

    version = find_compiler(arch).version
    if objection := driver_objection(version[0], driver_cuda()):
        raise UnavailableError(objection)
    others = [each.version for each in installed_compilers() if each.version != version]
    return "; also installed: ".join("{}.{}".format(*each) for each in (version, *others))

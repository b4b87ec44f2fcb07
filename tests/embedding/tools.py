"""Compiling and running C against whichever libcuda.so.1 the process would load."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from gemmgen.cli.main import main
from gemmgen.language.reader import read_schedule
from gemmgen.toolchain.artifact import write_artifact
from gemmgen.toolchain.build import build

ROOT = Path(__file__).resolve().parents[2]
WARNINGS = ("-Wall", "-Wextra", "-pedantic", "-Werror")


def run(*command, **options) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, f"{result.args} gave {result.returncode}:\n{result.stdout}{result.stderr}"
    return result.stdout


def cuda_include() -> Path | None:
    """The folder of cuda.h: in the dev extra's wheel, or else in a CUDA toolkit."""
    roots = [Path(folder, "nvidia/cu13") for folder in sys.path]
    roots += [Path(root) for root in (os.environ.get("CUDA_HOME"), "/usr/local/cuda") if root]
    if nvcc := shutil.which("nvcc"):
        roots.append(Path(nvcc).resolve().parents[1])
    return next((root / "include" for root in roots if (root / "include/cuda.h").is_file()), None)


def missing_tool() -> str | None:
    if not (shutil.which("cc") and shutil.which("c++")):
        return "there is no C and C++ compiler"
    return None if cuda_include() else "there is no cuda.h; install the dev extra"


def libcuda() -> Path:
    """The driver's own file, since a machine need not have the libcuda.so that -lcuda looks for."""
    ctypes.CDLL("libcuda.so.1")
    maps = Path("/proc/self/maps").read_text().splitlines()
    return next(Path(line.split(maxsplit=5)[5]) for line in maps if "/libcuda.so" in line)


def export(schedule, parent: Path) -> Path:
    return write_artifact(build(read_schedule(schedule)), parent)


def export_library(name: str, parent: Path, *arguments) -> Path:
    """The arguments are those of `gemmgen build`, but a dict stands for a schedule file."""
    words = []
    for number, argument in enumerate(arguments):
        if isinstance(argument, dict):
            (path := parent / f"schedule_{number}.yaml").write_text(json.dumps(argument))
        words.append(str(path if isinstance(argument, dict) else argument))
    result = CliRunner().invoke(main, ["build", *words, "--library", name, "-o", str(parent)])
    assert result.exit_code == 0, result.output
    return parent / name


def launcher_of(folder: Path) -> Path:
    return folder / f"{folder.name}.c"


def link(output: Path, *arguments) -> Path:
    """Strict C99, as the launchers promise."""
    flags = ["-std=c99", "-O2", *WARNINGS, "-isystem", cuda_include()]
    run("cc", *flags, *arguments, libcuda(), "-lm", "-o", output)
    return output


def build_stand_in(folder: Path) -> dict[str, str]:
    """Returns an environment in which it is the driver."""
    flags = ["-std=gnu11", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-isystem", cuda_include()]
    run("cc", *flags, Path(__file__).with_name("stand_in.c"), "-o", folder / "libcuda.so.1")
    paths = filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
    return {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(paths)}


def c_example(scratch: Path) -> list:
    """Builds the example, and returns the command that runs it."""
    folder = export("mlp_up", scratch)
    return [link(scratch / "example", ROOT / "examples/c/main.c", launcher_of(folder), f"-I{folder}")]


def manifest_example(scratch: Path) -> list:
    # With -I -S, nothing but the standard library can be imported.
    script = ROOT / "examples/manifest/launch.py"
    return [sys.executable, "-I", "-S", script, export("mlp_up", scratch) / "mlp_up.json"]


def _build_with_cmake(project: Path, scratch: Path, *options: str) -> None:
    command = f"-DGEMMGEN={sys.executable};-m;gemmgen"
    run("cmake", "-S", project, "-B", scratch, command, *options)
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    run("cmake", "--build", scratch, env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)})


def cmake_example(scratch: Path) -> list:
    _build_with_cmake(ROOT / "examples/cmake", scratch, f"-DCUDA_cuda_driver_LIBRARY={libcuda()}")
    return [scratch / "update_example"]


def build_without_toolkit(project: Path, scratch: Path) -> None:
    modules = f"-DCMAKE_MODULE_PATH={Path(__file__).with_name('cmake')}"
    driver = f"-DDRIVER={libcuda()}", f"-DDRIVER_INCLUDE={cuda_include()}"
    own = f"-Dgemmgen_DIR={ROOT}/cmake"  # an installed copy may be older
    _build_with_cmake(project, scratch, modules, own, *driver)


def llama_example(scratch: Path) -> list:
    build_without_toolkit(ROOT / "examples/llama", scratch)
    return [scratch / "llama_block"]

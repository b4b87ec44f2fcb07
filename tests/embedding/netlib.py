"""Netlib's testers of the level 3 BLAS, from Debian's package libblas-test, run through examples/blas."""

import os
import re
from pathlib import Path

from tests.embedding import tools

# Where the package is installed or unpacked, together with libblas3 and libgfortran5.
ROOT = Path(os.environ.get("GEMMGEN_NETLIB_ROOT") or "/").absolute()
FOLDER = next((path.parent for path in ROOT.glob("usr/lib/*/blas/xblat3d")), None)
MISSING = "needs Debian's libblas-test; GEMMGEN_NETLIB_ROOT may say where it is unpacked"


def link_glue(library: Path) -> Path:
    sources = tools.ROOT / "examples/blas/fortran.c", tools.launcher_of(library)
    return tools.link(library.parent / "gemm.so", "-O0", "-shared", "-fPIC", f"-I{library}", *sources)


def run_tester(letter: str, preload: str, sizes: list[int], scratch: Path) -> str:
    """Runs the tester of SGEMM or of DGEMM on its own input, with these sizes, and returns its summary."""
    lines = (FOLDER / f"{letter}blat3.in").read_text().splitlines()
    place = next(index for index, line in enumerate(lines) if "NUMBER OF VALUES OF N" in line)
    lines[place : place + 2] = str(len(sizes)), " ".join(map(str, sizes))
    given = re.sub(r"(?m)^([SD](?!GEMM)\w+ +)T", r"\1F", "\n".join(lines) + "\n")  # only GEMM is tested
    paths = filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(FOLDER), str(FOLDER.parent)])
    environment = {**os.environ, "LD_PRELOAD": preload, "LD_LIBRARY_PATH": os.pathsep.join(paths)}
    tools.run(FOLDER / f"xblat3{letter}", input=given, cwd=scratch, env=environment)
    return (scratch / f"{letter}blat3.out").read_text()

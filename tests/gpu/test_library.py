"""Generated libraries: the C++ example, NAME_gemm with Netlib's testers, and GEMMGEN_LIBRARY."""

import os
import re
import shutil
import sys

import pytest

from gemmgen.runtime import driver
from gemmgen.runtime.context import on_device
from gemmgen.runtime.device_array import DeviceArray
from tests.embedding import blas_rules, netlib, tools
from tests.embedding.library_binding import CLibrary

pytestmark = pytest.mark.skipif(bool(tools.missing_tool()), reason=tools.missing_tool() or "")


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_a_llama_block_runs_from_cpp_and_from_python_with_no_compiler(tmp_path):
    assert re.fullmatch(r"0 of \d+ elements are wrong\n", tools.run(*tools.llama_example(tmp_path)))
    server = {**os.environ, "GEMMGEN_LIBRARY": str(tmp_path / "generated/llama")}
    assert "first call of down" in tools.run(
        sys.executable, "-m", "benchmarks.library.first_calls", env=server, cwd=tools.ROOT
    )


def check_netlib(library, scratch):
    glue = str(netlib.link_glue(library))
    for letter in "sd":
        summary = netlib.run_tester(letter, glue, [0, 1, 2, 7, 33, 65], scratch)
        assert "GEMM  PASSED THE TESTS OF ERROR-EXITS" in summary, summary
        assert "GEMM  PASSED THE COMPUTATIONAL TESTS ( 17496 CALLS)" in summary, summary


def test_gemm_follows_blas(tmp_path):
    """It is one test, so that one process builds the library."""
    folder = tools.export_library("blas", tmp_path, "--suite", tools.ROOT / "examples/blas/products.csv")

    def to_device(host):
        return (array := DeviceArray.from_numpy(host)), array.address

    def from_device(array):
        driver.synchronize()
        return array.numpy()

    with on_device(0):
        library = CLibrary(folder, "-O0").load()
        for dtype in blas_rules.TYPES:
            blas_rules.check_gemm(library, dtype, ["NN", "nT", "Cn", "tc"], to_device, from_device)
        library.unload()
    if not netlib.FOLDER:
        pytest.skip(f"passed against NumPy, and the rest {netlib.MISSING}")
    check_netlib(folder, tmp_path)

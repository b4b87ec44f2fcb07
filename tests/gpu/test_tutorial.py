"""The tutorial, as a reader would follow it. With -s this prints each command and its output."""

import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

from tests.docs.pages import ROOT, read_page
from tests.embedding import tools

pytestmark = pytest.mark.skipif(bool(tools.missing_tool()), reason=tools.missing_tool() or "")

TUTORIAL = read_page(ROOT / "docs/tutorial.md")


def reader_environment(folder):
    """Supplies the `gemmgen` command, cuda.h and libcuda.so, which a checkout and a driver need not have."""
    command = folder / "gemmgen"
    # CUDA_HOME is set for the C compiler, and must not change which NVRTC and cuBLAS gemmgen finds.
    cuda_home = shlex.quote(os.environ.get("CUDA_HOME", ""))
    command.write_text(
        f'#!/bin/sh\nCUDA_HOME={cuda_home} exec {shlex.quote(sys.executable)} -m gemmgen "$@"\n'
    )
    command.chmod(0o755)
    (folder / "libcuda.so").symlink_to(tools.libcuda())

    environment = {**os.environ, "CUDA_HOME": str(tools.cuda_include().parent)}
    for name, first in {"PATH": folder, "LIBRARY_PATH": folder, "PYTHONPATH": ROOT}.items():
        environment[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))
    return environment


def run_block(block, folder, environment):
    result = subprocess.run(
        ["sh", "-ec", block.text],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=120,
    )
    print("", *(f"$ {line}" for line in block.text.splitlines()), result.stdout, sep="\n", end="", flush=True)
    return result


def output_of(results, command):
    (output,) = (result.stdout for block, result in results.items() if command in block.text)
    return output


def test_the_tutorial(gpu, tmp_path, tmp_path_factory):
    if gpu.capability != (9, 0):
        pytest.skip("the tutorial builds for Hopper")
    environment = reader_environment(tmp_path_factory.mktemp("tools"))
    TUTORIAL.save_files(tmp_path)
    # Every block runs before any is judged, so that a failure still shows the output of all.
    results = {block: run_block(block, tmp_path, environment) for block in TUTORIAL.code("sh")}
    for block, result in results.items():
        assert result.returncode == (2 if block.shows_error else 0), f"{block.place}: {result.stdout}"

    assert len(re.findall(r" ok\b", output_of(results, "gemmgen verify"))) == 2

    # A row of the sweep that is refused leaves the exit status at 0, so each must show a time.
    timed = re.findall(r" tile=(\S+) +[\d,]+\.\d", output_of(results, "gemmgen bench"))
    assert timed == ["128x192x64", "128x256x64", "64x64x64"]

    m, n = np.ogrid[:2, :8]
    printed = np.loadtxt(output_of(results, "./app").splitlines())
    np.testing.assert_array_equal(printed, np.maximum(16 * (m + 1) * (n - 3) + n, 0))

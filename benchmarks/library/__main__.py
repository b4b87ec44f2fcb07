"""A library of a Llama block's bf16 products: its first calls, and its speed beside matmul's.

Run it from the repository's root as `python -m benchmarks.library`. It needs a GPU and PyTorch.
`python -m benchmarks.c_overhead --library` times a library's launch from C.
"""

import functools
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

import gemmgen
from benchmarks.fused import BASELINE, race
from benchmarks.library.first_calls import LINES
from gemmgen.measure.problem import Options, Problem
from gemmgen.measure.products import list_products
from gemmgen.measure.suites import read_suite
from gemmgen.measure.trial import queue_of
from gemmgen.runtime import driver
from gemmgen.runtime.context import on_device
from tests.embedding import tools

TOKENS = (1, 16, 128, 512, 4096)
SECONDS = 0.1


def race_products(folder: Path, suite: Path) -> list[float]:
    """Prints and returns matmul's time over the library's, for each product and number of tokens."""
    library, ratios = gemmgen.load(folder), []
    with on_device(0) as context:
        for product in list_products(read_suite(str(suite))):
            for tokens in TOKENS:
                shape, epilogue = product.shape_for(tokens), product.schedule.epilogue
                operands = {
                    x.name: torch.randn(shape[:2], device="cuda").bfloat16() for x in epilogue.operands
                }
                contenders = {
                    BASELINE: functools.partial(gemmgen.matmul, epilogue=epilogue.text, **operands),
                    "library": functools.partial(library[product.name], **operands),
                }
                problem = Problem.of(replace(product.schedule, shape=shape))
                timings, differences, _ = race(
                    queue_of(context), problem, contenders, Options(seconds=SECONDS)
                )
                if not differences["library"] <= 0.01:
                    sys.exit(f"{product.name} at {tokens} tokens differs from matmul's result")
                theirs, ours = (timings[label].seconds * 1e6 for label in contenders)
                ratios.append(theirs / ours)
                print(f"{product.name:14} {tokens:5} {theirs:9.1f} {ours:9.1f} {ratios[-1]:6.3f}", flush=True)
    return ratios


def main() -> None:
    gpu = driver.device_info(0)
    with tempfile.TemporaryDirectory() as scratch:
        (suite := Path(scratch, "products.csv")).write_text("\n".join(LINES))
        # As on a build machine, the kernels are chosen for the arch and not for this very GPU.
        folder = tools.export_library("llama", Path(scratch), "--suite", suite, "--arch", gpu.require_arch())
        print(gpu.name, flush=True)
        server = {**os.environ, "GEMMGEN_LIBRARY": str(folder), "GEMMGEN_CACHE_DIR": f"{scratch}/cache"}
        subprocess.run([sys.executable, "-m", "benchmarks.library.first_calls"], env=server, check=True)
        print(f"{'product':14} {'M':>5} {'matmul us':>9} {'library':>9} {'ratio':>6}")
        ratios = race_products(folder, suite)
    print(f"matmul's time over the library's: {min(ratios):.3f} to {max(ratios):.3f}")


main()

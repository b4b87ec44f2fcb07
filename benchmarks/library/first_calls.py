"""Times the first call of each of a Llama block's bf16 products, in a new process that has started CUDA."""

import csv
import time
from pathlib import Path

from gemmgen import DeviceArray, matmul
from gemmgen.runtime import driver
from gemmgen.runtime.context import on_device

_EXAMPLE = Path(__file__).resolve().parents[2] / "examples/llama/products.csv"
LINES = [line for line in _EXAMPLE.read_text().splitlines() if "int4" not in line and line[:1] != "#"]


def main() -> None:
    with on_device(0):
        for row in csv.DictReader(LINES):
            m, n, k = (int(row[size]) for size in "mnk")
            x, weight = DeviceArray.empty((m, k), "bf16"), DeviceArray.empty((n, k), "bf16")
            operands = (
                {"residual": DeviceArray.empty((m, n), "bf16")} if "residual" in row["epilogue"] else {}
            )
            start = time.perf_counter()
            matmul(x, weight.T, epilogue=row["epilogue"] or None, **operands)
            driver.synchronize()
            print(f"first call of {row['name']}: {(time.perf_counter() - start) * 1e3:.1f} ms")
    if "libnvrtc" in Path("/proc/self/maps").read_text():
        raise SystemExit("the compiler was loaded")


if __name__ == "__main__":
    main()

"""gemmgen: a GEMM compiler. Importing it starts no CUDA and imports no array library."""

import importlib
from typing import TYPE_CHECKING

from gemmgen.errors import ArtifactError, Error, OutOfMemoryError, ScheduleError, UnavailableError, UsageError

if TYPE_CHECKING:
    from gemmgen.api.functions import compile, grouped_matmul, load, matmul, prepare
    from gemmgen.language.schedule import Schedule
    from gemmgen.runtime.device_array import DeviceArray
    from gemmgen.runtime.kernel import Kernel
    from gemmgen.runtime.taken import take
    from gemmgen.runtime.weights import PackedWeight, pack, quantize

__version__ = "0.2.0"

__all__ = [
    "ArtifactError",
    "DeviceArray",
    "Error",
    "Kernel",
    "OutOfMemoryError",
    "PackedWeight",
    "Schedule",
    "ScheduleError",
    "UnavailableError",
    "UsageError",
    "compile",
    "grouped_matmul",
    "load",
    "matmul",
    "pack",
    "prepare",
    "quantize",
    "take",
]

# Imported on first use, so that the command line does not pay for NumPy and the CUDA bindings.
_HOMES = {
    **dict.fromkeys(("compile", "grouped_matmul", "load", "matmul", "prepare"), "api.functions"),
    **dict.fromkeys(("PackedWeight", "pack", "quantize"), "runtime.weights"),
    "DeviceArray": "runtime.device_array",
    "Kernel": "runtime.kernel",
    "Schedule": "language.schedule",
    "take": "runtime.taken",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'gemmgen' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"gemmgen.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

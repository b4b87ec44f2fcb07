"""A GPU's weights, and the file that holds them."""

import json
import math
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from gemmgen.errors import UsageError
from gemmgen.model.weights import Weights
from gemmgen.resources import SCHEDULES, gpu_files, publish
from gemmgen.targets import DEFAULT_ARCH, Gpu, Target

FORMAT = 1
SHIPPED = SCHEDULES / "calibration" / "h100.json"
_SHIPPED_PARTS = ("H100", "H200", "H800")  # one processor
_MOST_BYTES = 1 << 20
_MOST_WEIGHT = 1e9  # beyond any fit; the estimate raises times to the eighth power
# Where mma_sync is the chip's own instruction, and nothing is known of its power limit.
_DATASHEET = {"mma_sync": 1.15, "mma_sync_fp64": 1.15, "throttling": 1e-6}


@dataclass(frozen=True)
class Calibration:
    weights: Weights
    gpu: str | None  # that it was measured on; None if only the datasheet speaks for this chip
    median_error: float | None = None  # of predicted times, on shapes that were kept out of the fit
    path: Path | None = None  # None if it is not the user's own
    own_rates: bool = True  # False: the weights are factors on the rates of the arch's part, not the GPU's


def calibration_path(gpu: str) -> Path:
    """Returns where a new calibration is written."""
    return gpu_files("calibration", gpu)[0]


def write_calibration(calibration: Calibration, path: Path) -> None:
    weights = {name: float(f"{value:.4g}") for name, value in calibration.weights._asdict().items()}
    content = {"format": FORMAT, "gpu": calibration.gpu, "median_error": calibration.median_error}
    fitted = {"own_rates": calibration.own_rates, "weights": weights}
    publish(path, json.dumps({**content, **fitted}, indent=2).encode() + b"\n")
    calibration_for.cache_clear()


def read_calibration(path: Path, defaults: Weights) -> Calibration:
    """A weight that the file lacks takes its default, and one that the model lacks is ignored."""
    try:
        with path.open("rb") as file:
            content = json.loads(file.read(_MOST_BYTES))
        if content["format"] != FORMAT:
            raise UsageError(f"{path} has format {content['format']!r}, and this gemmgen reads {FORMAT}")
        known = {name: float(value) for name, value in content["weights"].items() if name in Weights._fields}
        for name, value in known.items():
            if not 0 < value <= _MOST_WEIGHT:
                raise ValueError(f"{name} must be above 0 and at most {_MOST_WEIGHT:g}")
        error = None if content.get("median_error") is None else float(content["median_error"])
        if error is not None and not 0 <= error < math.inf:
            raise ValueError("median_error must be a number of at least 0")
        own_rates = content.get("own_rates") is True
        return Calibration(defaults._replace(**known), str(content["gpu"]), error, path, own_rates)
    except UsageError:
        raise
    except (OSError, ValueError, OverflowError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} is no calibration file ({error!r})") from error


@cache
def calibration_for(gpu: Gpu, target: Target) -> Calibration:
    """Returns the user's calibration of this GPU, or else the shipped one, adapted to the chip."""
    shipped = read_calibration(SHIPPED, Weights())
    for path in filter(Path.is_file, gpu_files("calibration", gpu.name) if gpu.is_present else ()):
        try:
            return read_calibration(path, shipped.weights)
        except UsageError as error:
            warnings.warn(f"{error}; passing it over. `gemmgen calibrate` writes a new one", stacklevel=1)
    if target.arch != DEFAULT_ARCH:
        return Calibration(shipped.weights._replace(**_DATASHEET), None)
    if gpu.is_present and not any(part in gpu.name for part in _SHIPPED_PARTS):
        return Calibration(shipped.weights, None)
    return Calibration(shipped.weights, shipped.gpu, shipped.median_error)

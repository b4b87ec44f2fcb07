"""Runs cases through a kernel's exported C launcher."""

from pathlib import Path
from typing import Any

from gemmgen import DeviceArray, Kernel
from gemmgen.manifest.signature import (
    A_SCALES,
    B_SCALES,
    INDEX,
    OFFSETS,
    SOURCE_LINES,
    ArgumentSpec,
    stored_signature,
)
from gemmgen.runtime import driver
from gemmgen.runtime.context import on_device
from gemmgen.toolchain.artifact import read_artifact
from tests.cases.problems import NAMES
from tests.cases.running import run_case
from tests.cases.schedules import CHOICES, SCHEDULES
from tests.embedding.binding import CArray, CScales, Launcher, link_launchers

# C takes no stride between the elements of a line.
PROBLEMS = tuple(name for name in NAMES if name not in ("negative_strides", "zero_strides"))
_FIELDS = ("mma", "epilogue", "scheduler", "input", "swap_ab", "grouped")


def _sample() -> list[str]:
    """Picks few of Hopper's reducing schedules that have every value of _FIELDS among them."""
    values = {
        name: {(field, choice[field]) for field in _FIELDS}
        for name, choice in CHOICES.items()
        if name.startswith("reducing_") and choice["chip"][0] == "sm_90a"
    }
    names, wanted = [], set().union(*values.values())
    while wanted:
        names.append(max(values, key=lambda name: len(values[name] & wanted)))
        wanted -= values[names[-1]]
    return names


EXPORTED = [*_sample(), "gathered_rows", "gathered_k"]


def _member(spec: ArgumentSpec, array: DeviceArray) -> CArray | CScales:
    batch_stride = array.strides[0] if len(array.shape) > len(spec.axes) else 0
    if spec.scaled:
        return CScales(array.address, *array.strides[-2:], batch_stride)
    ld = array.strides[-2 if spec.layout == "row" else -1] if spec.is_matrix else 0
    return CArray(array.address, ld, batch_stride)


class ExportedKernel(Kernel):
    """Takes a case's calls as a Kernel does, and passes them to the C launcher."""

    def __init__(self, launcher: Launcher) -> None:
        super().__init__(read_artifact(launcher.folder))
        self._launcher = launcher

    def _args(self, a: DeviceArray, b: DeviceArray, **given: Any) -> Any:
        given |= {"a": a, "b": b, OFFSETS: given.get("offsets")}
        given[A_SCALES], given[B_SCALES] = given.get("block_scales", (None, None))
        fields = {"m": a.shape[-2], "n": b.shape[-1], "k": a.shape[-1]}
        fields["batch"] = max(x.shape[0] if len(x.shape) == 3 else 1 for x in (a, b))
        if given[OFFSETS] is not None:
            fields["batch"] = given[OFFSETS].shape[0]
        if name := self.artifact.manifest.gather:
            taken = given[name]
            given[name], given[INDEX] = taken.array.T if taken.is_transposed else taken.array, taken.index
            fields[SOURCE_LINES] = taken.array.shape[0]
        self._dense = {}
        for spec in stored_signature(self.artifact.manifest).arguments:
            if spec.is_bare:
                self._dense[spec.name] = DeviceArray.from_numpy(given[spec.name].numpy())
                fields[spec.label] = self._dense[spec.name].address
            else:
                value = given[spec.name]
                fields[spec.label] = value if spec.role == "scalar" else _member(spec, value)
        return self._launcher.args(**fields)

    def workspace_size(self, a: DeviceArray, b: DeviceArray, **given: Any) -> int:
        return self._launcher.workspace_size(self._args(a, b, **given))

    def __call__(self, a: DeviceArray, b: DeviceArray, workspace: Any = None, **given: Any) -> None:
        args, room = self._args(a, b, **given), ()
        driver.synchronize()
        if workspace is not None:
            room = workspace.address, workspace.nbytes
            self._launcher.workspace_init(*room)
        self._launcher.launch(args, *room)
        driver.synchronize()


def check_exported(schedule: str, scratch: Path) -> None:
    (launcher,) = link_launchers([SCHEDULES[schedule] | {"name": "exported"}], scratch)
    with on_device(0):
        kernel = ExportedKernel(launcher.load())
        for problem in PROBLEMS:
            run_case(kernel, schedule, problem)
        launcher.unload()

"""The products that `gemmgen.load` gives for a library."""

import functools
import os
from dataclasses import replace

from gemmgen.errors import UnavailableError
from gemmgen.language.messages import listed
from gemmgen.language.reader import read_schedule
from gemmgen.language.schedule import Schedule
from gemmgen.manifest.index import ProductEntry
from gemmgen.manifest.signature import stored_signature
from gemmgen.runtime import driver
from gemmgen.runtime.kernel import Launchable
from gemmgen.runtime.problem import CallProblem
from gemmgen.targets import TARGETS
from gemmgen.toolchain.artifact import Artifact
from gemmgen.toolchain.library import LibraryFolder


class _ProductKernels:
    warns_of_repack, heeds_gradients = False, True

    def __init__(self, library: LibraryFolder, entry: ProductEntry) -> None:
        self._entry = entry
        self._kernels = {
            number: _named(library.kernel(number), entry.name)
            for arch in entry.chips
            for number in entry.kernels_on(arch)
        }
        self.signature = stored_signature(self._kernels[entry.first_kernel].manifest)

    def artifact_for(self, problem: CallProblem) -> Artifact:
        entry, gpu = self._entry, driver.device_info(problem.device)
        usable = [arch for arch, x in TARGETS.items() if arch in entry.chips and x.runs_on(gpu.capability)]
        if not usable:
            raise UnavailableError(
                f"product {entry.name} has kernels for {listed(entry.chips, 'and')}, "
                f"but GPU {problem.device} ({gpu.name}) needs {gpu.require_arch()}"
            )
        return self._kernels[entry.kernel_for(usable[-1], problem.sizes)]

    def partial_schedule(self, problem: CallProblem) -> Schedule:
        return self._schedule

    @functools.cached_property
    def _schedule(self) -> Schedule:
        return read_schedule(self._entry.schedule, {"name": self._entry.name})


def _named(artifact: Artifact, name: str) -> Artifact:
    """A refused call's message then names the product."""
    return replace(artifact, manifest=replace(artifact.manifest, name=name))


class LibraryProduct(Launchable):
    """It is called like a Kernel, and runs the one that the library holds for the call's GPU and sizes."""

    def __init__(self, library: LibraryFolder, entry: ProductEntry) -> None:
        super().__init__(_ProductKernels(library, entry))
        self.name, self._arches = entry.name, list(entry.chips)

    def __repr__(self) -> str:
        return f"<gemmgen product {self.name} for {listed(self._arches, 'and')}>"


def load_library(folder: str | os.PathLike[str]) -> dict[str, LibraryProduct]:
    """Reads and checks every kernel, so that a rebuild of the folder cannot affect a later call."""
    library = LibraryFolder(folder)
    return {entry.name: LibraryProduct(library, entry) for entry in library.index.products}

"""Finds `matmul`'s kernels in the libraries that `GEMMGEN_LIBRARY` names."""

import functools
import os
import threading
from collections.abc import Mapping
from typing import Any

from gemmgen.completion.contract import LIMITING_FIELDS, TUNED_FIELDS, contract_of
from gemmgen.errors import UnavailableError, UsageError
from gemmgen.language.messages import listed
from gemmgen.language.reader import read_schedule
from gemmgen.language.schedule import Schedule
from gemmgen.language.writer import to_mapping
from gemmgen.manifest.expressions import evaluate
from gemmgen.manifest.index import ProductEntry
from gemmgen.runtime import dispatch, driver
from gemmgen.runtime.call import check_device
from gemmgen.runtime.problem import CallProblem
from gemmgen.toolchain.artifact import Artifact
from gemmgen.toolchain.library import LibraryFolder

VARIABLE = "GEMMGEN_LIBRARY"

_lock = threading.RLock()


class _Preloaded:
    """Serves one arch from one library, until the first fault."""

    def __init__(self, path: str, arch: str) -> None:
        self._path, self._arch = path, arch
        self._contracts: dict[str, Schedule] = {}
        self._has_failed = False

    @functools.cached_property
    def _library(self) -> LibraryFolder:
        library = LibraryFolder(os.path.expanduser(self._path))
        if self._arch not in (held := library.index.arches):
            raise UnavailableError(
                f"it is built for {listed(held, 'and')}, and this GPU needs --arch {self._arch}"
            )
        return library

    def find(self, schedule: Schedule, problem: CallProblem) -> Artifact | None:
        if self._has_failed:
            return None
        contract = contract_of(schedule)  # whose errors are the call's own
        try:
            return self._search(contract, schedule, problem)
        except (UsageError, UnavailableError) as error:
            self._has_failed = True
            dispatch.warn(f"passing over {VARIABLE}={self._path}, so kernels are compiled as usual: {error}")
            return None

    def _search(self, contract: Schedule, schedule: Schedule, problem: CallProblem) -> Artifact | None:
        sizes, products = problem.sizes, self._library.index.products
        fitting = [
            each for each in products if self._arch in each.chips and each.sizes.items() <= sizes.items()
        ]
        for product in sorted(fitting, key=lambda each: -len(each.sizes)):
            if self._contract(product) == contract:
                artifact = self._library.kernel(product.kernel_for(self._arch, sizes))
                if _obeys(artifact.manifest.schedule, schedule, sizes):
                    check_device(artifact, problem.device)
                    return artifact
        return None

    def _contract(self, product: ProductEntry) -> Schedule:
        """Settling it again fills in any field that is newer than the library."""
        if product.name not in self._contracts:
            self._contracts[product.name] = contract_of(read_schedule(product.schedule))
        return self._contracts[product.name]


def _obeys(kernel: Mapping[str, Any], schedule: Schedule, sizes: Mapping[str, int]) -> bool:
    """Says whether a kernel's completed schedule has every field that the call's own gives."""
    asked = next((each.schedule for each in schedule.variants if evaluate(each.condition, sizes)), schedule)
    given = {"alignment": "any", **to_mapping(asked)}
    # The arch "native" is as good as none, since only this GPU's kernels come here.
    names = [name for name in ("arch", *TUNED_FIELDS) if given.get(name, "native") != "native"]
    return all(kernel.get(name) == given.get(name) for name in (*names, *LIMITING_FIELDS))


_preloaded = functools.cache(_Preloaded)


def preloaded_artifact(schedule: Schedule, problem: CallProblem) -> Artifact | None:
    """Returns the first library's kernel for a call of this partial schedule, if any has one."""
    if not (paths := os.environ.get(VARIABLE)):
        return None
    arch = driver.device_info(problem.device).require_arch()
    with _lock:
        for path in filter(None, paths.split(os.pathsep)):
            if artifact := _preloaded(path, arch).find(schedule, problem):
                return artifact
    return None

"""Chooses and compiles a library's kernels: for each product and chip, all that `matmul` would run."""

import os
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from gemmgen.api.selection import Shape, WeightKernels, compile_pick, complete_on
from gemmgen.completion.contract import contract_of, untuned
from gemmgen.completion.regions import token_axis
from gemmgen.errors import ScheduleError
from gemmgen.language.messages import abridged
from gemmgen.language.reader import read_schedule
from gemmgen.language.schedule import DEFAULT_SHAPE, Expr, Schedule
from gemmgen.language.writer import to_mapping
from gemmgen.manifest.index import ProductEntry, Ranges
from gemmgen.targets import Gpu
from gemmgen.toolchain.artifact import Artifact
from gemmgen.toolchain.parallel import map_in_threads

# A menu is asked about these token counts, and about the recorded ones. Each stands for those just below it.
_MENU_COUNTS = (*range(1, 16384), *(round(2 ** (step / 8)) for step in range(14 * 8, 20 * 8 + 1)))
# Without a menu any count may get a kernel of its own, so there are few.
_FEW_COUNTS = (16, 64, 256, 1024, 4096, 16384)
_MOST_COMPILATIONS = 16


@dataclass(frozen=True)
class ProductRequest:
    name: str
    schedules: tuple[Schedule, ...]  # with one contract. Each is for its own arch, or for any if it has none
    shapes: tuple[Shape, ...]  # that differ only in their tokens, which rise. There may be none
    batch: int  # to choose kernels for
    has_own_batch: bool = False  # its source states the batch, as a suite does and a schedule cannot

    @property
    def axis(self) -> int:
        return token_axis(self.schedules[0]) or 0

    @property
    def sizes(self) -> dict[str, int]:
        """Returns the sizes that all its problems share."""
        sizes = dict(zip("mnk", self.shapes[0], strict=True)) if self.shapes else {}
        sizes.pop("mnk"[self.axis], None)
        return sizes | ({"batch": self.batch} if self.has_own_batch else {})


class _KernelJob(NamedTuple):
    """Holds the arguments of `compile_pick`."""

    key: Schedule
    schedule: Schedule
    gpu: Gpu


class _Branch(NamedTuple):
    when: Expr
    jobs: list[tuple[int, _KernelJob]]  # each with the largest token count that it was chosen for


class Assembly:
    """Making one finds every fault of the schedules, and compiles nothing."""

    def __init__(self, requests: Sequence[ProductRequest], gpus: Sequence[Gpu]) -> None:
        self._requests = requests
        self._notes: dict[str, list[str]] = defaultdict(list)  # each warning, and the products that earn it
        self._branches = [self._choose(request, gpus) for request in requests]
        for note, names in self._notes.items():
            warnings.warn(f"{abridged(names)}: {note}", stacklevel=1)
        branches = (branch for chips in self._branches for each in chips.values() for branch in each)
        self.jobs = list(dict.fromkeys(job for branch in branches for _, job in branch.jobs))

    def _choose(self, request: ProductRequest, gpus: Sequence[Gpu]) -> dict[str, list[_Branch]]:
        """A chip that no schedule suits gets the model's kernels, or none if it lacks the arithmetic."""
        chips, refusals = {}, []
        unserved: dict[Gpu, str] = {}
        for gpu in gpus:
            arch = gpu.require_arch()
            given = [each for wanted in (arch, None) for each in request.schedules if each.arch == wanted]
            if not given:
                unserved[gpu] = f"written for {request.schedules[0].arch}"
                continue
            try:
                chips[arch] = _branches(request, given[0], gpu)
            except ScheduleError as error:
                if given[0].arch:
                    raise
                refusals.append(error)
                unserved[gpu] = f"does not suit {arch} ({_cause(error)})"
        if len(refusals) == len(gpus):
            raise refusals[0]
        for gpu, cause in unserved.items():
            arch = gpu.require_arch()
            try:
                chips[arch] = _branches(request, untuned(request.schedules[0]), gpu)
                note = f"{cause}, so the model chooses its kernels for {arch}"
            except ScheduleError as error:
                refusals.append(error)
                note = f"left out for {arch} ({_cause(error)})"
            self._notes[note].append(request.name)
        if not chips:
            raise refusals[0]
        return chips

    def compile(self) -> tuple[list[ProductEntry], list[Artifact]]:
        """Returns the products, and the distinct kernels that they refer to by number."""
        threads = min(len(os.sched_getaffinity(0)), _MOST_COMPILATIONS)
        compiled = map_in_threads(lambda job: compile_pick(*job).artifact, self.jobs, threads)
        identities = [repr(artifact.manifest.schedule) for artifact in compiled]
        kernels = dict(zip(identities, compiled, strict=True))
        numbers = {identity: number for number, identity in enumerate(kernels)}
        by_job = {job: numbers[identity] for job, identity in zip(self.jobs, identities, strict=True)}
        products = [
            ProductEntry(
                request.name,
                to_mapping(contract_of(request.schedules[0])),
                request.sizes,
                {
                    arch: tuple(_ranges(branch, "mnk"[request.axis], by_job) for branch in branches)
                    for arch, branches in chips.items()
                },
            )
            for request, chips in zip(self._requests, self._branches, strict=True)
        ]
        return products, list(kernels.values())


def _cause(error: ScheduleError) -> str:
    return f"{error.faults[0].field}: {error.faults[0].message}"


def _branches(request: ProductRequest, schedule: Schedule, gpu: Gpu) -> list[_Branch]:
    """Kernels have no names of their own, so that products can share them."""
    schedule = read_schedule(schedule, {"arch": gpu.require_arch(), "name": Schedule.name})
    shape = request.shapes[-1] if request.shapes else DEFAULT_SHAPE
    if schedule.shape or schedule.variants:
        shaped = schedule if schedule.shape else read_schedule(schedule, {"shape": shape})
        completed = complete_on(gpu, shaped, request.batch)
        choices = [*((each.condition, each.schedule) for each in completed.variants), (1, completed)]
        keys = [(when, replace(each, shape=None, variants=())) for when, each in choices]
        return [_Branch(when, [(1, _KernelJob(key, key, gpu))]) for when, key in keys]
    weight = WeightKernels(schedule, shape, request.batch, gpu)
    recorded = (each[request.axis] for each in request.shapes)
    counts = sorted({*(_MENU_COUNTS if weight.has_menu else _FEW_COUNTS), *recorded})
    return [
        _Branch(1, [(max(run), _KernelJob(key, schedule, gpu)) for key, run in groupby(counts, weight.key)])
    ]


def _ranges(branch: _Branch, size: str, numbers: dict[_KernelJob, int]) -> Ranges:
    runs = groupby(branch.jobs, lambda pair: numbers[pair[1]])
    kernels, limits = zip(*((kernel, max(limit for limit, _ in run)) for kernel, run in runs), strict=True)
    return Ranges(branch.when, size, limits[:-1], kernels)

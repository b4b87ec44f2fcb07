"""Turns the targets, problems and sweeps that the user gave into the rows to be measured."""

import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gemmgen.api.selection import with_arch
from gemmgen.completion.complete import complete
from gemmgen.completion.tunings import with_saved_tuning
from gemmgen.errors import ScheduleError, UsageError
from gemmgen.language.fields import VARYING_FIELDS
from gemmgen.language.reader import read_schedule, shipped_schedules
from gemmgen.language.schedule import DEFAULT_SHAPE, Schedule
from gemmgen.measure.problem import Problem
from gemmgen.measure.runner import Entry
from gemmgen.measure.suites import Case
from gemmgen.targets import Gpu
from gemmgen.toolchain.artifact import Artifact, read_artifact, read_manifest

MOST_ENTRIES = 20_000
_BARE = {"dtype": "bf16"}
_BUILT_SUFFIXES = (".cubin", ".cu", ".cuh", ".py", ".c", ".h")


@dataclass(frozen=True)
class BenchTarget:
    label: str
    schedule: Schedule  # with the settings laid over it
    artifact: Artifact | None = None  # of a built folder
    is_matmul: bool = False

    def files(self) -> list[Path]:
        """List the files that the target consists of."""
        if not self.artifact:
            return [Path(self.schedule.origin.file)] if self.schedule.origin.file else []
        folder = Path(self.label)
        built = [path for path in folder.iterdir() if path.suffix in _BUILT_SUFFIXES]
        manifest, _, record = read_manifest(folder)
        built += [folder / name for name in record.compiled] if record else []
        # In a renamed folder, a new file of the folder's name would be taken for the manifest.
        return [*built, manifest, folder / f"{folder.resolve().name}.json"]


def read_targets(sources: Sequence[str], settings: Mapping[str, str], is_swept: bool) -> list[BenchTarget]:
    """With no source, the target is `matmul`, or a schedule of only the fields that are set or swept."""
    if not sources:
        is_matmul = not settings and not is_swept
        return [
            BenchTarget("matmul" if is_matmul else "", read_schedule(_BARE, settings), is_matmul=is_matmul)
        ]
    targets = []
    for source in dict.fromkeys(sources):
        if os.path.isdir(source) and (any(Path(source).glob("*.json")) or not _is_shipped(source)):
            if settings or is_swept:
                raise UsageError(f"{source} is built already; --set and --sweep need a schedule")
            artifact = read_artifact(source)
            targets.append(BenchTarget(source, read_schedule(artifact.manifest.schedule), artifact))
        else:
            targets.append(BenchTarget(source, read_schedule(source, settings)))
    return targets


def _is_shipped(source: str) -> bool:
    return source.replace("-", "_") in shipped_schedules()


def list_entries(
    targets: Sequence[BenchTarget], cases: Sequence[Case], sweeps: Mapping[str, Sequence[str]], gpu: Gpu
) -> list[Entry]:
    """List the rows by case, target and swept values. Outside a sweep, an illegal schedule raises."""
    count = len(cases) * len(targets) * math.prod(map(len, sweeps.values()))
    if count > MOST_ENTRIES:
        raise UsageError(f"that is {count:,} rows, and the limit is {MOST_ENTRIES:,}")
    return [entry for case in cases for target in targets for entry in _entries(target, case, sweeps, gpu)]


def _entries(
    target: BenchTarget, case: Case, sweeps: Mapping[str, Sequence[str]], gpu: Gpu
) -> Iterator[Entry]:
    def pose(schedule: Schedule) -> Problem:
        shaped = replace(schedule, shape=case.shape or schedule.shape)
        return Problem.of(shaped, case.batch_for(schedule), case.name, case.suite)

    base = read_schedule(target.schedule, case.overrides(target.schedule))
    if target.artifact:
        built, asked = pose(target.schedule), pose(base)
        fields = ("dtype", "precision", "layout", "epilogue")
        unlike = [name for name in fields if getattr(built, name) != getattr(asked, name)]
        causes = [f"for another {' and '.join(unlike)}"] if unlike else []
        for feature, has, needs in (
            ("block scales", built.is_block_scaled, asked.is_block_scaled),
            ("groups", bool(built.groups), bool(asked.groups)),
        ):
            causes += [f"{'with' if has else 'without'} {feature}"] * (has != needs)
        refusal = f"was built {' and '.join(causes)}" if causes else ""
        yield Entry(asked, target.label, target.artifact, refusal=refusal)
        return
    for values in itertools.product(*sweeps.values()):
        swept = dict(zip(sweeps, values, strict=True))
        label = " ".join(filter(None, (target.label, *(f"{key}={value}" for key, value in swept.items()))))
        schedule = base
        try:
            schedule = read_schedule(base, swept) if swept else base
            # A schedule that names a shape stays the kernel that `build` makes of it.
            hinted = replace(with_arch(schedule, gpu), shape=schedule.shape or case.shape or DEFAULT_SHAPE)
            if hinted.variants:
                hinted = read_schedule(hinted)  # which hands the shape down to them
            batch = 1 if schedule.shape else case.batch_for(schedule)
            if target.is_matmul or schedule.arch == "native":
                hinted = with_saved_tuning(hinted, batch, gpu)
            completed = complete(hinted, batch=batch, gpu=gpu)
        except ScheduleError as error:
            if not swept:
                raise
            reasons = "; ".join(f"{fault.field}: {fault.message}" for fault in error.faults)
            yield Entry(pose(schedule), label, refusal=reasons)
        else:
            through_matmul = target.is_matmul and not _says_how(schedule)
            yield Entry(pose(completed), label or "schedule", completed, through_matmul)


def _says_how(schedule: Schedule) -> bool:
    """A trial tells `matmul` only what to compute, so a row that says more runs its completed schedule."""
    is_fixed = any(getattr(schedule, name) is not None for name in VARYING_FIELDS)
    return is_fixed or bool(schedule.variants or schedule.batch_invariant)

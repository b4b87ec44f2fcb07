"""The search for one problem: heats in the model's order, then the best few's neighbours, then a final."""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest

from gemmgen.completion.complete import complete
from gemmgen.completion.contract import TUNED_FIELDS
from gemmgen.completion.tunings import fixed_fields
from gemmgen.errors import Error
from gemmgen.language.reader import read_schedule
from gemmgen.language.schedule import Schedule
from gemmgen.language.writer import to_mapping
from gemmgen.measure.problem import Problem, Row, Timing, noise_of
from gemmgen.measure.report import describe_schedule
from gemmgen.toolchain.artifact import Artifact
from gemmgen.tuning import space
from gemmgen.tuning.journal import Final, Journal
from gemmgen.tuning.rig import Rig

_LEAST_HEAT, _MOST_HEAT = 4, 16  # new kernels
_HEAT_SECONDS, _FINAL_SECONDS = 0.2, 1.0
# The shares of the budget by which a round must be expected to end. The final has the rest.
_EXPLORE_UNTIL, _REFINE_UNTIL = 0.65, 0.92
_REFINED, _FINALISTS = 3, 5
_LEAST_GAIN = 0.005  # one kernel differs from itself by up to this


@dataclass(frozen=True)
class Outcome:
    problem: Problem
    winner: Schedule
    final: Final
    spent: float  # seconds, those of interrupted runs included
    timed: int  # kernels
    passed_over: int  # for a spill or a serialized wgmma
    faults: list[str]  # of those that were wrong, hung or failed


def kernel_key(schedule: Schedule) -> str:
    """Names a kernel by its tuned fields, which leave out the shape."""
    return json.dumps({name: getattr(schedule, name) for name in TUNED_FIELDS})


def _beats(one: Timing, other: Timing) -> bool:
    return one.seconds * (1 + max(_LEAST_GAIN, noise_of(one, other))) < other.seconds


class Search:
    def __init__(self, rig: Rig, given: Schedule, batch: int) -> None:
        """`given` has the shape, the GPU's arch, and the fields that are to be kept."""
        self._rig, self._given = rig, given
        self._gpu = rig.machine.gpu
        self._untuned = complete(given, batch=batch, gpu=self._gpu)
        self.problem = Problem.of(self._untuned, batch)
        schedules = [to_mapping(each) for each in (given, self._untuned)]
        machine = [self._gpu.name, self._gpu.sm_count, rig.machine.libraries]
        self.journal = Journal([machine, schedules, batch, rig.seed])
        self._notes = self.journal.read()
        self._artifacts: dict[Schedule, Artifact] = {}
        self._budget = self._started = self._round_seconds = 0.0
        self._on_progress: Callable[[float], None] = lambda share: None

    @property
    def timed(self) -> int:
        return len(self._notes.scores)

    @property
    def spent(self) -> float:
        return self._notes.spent

    def is_finished(self, budget: float) -> bool:
        return bool(self._notes.final and self._notes.final.budget >= budget)

    def run(self, budget: float, previous: Schedule | None, on_progress: Callable[[float], None]) -> Outcome:
        """`previous` won at a nearby size. `on_progress` is given the share of the budget that is spent."""
        notes = self._notes
        if not notes.final or not self.is_finished(budget):
            self._started, self._on_progress = time.monotonic() - notes.spent, on_progress
            self._budget = budget
            self._rig.start(self.problem)
            candidates = space.list_candidates(self._given, self.problem.matrices, self._gpu)
            self._rounds(lambda: candidates, _EXPLORE_UNTIL)
            self._rounds(lambda: self._neighbours(candidates), _REFINE_UNTIL)
            notes.final = self._final(previous)
            self._record()
            self._artifacts.clear()
        passed_over = sum(status == "slow" for status, _ in notes.rejected.values())
        winner = read_schedule(notes.final.winner)
        timed = max(self.timed, 1)
        return Outcome(self.problem, winner, notes.final, notes.spent, timed, passed_over, self._faults())

    def _faults(self) -> list[str]:
        return [f"{status}: {text}" for status, text in self._notes.rejected.values() if status != "slow"]

    def _record(self) -> None:
        self._notes.spent = time.monotonic() - self._started
        self.journal.write(self._notes)
        self._on_progress(min(self._notes.spent / self._budget, 1))

    def _reject(self, schedule: Schedule, status: str, message: str) -> None:
        key = kernel_key(schedule)
        self._notes.scores.pop(key, None)
        self._notes.rejected[key] = [status, f"{describe_schedule(to_mapping(schedule))}: {message}"]

    def _is_rejected(self, schedule: Schedule) -> bool:
        return kernel_key(schedule) in self._notes.rejected

    def _best(self, count: int) -> list[Schedule]:
        keys = sorted(self._notes.scores, key=self._notes.scores.__getitem__)[:count]
        return [read_schedule(self._untuned, json.loads(key)) for key in keys]

    def _neighbours(self, candidates: Sequence[Schedule]) -> Iterable[Schedule]:
        """Takes one neighbour from each of the best kernels in turn."""
        each = (space.neighbours(self._given, best, candidates) for best in self._best(_REFINED))
        return filter(None, chain.from_iterable(zip_longest(*each)))

    def _compile(self, schedules: Iterable[Schedule], kept: Sequence[Schedule]) -> dict[Schedule, Artifact]:
        """Returns the kernels that may race. A compiler's warning rules out all but the `kept` ones."""
        wanted = [each for each in dict.fromkeys(schedules) if not self._is_rejected(each)]
        missing = [each for each in wanted if each not in self._artifacts]
        for schedule, result in self._rig.compile(missing).items():
            if isinstance(result, Exception):
                self._reject(schedule, "failed", str(result))
            elif result.warnings and schedule not in kept:
                self._reject(schedule, "slow", result.warnings[0])
            else:
                self._artifacts[schedule] = result
        return {each: self._artifacts[each] for each in wanted if each in self._artifacts}

    def _rounds(self, source: Callable[[], Iterable[Schedule]], until: float) -> None:
        """Races new kernels until that share of the budget is spent. The first round always runs."""
        notes = self._notes
        while True:
            began = time.monotonic()
            is_first = not notes.scores and len(notes.rejected) < _MOST_HEAT
            if not is_first and began + self._round_seconds > self._started + until * self._budget:
                return
            gpus = len(self._rig.devices)
            size = max(min(self._rig.cores, _MOST_HEAT * gpus), _LEAST_HEAT * gpus)
            keyed = ((each, kernel_key(each)) for each in source() if each != self._untuned)
            fresh = (each for each, key in keyed if key not in notes.scores and key not in notes.rejected)
            # The reference may need compiling too, and one kernel more than cores would double the wait.
            if not (chosen := list(islice(fresh, size - (not self._artifacts)))):
                return
            self._round(chosen)
            self._round_seconds = time.monotonic() - began

    def _round(self, chosen: list[Schedule]) -> None:
        """Every heat holds one reference kernel, through which alone their times are compared."""
        scores = self._notes.scores
        anchors = self._best(1) if self._is_rejected(self._untuned) else [self._untuned]
        built = self._compile([*anchors, *chosen], [self._untuned])
        if built:
            reference, *others = built
            count = max(min(len(self._rig.devices), len(others)), 1)
            heats = [{x: built[x] for x in (reference, *others[start::count])} for start in range(count)]
            for rows in self._rig.race(self.problem, heats, _HEAT_SECONDS):
                timings = self._sift(rows)
                if reference in timings and not self._is_rejected(reference):  # else they race again
                    scale = scores.get(kernel_key(reference), 1.0) / timings[reference].seconds
                    scores |= {kernel_key(each): timing.seconds * scale for each, timing in timings.items()}
                self._record()
        self._record()

    def _sift(self, rows: dict[Schedule, Row]) -> dict[Schedule, Timing]:
        for schedule, row in rows.items():
            if not row.timing:
                self._reject(schedule, row.status, row.message)
        return {schedule: row.timing for schedule, row in rows.items() if row.timing}

    def _unconstrained(self) -> Schedule:
        """Returns what `matmul` picks for a caller who fixes nothing."""
        free = replace(self._given, **dict.fromkeys(fixed_fields(self._given)))  # type: ignore[arg-type]
        return complete(free, batch=self.problem.matrices, gpu=self._gpu)

    def _final(self, previous: Schedule | None) -> Final:
        untuned, free = self._untuned, self._unconstrained()
        # Among equals the earlier wins: the untuned pick, then one that spares a variant.
        favoured = [untuned, *([replace(previous, shape=untuned.shape)] if previous else [])]
        while True:
            entrants = [*favoured, *self._best(_FINALISTS)]
            heat = self._compile([*entrants, free], [untuned, free])
            if not (entrants := [each for each in entrants if each in heat]):
                self.journal.remove()
                raise Error(f"{self.problem.size}: no kernel passed. The first: {self._faults()[0]}")
            rows = next(self._rig.race(self.problem, [heat], _FINAL_SECONDS, with_cublas=True), {})
            if len(timings := self._sift(rows)) == len(heat):  # after a failure they may not have met
                break
        clean = [each for each in entrants if not heat[each].warnings] or entrants
        fastest = min(clean, key=lambda each: timings[each].seconds)
        equals = (x for x in favoured if x in clean and not _beats(timings[fastest], timings[x]))
        winner = next(equals, fastest)
        if untuned in clean and not _beats(timings[winner], timings[untuned]):
            winner = fastest if _beats(timings[fastest], timings[untuned]) else untuned
        baseline = rows[winner].baseline
        return Final(
            to_mapping(winner),
            timings[winner].seconds,
            timings[untuned].seconds if untuned in timings else None,
            baseline.best.seconds if baseline else None,
            is_cublas_plain=bool(baseline and baseline.kind == "plain"),
            is_general=free not in timings or not _beats(timings[free], timings[winner]),
            budget=self._budget,
        )

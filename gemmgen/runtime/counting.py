"""Under `GEMMGEN_RECORD`, every front end gets calls that count their launches."""

import os
from collections.abc import Callable
from typing import Any

from gemmgen.language.schedule import Schedule
from gemmgen.runtime.call import Call
from gemmgen.runtime.context import Context
from gemmgen.runtime.problem import CallProblem
from gemmgen.runtime.views import View
from gemmgen.toolchain.artifact import Artifact


class _CountedCall(Call):
    add_call: Callable[[], None]

    def run(self, *arguments: Any) -> None:
        super().run(*arguments)
        self.add_call()

    @property
    def patches(self) -> None:
        """A shortcut that knew the patches would launch by itself, and not through `run`."""
        return None

    @patches.setter
    def patches(self, _: object) -> None:
        pass

    def bind(self, *arguments: Any) -> tuple[list[Callable[[int], None]], object]:
        launchers, owner = super().bind(*arguments)
        # Without an owner, the launchers call `run`.
        return ([*launchers, lambda stream: self.add_call()] if owner else launchers), owner


def new_call(
    artifact: Artifact,
    problem: CallProblem,
    context: Context,
    partial_schedule: Callable[[CallProblem], Schedule],
    up: View | None = None,
) -> Call:
    """`partial_schedule` gives what the caller asked for, and is called only for a recording."""
    if not (path := os.environ.get("GEMMGEN_RECORD")) or problem.empty or not problem.k:
        return Call(artifact, problem, context, up)
    from gemmgen.recording.recorder import recorder_for
    from gemmgen.recording.rows import describe_product

    call = _CountedCall(artifact, problem, context, up)
    schedule, recorder = partial_schedule(problem), recorder_for(path)
    shape = problem.m, problem.n, problem.k
    product = describe_product(schedule, artifact.manifest.arch, shape, problem.batch)
    count = recorder.count_of(product, "" if schedule.name == Schedule.name else schedule.name)
    call.add_call = lambda: recorder.add_call(count)
    return call

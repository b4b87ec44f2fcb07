"""The tuner, with nothing compiled and few launches timed. As a program: `gemmgen`, with real workers."""

import sys
from dataclasses import replace

import pytest

from gemmgen.api import selection
from gemmgen.cli.main import main
from gemmgen.measure import compilers, runner
from gemmgen.tuning import hosts, space
from tests.fake_gpu.commands import InProcess, WorkerOnFake, build_without_compiling

CANDIDATES = 8


class FatedBuilder(list):
    """Lists the schedules that it was given. `fates` gives the nth a name of the stand-in's, or "spills"."""

    def __init__(self, patch):
        self.fates = {}
        patch.setattr(compilers, "Worker", InProcess)
        patch.setattr(compilers, "_MOST_COMPILERS", 1)
        patch.setattr(compilers, "build", self.build_one)
        patch.setattr(selection, "build_completed", build_without_compiling)
        patch.setattr(runner, "support_calls", lambda problems, gpu: [])
        patch.setattr(space, "MOST_CANDIDATES", CANDIDATES)

    @property
    def build_one(self):
        """A function, since calls are hashed."""

        def build(schedule):
            if schedule not in self:
                self.append(schedule)
            fate, artifact = self.fates.get(self.index(schedule)), build_without_compiling(schedule)
            if fate == "spills":
                return replace(artifact, warnings=("it spills",))
            return replace(artifact, manifest=replace(artifact.manifest, name=fate)) if fate else artifact

        return build


if __name__ == "__main__":
    patch = pytest.MonkeyPatch()
    patch.setattr(hosts, "Worker", WorkerOnFake)
    FatedBuilder(patch).fates[int(sys.argv.pop(1))] = "hangs"
    main()

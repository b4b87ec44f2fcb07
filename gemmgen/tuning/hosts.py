"""A host compiles kernels and races them on its GPUs, each in a worker process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from gemmgen.errors import Error, UnavailableError
from gemmgen.language.schedule import Schedule
from gemmgen.measure import runner
from gemmgen.measure.compilers import Compilers, build_call
from gemmgen.measure.machine import list_like_devices
from gemmgen.measure.problem import Candidate, Options, Problem, Row
from gemmgen.toolchain.artifact import Artifact
from gemmgen.toolchain.worker import Worker


class HostLostError(Error):
    """A host no longer answers, so its call says nothing about any kernel."""


@dataclass(frozen=True)
class Equipment:
    machine: runner.Machine
    devices: tuple[int, ...]  # the GPUs that are like the first
    cores: int  # that compile


class Host(Protocol):
    """Several threads may call a host, each for a GPU of its own."""

    def open(self) -> Equipment: ...

    def describe(self, device: int) -> str:
        """Names a GPU in a message."""

    def warm(self, problem: Problem) -> None:
        """Starts the compilers, and the verifier's kernels, in the background."""

    def compile(self, schedules: Sequence[Schedule]) -> list[Artifact | Exception]: ...

    def measure(
        self, problem: Problem, kernels: Sequence[Artifact], options: Options, timeout: float
    ) -> list[Row]:
        """Verifies and times the kernels in one race, on the GPU that the options name."""

    def cancel(self) -> None:
        """Ends the calls in progress."""

    def close(self) -> None: ...


class LocalHost:
    """This is the machine that the process runs on."""

    def __init__(self, cores: int | None = None) -> None:
        self._workers = {0: Worker()}
        self._compilers = Compilers(cores) if cores else Compilers()

    def open(self) -> Equipment:
        first = self._workers[0]
        machine = first.call(runner.describe_machine, True, timeout=runner.START_SECONDS)
        devices = first.call(list_like_devices, timeout=runner.START_SECONDS)
        self._workers |= {device: Worker() for device in devices[1:]}
        self._gpu = machine.gpu
        return Equipment(machine, tuple(devices), self._compilers.count)

    def describe(self, device: int) -> str:
        return f"GPU {device}"

    def warm(self, problem: Problem) -> None:
        self._compilers.warm(self._gpu.require_arch(), runner.support_calls([problem], self._gpu))

    def compile(self, schedules: Sequence[Schedule]) -> list[Artifact | Exception]:
        calls = list(map(build_call, schedules))
        results = self._compilers.run(calls)
        for result in results.values():
            if isinstance(result, UnavailableError):
                raise result
        return [results[call] for call in calls]

    def measure(
        self, problem: Problem, kernels: Sequence[Artifact], options: Options, timeout: float
    ) -> list[Row]:
        candidates = {index: Candidate("", artifact) for index, artifact in enumerate(kernels)}
        rows = runner.measure(
            self._workers[options.device or 0], problem, candidates, self._gpu, options, timeout
        )
        return [rows[index] for index in candidates]

    def cancel(self) -> None:
        for worker in self._workers.values():
            worker.cancel()
        self._compilers.__exit__()

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()

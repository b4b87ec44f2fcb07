"""Deals a search's compilations and heats to hosts, and goes on without those that fail."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import partial
from statistics import mode
from typing import TypeVar

from gemmgen.errors import Error, UsageError
from gemmgen.language.schedule import Schedule
from gemmgen.measure.problem import Options, Problem, Row
from gemmgen.measure.runner import Machine
from gemmgen.toolchain.artifact import Artifact
from gemmgen.tuning.hosts import Equipment, Host, HostLostError

T = TypeVar("T")
Heat = Mapping[Schedule, Artifact]  # kernels that share a race

_MOST_THREADS = 4096  # each waits for one call of a host, and starts only when it is needed


def _kind(machine: Machine) -> str:
    """Hosts of one kind make the same kernel of a schedule, and rank kernels alike."""
    return f"{machine.gpu.name} with {machine.gpu.sm_count} SMs and NVRTC {machine.nvrtc}"


class Rig:
    """Holds the hosts that have the commonest kind of GPU."""

    def __init__(self, hosts: Sequence[Host], seed: int, timeout: float) -> None:
        self.seed, self._timeout = seed, timeout
        self._given = hosts
        self._hosts: dict[Host, Equipment] = {}  # those still in use
        self.devices: list[tuple[Host, int]] = []  # those that can run the present problem
        self._threads = ThreadPoolExecutor(_MOST_THREADS)

    def __enter__(self) -> "Rig":
        try:
            self._open()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for host in self._given:
            host.cancel()
        self._threads.shutdown(cancel_futures=True)
        for host in self._given:
            host.close()

    def _open(self) -> None:
        answers = dict(self._each({host: host.open for host in self._given}))
        found = {host: answer for host in self._given if isinstance(answer := answers[host], Equipment)}
        if not found:
            raise next(answer for answer in answers.values() if isinstance(answer, Error))
        wanted = mode(_kind(each.machine) for each in found.values() for _ in each.devices)
        self._hosts = {host: each for host, each in found.items() if _kind(each.machine) == wanted}
        self.machine = next(iter(self._hosts.values())).machine
        for host in self._given:
            if host not in self._hosts:
                cause = f"it is {_kind(found[host].machine)}" if host in found else answers[host]
                warnings.warn(f"going on without {host.describe(0)}: {cause}", stacklevel=1)
                host.cancel()
        self._use_every_device()

    def _each(self, calls: Mapping[Host, Callable[[], T]]) -> Iterator[tuple[Host, T | Error]]:
        """Makes the calls at once, and yields each host's answer or error."""
        hosts = {self._threads.submit(call): host for host, call in calls.items()}
        for future in as_completed(hosts):
            try:
                yield hosts[future], future.result()
            except Error as error:
                yield hosts[future], error

    def _use_every_device(self) -> None:
        self.devices = [(host, device) for host, each in self._hosts.items() for device in each.devices]

    def _give_up(self, host: Host, error: Error) -> None:
        """Stops using a host, or raises the error if it is the last."""
        if len(self._hosts) == 1:
            raise error
        del self._hosts[host]
        host.cancel()
        self.devices = [each for each in self.devices if each[0] is not host]
        if not self.devices:
            self._use_every_device()
        warnings.warn(f"going on without {host.describe(0)}: {error}", stacklevel=1)

    @property
    def cores(self) -> int:
        return sum(each.cores for each in self._hosts.values())

    def start(self, problem: Problem) -> None:
        """A GPU that could not run an earlier problem, as for lack of memory, gets another chance."""
        self._use_every_device()
        for host in self._hosts:
            host.warm(problem)

    def compile(self, schedules: Sequence[Schedule]) -> dict[Schedule, Artifact | Exception]:
        """A failed host's share is dealt again."""
        results: dict[Schedule, Artifact | Exception] = {}
        while waiting := [each for each in schedules if each not in results]:
            shares: dict[Host, list[Schedule]] = {host: [] for host in self._hosts}
            for schedule in waiting:
                shares[min(shares, key=lambda x: len(shares[x]) / self._hosts[x].cores)].append(schedule)
            calls = {host: partial(host.compile, share) for host, share in shares.items() if share}
            for host, answer in self._each(calls):
                if isinstance(answer, Error):
                    self._give_up(host, answer)
                else:
                    results.update(zip(shares[host], answer, strict=True))
        return results

    def race(
        self, problem: Problem, heats: Sequence[Heat], seconds: float, with_cublas: bool = False
    ) -> Iterator[dict[Schedule, Row]]:
        """Verifies and times each heat on a GPU of its own. A heat whose GPU fails yields nothing."""
        options = Options(seed=self.seed, seconds=seconds, cublas=with_cublas and bool(self.machine.cublas))
        places = {
            self._threads.submit(self._race, host, problem, heat, replace(options, device=device)): (
                host,
                device,
            )
            for (host, device), heat in zip(self.devices, heats, strict=False)
        }
        for future in as_completed(places):
            host, device = places[future]
            try:
                rows = future.result()
            except HostLostError as error:
                self._give_up(host, error)
            except Error as error:
                if len(self.devices) == 1:
                    raise
                self.devices.remove((host, device))
                warnings.warn(f"going on without {host.describe(device)}: {error}", stacklevel=1)
            else:
                yield rows

    def _race(self, host: Host, problem: Problem, heat: Heat, options: Options) -> dict[Schedule, Row]:
        rows = host.measure(problem, list(heat.values()), options, self._timeout)
        # What stops all alike, such as a lack of memory, is no kernel's fault.
        (status, message), *others = {(row.status, row.message) for row in rows}
        if not others and (status == "refused" or (status == "failed" and len(rows) > 1)):
            raise (UsageError if status == "refused" else Error)(f"{problem.size}: {message}")
        return dict(zip(heat, rows, strict=True))

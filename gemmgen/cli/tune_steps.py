"""The steps that tuning one weight and tuning a suite have in common."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

from gemmgen.cli.job import interrupted_by_sigterm
from gemmgen.cli.outputs import OutputFile
from gemmgen.cli.problems import Request
from gemmgen.completion.complete import complete
from gemmgen.completion.tunings import Tuning, save_tunings
from gemmgen.errors import ScheduleError, UsageError
from gemmgen.language.schedule import Schedule
from gemmgen.language.writer import to_mapping
from gemmgen.measure import cublas
from gemmgen.measure.report import describe_schedule
from gemmgen.targets import DEFAULT_ARCH, TARGETS, Gpu
from gemmgen.tuning.cluster import cluster_hosts
from gemmgen.tuning.hosts import Host, HostLostError, LocalHost
from gemmgen.tuning.results import describe_result
from gemmgen.tuning.rig import Rig
from gemmgen.tuning.search import Outcome, Search

_MOST_FAULTS = 3  # that are shown for each search


def check_rules(given: Schedule) -> None:
    """Refuses what no GPU could run."""
    errors = []
    for arch in dict.fromkeys((DEFAULT_ARCH, *TARGETS)) if given.arch in (None, "native") else (given.arch,):
        try:
            complete(replace(given, arch=arch))
            return
        except ScheduleError as error:
            errors.append(error)
    raise errors[0]


@contextmanager
def open_rig(request: Request, ray: str | None) -> Iterator[Rig]:
    """Opens this machine's GPUs, or those of the Ray cluster at that address."""
    with ExitStack() as stack:
        hosts: Sequence[Host] = [LocalHost()] if ray is None else stack.enter_context(cluster_hosts(ray))
        stack.enter_context(interrupted_by_sigterm())  # after Ray, which sets a handler of its own
        rig = stack.enter_context(Rig(hosts, request.seed, request.timeout))
        if not rig.machine.cublas:
            click.echo(f"warning: {cublas.MISSING}. Timing gemmgen alone.", err=True)
        click.echo(f"Tuning on {len(rig.devices)} x {rig.machine.gpu.name}")
        try:
            yield rig
        except (KeyboardInterrupt, HostLostError):
            click.echo("The same command will resume from here.", err=True)
            raise


def run_search(search: Search, seconds: float, previous: Schedule | None, title: str) -> Outcome:
    """Runs the search under a progress bar."""
    console = Console(stderr=True)
    columns = "{task.description}", BarColumn(), TaskProgressColumn(), "{task.fields[timed]} timed"
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task(f"{title} {search.problem.size}", total=1, timed=search.timed)
        return search.run(
            seconds, previous, lambda share: progress.update(task, completed=share, timed=search.timed)
        )


def print_result(result: Outcome, prefix: str = "") -> None:
    click.echo(prefix + describe_result(result))
    click.echo(f"  {describe_schedule(to_mapping(result.winner))}, raster {result.winner.raster}")
    if result.passed_over:
        click.echo(f"  passed over {result.passed_over} for a spill or a serialized wgmma")
    for fault in result.faults[:_MOST_FAULTS]:
        click.echo(f"warning: left out a kernel: {fault}", err=True)
    if len(result.faults) > _MOST_FAULTS:
        click.echo(f"warning: and {len(result.faults) - _MOST_FAULTS} more", err=True)


def write_file(destination: OutputFile, text: str) -> None:
    try:
        destination.write(text)
    except OSError as error:
        raise UsageError(
            f"{destination}: {error.strerror}; the measurements are kept for another run"
        ) from None
    click.echo(f"Wrote {destination.path}")


def save_for_matmul(tunings: Sequence[Tuning], gpu: Gpu) -> None:
    try:
        path = save_tunings(gpu.name, tunings)
    except (UsageError, OSError) as error:
        click.echo(f"warning: not saved for matmul: {error}", err=True)
        return
    click.echo(f"Saved for matmul in {path}")
    if slower := [f"{each.m}x{each.n}x{each.k}" for each in tunings if not each.is_general]:
        click.echo(f"  {', '.join(slower)}: only for calls that fix the same fields, since they cost time")

"""One run of `tune`: its problems, its progress and its files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

from gemmgen.cli.job import interrupted_by_sigterm
from gemmgen.cli.outputs import OutputFile, check_outputs, saved_files
from gemmgen.cli.problems import Request
from gemmgen.completion.complete import complete
from gemmgen.completion.tunings import save_tunings
from gemmgen.errors import ScheduleError, UsageError
from gemmgen.language.fields import find_field
from gemmgen.language.names import name_from
from gemmgen.language.reader import MAX_VARIANTS, read_schedule
from gemmgen.language.schedule import DEFAULT_SHAPE, Schedule
from gemmgen.language.writer import to_mapping
from gemmgen.measure import cublas
from gemmgen.measure.report import describe_schedule
from gemmgen.targets import DEFAULT_ARCH, TARGETS
from gemmgen.tuning import results as outputs
from gemmgen.tuning.rig import Rig
from gemmgen.tuning.search import Outcome, Search

_MOST_FAULTS = 3  # that are shown for each M


def run(request: Request, output: Path, seconds: float, save: bool) -> None:
    # Bad usage is told first, with or without a GPU.
    schedules, batch = _read_problems(request)
    destination = _check_output(output, schedules[0].origin.file)

    with interrupted_by_sigterm(), Rig(request.seed, request.timeout) as rig:
        machine, given = rig.machine, schedules[0]
        arch = machine.gpu.require_arch() if given.arch in (None, "native") else given.arch
        searches = [Search(rig, replace(each, arch=arch), batch, seconds) for each in schedules]
        if not machine.cublas:
            click.echo(f"warning: {cublas.MISSING}. Timing gemmgen alone.", err=True)
        click.echo(f"Tuning on {len(rig.devices)} x {machine.gpu.name}")
        if timed := sum(search.timed for search in searches):
            click.echo(f"Resuming after {timed} timed kernels")
        try:
            results = _search_all(searches)
        except KeyboardInterrupt:
            click.echo("The same command will resume from here.", err=True)
            raise

    is_named = request.targets or any(
        find_field(key) is find_field("name") for key in request.read_settings()
    )
    text = outputs.to_file(results, given, machine, given.name if is_named else name_from(output.stem))
    try:
        destination.write(text)
    except OSError as error:
        raise UsageError(
            f"-o {output}: {error.strerror}; the measurements are kept for another run"
        ) from None
    click.echo(f"Wrote {output}")
    if save:
        _save(results, given, machine.gpu.name)
    for search in searches:
        search.journal.remove()


def _read_problems(request: Request) -> tuple[list[Schedule], int]:
    """Returns the given fields with each shape, by rising M, and the batch or the number of groups."""
    source = request.targets[0] if request.targets else {"dtype": "bf16"}
    given = read_schedule(source, request.read_settings())
    if request.m and given.shape:
        request = replace(request, n=request.n or str(given.shape[1]), k=request.k or str(given.shape[2]))
    if not request.shapes and request.m is request.n is request.k is None:
        request = replace(request, shapes=("x".join(map(str, given.shape or DEFAULT_SHAPE)),))
    cases = request.read_cases()
    given = read_schedule(given, cases[0].overrides(given))
    if given.variants:
        raise UsageError("tune writes the variants itself; drop the schedule's with --set variants=null")
    shapes = sorted({case.shape for case in cases if case.shape})
    if len({shape[1:] for shape in shapes}) > 1:
        raise UsageError("tune takes several values of M, but one N and one K; run it once for each pair")
    if len(shapes) > MAX_VARIANTS + 1:
        raise UsageError(f"that is {len(shapes):,} values of M, and the limit is {MAX_VARIANTS + 1}")
    _check_rules(given)
    return [replace(given, shape=shape) for shape in shapes], cases[0].batch_for(given)


def _check_rules(given: Schedule) -> None:
    """Refuses what no GPU could run."""
    errors = []
    for arch in dict.fromkeys((DEFAULT_ARCH, *TARGETS)) if given.arch in (None, "native") else (given.arch,):
        try:
            complete(replace(given, arch=arch))
            return
        except ScheduleError as error:
            errors.append(error)
    raise errors[0]


def _check_output(path: Path, source: str | None) -> OutputFile:
    output = OutputFile("-o", path)
    if output.is_stream:
        cause = "needs a file's name" if output.is_standard_output else "is not an ordinary file"
        raise UsageError(f"{output}: {cause}")
    check_outputs([output], saved_files() | ({Path(source): "the schedule being tuned"} if source else {}))
    return output


def _search_all(searches: Sequence[Search]) -> list[Outcome]:
    results: list[Outcome] = []
    for search in searches:
        result = _search(
            search, results[-1].winner if results else None, f"{len(results) + 1}/{len(searches)}"
        )
        results.append(result)
        click.echo(outputs.describe_result(result))
        click.echo(f"  {describe_schedule(to_mapping(result.winner))}, raster {result.winner.raster}")
        if result.passed_over:
            click.echo(f"  passed over {result.passed_over} for a spill or a serialized wgmma")
        for fault in result.faults[:_MOST_FAULTS]:
            click.echo(f"warning: left out a kernel: {fault}", err=True)
        if len(result.faults) > _MOST_FAULTS:
            click.echo(f"warning: and {len(result.faults) - _MOST_FAULTS} more", err=True)
    return results


def _search(search: Search, previous: Schedule | None, place: str) -> Outcome:
    console = Console(stderr=True)
    columns = "{task.description}", BarColumn(), TaskProgressColumn(), "{task.fields[timed]} timed"
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task(f"{place} {search.problem.size}", total=1, timed=search.timed)
        return search.run(previous, lambda share: progress.update(task, completed=share, timed=search.timed))


def _save(results: Sequence[Outcome], given: Schedule, gpu: str) -> None:
    try:
        path = save_tunings(gpu, outputs.to_tunings(results, given))
    except (UsageError, OSError) as error:
        click.echo(f"warning: not saved for matmul: {error}", err=True)
        return
    click.echo(f"Saved for matmul in {path}")
    if slower := [str(each.problem.shape[0]) for each in results if not each.final.is_general]:
        click.echo(
            f"  M = {', '.join(slower)}: only for calls that fix the same fields, since they cost time"
        )

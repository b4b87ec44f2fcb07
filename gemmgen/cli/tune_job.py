"""One run of `tune` for one weight: its problems, its searches and its file."""

import os
from dataclasses import replace
from pathlib import Path

import click

from gemmgen.api.selection import with_arch
from gemmgen.cli import tune_steps as steps
from gemmgen.cli.outputs import OutputFile, check_outputs, saved_files
from gemmgen.cli.problems import Request
from gemmgen.errors import UsageError
from gemmgen.language.fields import find_field
from gemmgen.language.names import name_from
from gemmgen.language.reader import MAX_VARIANTS, read_schedule
from gemmgen.language.schedule import DEFAULT_SHAPE, Schedule
from gemmgen.tuning import results
from gemmgen.tuning.search import Outcome, Search


def run(request: Request, output: Path, seconds: float, save: bool, ray: str | None) -> None:
    # Bad usage is told first, with or without a GPU.
    schedules, batch = _read_problems(request)
    given = schedules[0]
    destination = _check_output(output, given.origin.file)

    outcomes: list[Outcome] = []
    with steps.open_rig(request, ray) as rig:
        searches = [Search(rig, with_arch(each, rig.machine.gpu), batch) for each in schedules]
        if timed := sum(search.timed for search in searches):
            click.echo(f"Resuming after {timed} timed kernels")
        for number, search in enumerate(searches, 1):
            previous = outcomes[-1].winner if outcomes else None
            outcomes.append(steps.run_search(search, seconds, previous, f"{number}/{len(searches)}"))
            steps.print_result(outcomes[-1])

    is_named = request.targets or any(
        find_field(key) is find_field("name") for key in request.read_settings()
    )
    merged = results.merge({each.problem.shape[0]: each.winner for each in outcomes})
    named = replace(merged, name=given.name if is_named else name_from(output.stem))
    steps.write_file(destination, results.to_file(named, outcomes, given, rig.machine))
    if save:
        steps.save_for_matmul(results.to_tunings(outcomes, given), rig.machine.gpu)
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
    steps.check_rules(given)
    return [replace(given, shape=shape) for shape in shapes], cases[0].batch_for(given)


def _check_output(path: Path, source: str | None) -> OutputFile:
    output = OutputFile("-o", path)
    if os.path.isdir(path):
        raise UsageError(f"{output}: is a directory, which only --suite writes to")
    if output.is_stream:
        cause = "needs a file's name" if output.is_standard_output else "is not an ordinary file"
        raise UsageError(f"{output}: {cause}")
    check_outputs([output], saved_files() | ({Path(source): "the schedule being tuned"} if source else {}))
    return output

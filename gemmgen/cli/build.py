"""`gemmgen build`."""

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from gemmgen.cli.options import debug_option, read_overrides, set_option
from gemmgen.errors import CompileError, Fault, ScheduleError, UnavailableError, UncompiledError, UsageError
from gemmgen.language.names import MAX_LENGTH, is_approximate
from gemmgen.language.schedule import Schedule
from gemmgen.targets import TARGETS

if TYPE_CHECKING:
    from gemmgen.toolchain.artifact import Artifact


@click.command()
@click.argument("sources", metavar="SCHEDULE|FOLDER...", nargs=-1)
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default="generated",
    show_default=True,
    metavar="DIR",
    help="Write DIR/NAME/.",
)
@click.option(
    "--arch",
    metavar="ARCH",
    help=f"The chip to build for: {', '.join(TARGETS)}, a name such as a100, or native for the GPU present. "
    "A library takes several, as in sm_80,sm_90a.",
)
@click.option("--library", metavar="NAME", help="Build one C library of all the products, for every M.")
@click.option(
    "--suite", "suites", multiple=True, metavar="FILE", help="Add a suite's products to the library."
)
@set_option
@click.option("--strict", is_flag=True, help="Fail on a register spill or a serialized wgmma.")
@click.option("--force", is_flag=True, help="Replace an edited source, which is kept as a .bak file.")
@debug_option
def build(
    sources: tuple[str, ...],
    output: Path,
    arch: str | None,
    library: str | None,
    suites: tuple[str, ...],
    settings: tuple[str, ...],
    strict: bool,
    force: bool,
) -> None:
    """Compile schedules, or the edited sources of built folders. Needs no GPU.

    A SCHEDULE is a YAML file or the name of a shipped schedule. A FOLDER is compiled where it is.
    """
    from gemmgen.toolchain.artifact import write_artifact, write_sources
    from gemmgen.toolchain.build import build as build_artifact
    from gemmgen.toolchain.recompile import Recompilation

    overrides = read_overrides(settings, arch=arch or None)
    if not sources and not suites:
        raise click.UsageError("Missing argument 'SCHEDULE|FOLDER...'.")
    if library is not None:
        from gemmgen.cli.build_library import build_library

        return build_library(library, sources, suites, output, overrides, strict)
    if suites or "," in (arch or ""):
        raise UsageError(f"{'--suite' if suites else 'a list of chips'} needs --library NAME")
    folders = [source for source in dict.fromkeys(sources) if _is_folder(source, output)]
    has_output = click.get_current_context().get_parameter_source("output") is not ParameterSource.DEFAULT
    if folders and (overrides or has_output):
        raise UsageError(
            f"{folders[0]} is a folder, not a schedule file; -o, --arch and --set need a schedule"
        )
    schedules = _read_all([source for source in sources if source not in folders], overrides)
    recompilations = [Recompilation(Path(folder)) for folder in folders]

    for recompilation in recompilations:
        _check_warnings(recompilation.artifact, strict)
        _report(recompilation.artifact, recompilation.write())
    for source, schedule in schedules:
        stem = Path(source).stem
        named_after = stem if is_approximate(schedule.name, stem) else None
        try:
            artifact = build_artifact(schedule)
        except UncompiledError as error:
            folder = write_sources(error.sources, output / schedule.name, force, named_after)
            raise UnavailableError(f"wrote only the source, in {folder}: {error}") from error
        _check_warnings(artifact, strict)
        _report(artifact, write_artifact(artifact, output, force, named_after))


def _is_folder(source: str, output: Path) -> bool:
    """A shipped schedule's bare name means that schedule, even beside a folder that was built from it."""
    from gemmgen.language.reader import shipped_schedules
    from gemmgen.toolchain.folder import is_built_file, recompile_command

    if is_built_file(Path(source)):
        command = recompile_command(Path(source).parent)
        raise UsageError(f"{source} is a file of a built kernel; compile its folder with `{command}`")
    if not os.path.isdir(source):
        return False
    if source.replace("-", "_") not in shipped_schedules():
        return True
    if Path(source, f"{source}.json").is_file() and output.resolve() != Path.cwd():
        warnings.warn(
            f"{source} is the shipped schedule; to compile the folder, write {source}/", stacklevel=1
        )
    return False


def _check_warnings(artifact: "Artifact", strict: bool) -> None:
    if strict and artifact.warnings:
        raise CompileError("\n".join(f"{artifact.manifest.name}: {warning}" for warning in artifact.warnings))


def _report(artifact: "Artifact", folder: Path) -> None:
    from gemmgen.toolchain.installed import driver_cuda, driver_objection

    manifest = artifact.manifest
    click.echo(folder)
    dynamic_bytes = {
        launch.symbol: launch.shared_bytes for variant in manifest.variants for launch in variant.launches
    }
    for report in artifact.reports:
        shared = report.static_shared_bytes + dynamic_bytes.get(report.symbol, 0)
        click.echo(
            f"  {report.symbol}: {report.registers} registers, {shared:,} B of shared memory, "
            f"{report.spill_stores:,} B of spills"
        )
    for warning in artifact.warnings:
        click.secho(f"WARNING: {manifest.name}: {warning}", err=True, fg="yellow", bold=True)
    if objection := driver_objection(manifest.modules[0].cuda, driver_cuda()):
        click.secho(
            f"WARNING: {manifest.name} will not run on this machine: {objection}", err=True, fg="yellow"
        )


def _warn_of_lost_name(source: str, schedule: Schedule) -> None:
    stem = Path(source).stem
    if "name" in schedule.origin.lines or not is_approximate(schedule.name, stem):
        return
    if not stem.isascii() or len(stem) > MAX_LENGTH:
        rule = f"is cut to {MAX_LENGTH} characters" if stem.isascii() else "drops non-ASCII characters"
        warnings.warn(
            f"{source} is built as {schedule.name}, because a name is a C identifier and {rule}; "
            "add a line such as 'name: my_kernel'",
            stacklevel=1,
        )


def _read_all(sources: list[str], overrides: dict[str, str]) -> list[tuple[str, Schedule]]:
    """Reads and completes every schedule first, so that nothing is written unless all are right."""
    from gemmgen.completion.complete import complete
    from gemmgen.language.reader import read_schedule
    from gemmgen.toolchain.build import complete_from_cache

    schedules: dict[str, tuple[str, Schedule]] = {}
    faults: list[Fault] = []
    for source in sources:
        try:
            schedule = read_schedule(source, overrides, rules=complete)
            _warn_of_lost_name(source, schedule)
            if schedule.arch == "native":
                from gemmgen.api.selection import complete_for

                schedule = complete_for(schedule)
            else:
                schedule = complete_from_cache(schedule)
        except ScheduleError as error:
            faults += error.faults
            continue
        first_source, first = schedules.setdefault(schedule.name, (source, schedule))
        if first != schedule:
            raise UsageError(f"{first_source} and {source} are both named {schedule.name}; rename one")
    if faults:
        raise ScheduleError(faults)
    return list(schedules.values())

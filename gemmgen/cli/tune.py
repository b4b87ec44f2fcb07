"""`gemmgen tune`."""

from pathlib import Path
from typing import Any

import click

from gemmgen.cli.problems import Request, Seconds, tuning_options

_SECONDS_FOR_EACH_M, _SECONDS_FOR_A_SUITE = 20.0, 600.0


@click.command()
@click.argument("source", metavar="[SCHEDULE]", required=False)
@click.option(
    "-o",
    "--output",
    type=click.Path(readable=False, path_type=Path),
    required=True,
    metavar="PATH",
    help="The schedule file to write, or with --suite the folder.",
)
@tuning_options
@click.option(
    "--seconds",
    type=Seconds(),
    help=f"The budget for each M ({_SECONDS_FOR_EACH_M:g}), or for a suite ({_SECONDS_FOR_A_SUITE:g}).",
)
@click.option("--ray", metavar="ADDRESS", help="Use the GPUs of this Ray cluster: HOST:PORT, or auto.")
@click.option("--no-save", is_flag=True, help="Do not save the winners for gemmgen.matmul.")
def tune(
    source: str | None, output: Path, seconds: float | None, ray: str | None, no_save: bool, **options: Any
) -> None:
    """Search for the fastest schedule on this GPU.

    The fields of SCHEDULE and --set are kept. Several values of M give a file with variants, and a suite
    gives a file for each weight. After an interruption, the same command goes on where it stopped.
    """
    from gemmgen.cli import tune_job, tune_suite

    request = Request(targets=() if source is None else (source,), sweeps=(), **options)
    if request.suites:
        tune_suite.run(request, output, seconds or _SECONDS_FOR_A_SUITE, not no_save, ray)
    else:
        tune_job.run(request, output, seconds or _SECONDS_FOR_EACH_M, not no_save, ray)

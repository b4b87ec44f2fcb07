"""The command group, and how a failure becomes a message and an exit status.

Commands import their machinery when they run, so that none pays for another's.
"""

import io
import os
import sys
import warnings
from typing import Any

import click

from gemmgen import __version__
from gemmgen.cli.build import build
from gemmgen.cli.calibrate import calibrate
from gemmgen.cli.explain import explain
from gemmgen.cli.info import info
from gemmgen.cli.measure import bench, verify
from gemmgen.cli.options import check_repeats, debug_option
from gemmgen.cli.tune import tune
from gemmgen.errors import Error

_INTERRUPTED = 130


class _Group(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            check_repeats(command, arguments)
        return name, command, arguments

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: click.echo(f"warning: {message}", err=True)
                return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            click.echo("interrupted", err=True)
            ctx.exit(_INTERRUPTED)
        except Exception as error:
            if ctx.meta.get("debug"):
                import traceback

                traceback.print_exc()
            elif isinstance(error, Error | OSError):
                click.echo(f"error: {error}", err=True)
            else:
                click.echo(f"internal error: {error!r}; --debug shows where", err=True)
            ctx.exit(error.exit_status if isinstance(error, Error) else 1)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, message="gemmgen %(version)s")
@debug_option
def main() -> None:
    """Compile GEMM schedules to CUDA kernels, check their results and time them."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale lacks must not cost the report
        sys.stdout.reconfigure(errors="backslashreplace")
    # A command's trial launches are no program's products, and would join the very suite that it reads.
    os.environ.pop("GEMMGEN_RECORD", None)


for command in (build, verify, bench, explain, tune, calibrate, info):
    main.add_command(command)

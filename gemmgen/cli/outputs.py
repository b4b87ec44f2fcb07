"""A command checks the files that it will write before it measures, and replaces them only whole."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import click

from gemmgen.errors import UsageError
from gemmgen.resources import draft_path, publish, saved_dirs

_DESCRIPTOR = re.compile(r"/dev/(stdout|stderr|fd/[0-9]+)|/proc/self/fd/[0-9]+")


@dataclass(frozen=True)
class OutputFile:
    option: str
    path: Path

    def __str__(self) -> str:
        return f"{self.option} {self.path}"

    @property
    def is_standard_output(self) -> bool:
        return str(self.path) == "-"

    @property
    def is_stream(self) -> bool:
        """Say whether it is a pipe, a device or an open descriptor, which cannot be replaced."""
        is_special = os.path.exists(self.path) and not os.path.isfile(self.path)
        return self.is_standard_output or is_special or bool(_DESCRIPTOR.fullmatch(str(self.path)))

    @property
    def target(self) -> Path:
        """Return the file itself, so that a link to it stays a link."""
        return Path(os.path.realpath(self.path))

    def names(self, other: str | Path) -> bool:
        """Say whether this is that file, by whatever path or link. Neither need exist yet."""
        if self.is_standard_output:
            return str(other) == "-"
        if os.path.exists(self.path) and os.path.exists(other):
            return os.path.samefile(self.path, other)
        return str(self.target) == os.path.realpath(other)

    def check_writable(self) -> None:
        if self.is_standard_output:
            return
        if os.path.exists(self.path) and not os.access(self.path, os.W_OK):
            raise UsageError(f"{self}: cannot be written")
        if self.is_stream:
            return
        if not os.path.isdir(folder := self.target.parent):
            shown = folder if os.path.islink(self.path) else self.path.parent
            raise UsageError(f"{self}: there is no folder {shown}")
        try:
            if len(os.fsencode(self.target.name)) > os.pathconf(folder, "PC_NAME_MAX"):
                raise UsageError(f"{self}: cannot be written (the name is too long)")
            (draft := draft_path(self.target)).touch(exist_ok=False)
            draft.unlink()
        except OSError as error:
            raise UsageError(f"{self}: cannot be written ({folder}: {error.strerror})") from None

    def write(self, content: str | bytes) -> None:
        """Replace the file whole, or raise OSError and leave it as it was."""
        data = content if isinstance(content, bytes) else content.encode(errors="backslashreplace")
        if self.is_stream:
            with click.open_file(self.path, "ab") as stream:
                stream.write(data)
                stream.flush()
        else:
            publish(self.target, data)


def saved_files() -> dict[Path, str]:
    """Return the calibrations and tunings that every command reads, in the form of `check_outputs`."""
    roles = {"calibration": "an input, a GPU's calibration", "tunings": "an input, a GPU's saved tunings"}
    folders = {root / name: role for name, role in roles.items() for root in saved_dirs()}
    return {path: role for folder, role in folders.items() for path in folder.glob("*.json")}


def check_outputs(outputs: Iterable[OutputFile], inputs: Mapping[Path, str]) -> None:
    """Refuse any output that cannot be written or that would replace an input, given with what it is."""
    from gemmgen.toolchain.folder import is_built_file

    taken = dict(inputs)
    for output in outputs:
        for path, role in taken.items():
            if output.names(path):
                raise UsageError(f"{output}: that is {role}")
        if not output.is_stream and is_built_file(output.path):
            raise UsageError(f"{output}: that is a file of a built kernel")
        output.check_writable()
        taken[output.path] = f"another output; {output.option} and this option both name it"


def write_or_tell(output: OutputFile, render: Callable[[], str | bytes]) -> bool:
    """Write one output and say whether that worked. A failure is printed, so that the others can go on."""
    try:
        output.write(render())
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else repr(error)
        outcome = "; the file is left as it was" * (not output.is_stream and os.path.exists(output.path))
        click.echo(f"error: {output}: not written: {cause}{outcome}", err=True)
        return False
    return True

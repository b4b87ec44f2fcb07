"""Adds counts to a recording, which several processes may do at once."""

import contextlib
import csv
import io
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

from gemmgen.errors import UsageError
from gemmgen.recording.rows import ProductCells
from gemmgen.resources import holding_lock, publish

FORMAT = 1
_TITLE = re.compile(r"\W*gemmgen recording format ([0-9]{1,9})\b")
_HEADER = ["name", "count", *ProductCells._fields]


class Counted(NamedTuple):
    name: str
    calls: int


def check_format(text: str, source: str) -> None:
    """Refuses a recording that a later gemmgen wrote. Any other text passes."""
    if (title := _TITLE.match(text)) and int(title[1]) > FORMAT:
        raise UsageError(f"{source}: has format {title[1]}, and this gemmgen reads {FORMAT}; upgrade gemmgen")


def add_counts(path: Path, counts: Mapping[ProductCells, Counted]) -> None:
    """Replaces the file whole, so that a killed process leaves the old recording or the new one.

    Raises UsageError or OSError, and leaves the file as it is, if that holds anything but a recording.
    """
    if path.exists() and not path.is_file():
        raise UsageError(f"{path}: is not an ordinary file")
    with _locked(path) as file:
        rows = _parse(file.read(), path)
        for cells, new in counts.items():
            old = rows.get(cells, Counted("", 0))
            rows[cells] = Counted(old.name or new.name, old.calls + new.calls)
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerows([[f"# gemmgen recording format {FORMAT}"], _HEADER])
        writer.writerows((*counted, *cells) for cells, counted in rows.items())
        publish(path, text.getvalue().encode())


def _parse(content: bytes, path: Path) -> dict[ProductCells, Counted]:
    """Rows may have been named, moved or deleted. Any other edit would be lost in a rewrite, and raises."""
    rows: dict[ProductCells, Counted] = {}
    if not content.strip():
        return rows
    try:
        text = content.decode("utf-8-sig")
        check_format(text, str(path))
        lines = csv.reader(io.StringIO(text, newline=None))
        if not (_TITLE.match(text) and next(lines) and next(lines, None) == _HEADER):
            raise UsageError(f"{path}: is not a recording as gemmgen writes it; name a new file")
        for cells in filter(any, lines):
            if len(cells) != len(_HEADER) or not cells[1].isdecimal():
                raise UsageError(f"{path}:{lines.line_num}: is not a row of a recording; repair or delete it")
            old = rows.get(product := ProductCells(*cells[2:]), Counted("", 0))
            rows[product] = Counted(old.name or cells[0], old.calls + int(cells[1]))
    except (UnicodeDecodeError, csv.Error) as error:
        raise UsageError(f"{path}: is not a recording ({error}); name a new file") from None
    return rows


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    """Locks the file itself, which leaves no other in the user's folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with path.open("a+b") as file, holding_lock(file.fileno()):
            # The process that held the lock may have replaced the file meanwhile.
            if path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat()):
                file.seek(0)
                yield file
                return

"""The options by which `verify`, `bench` and `tune` are told what to run."""

import itertools
import math
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

import click

from gemmgen.cli.options import debug_option, parse_assignments, set_option
from gemmgen.errors import UsageError

if TYPE_CHECKING:
    from gemmgen.measure.suites import Case

T = TypeVar("T")

_DEFAULT_SUITE = "quick"
_MOST_CASES = 20_000


class Seconds(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "seconds"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        seconds: float = click.FLOAT.convert(value, param, ctx)
        if not 0 < seconds <= 86_400:  # false for NaN, which click's own range lets through
            self.fail(f"{value} is not above 0 and at most 86400", param, ctx)
        return seconds


_SIZES = (
    click.option("--shape", "shapes", multiple=True, metavar="MxNxK", help="A problem; may be repeated."),
    click.option(
        "--m", metavar="LIST", help="With --n and --k: every combination of the lists, as in 1,16,64."
    ),
    click.option("--n", metavar="LIST"),
    click.option("--k", metavar="LIST"),
)
_FIELDS = (
    click.option("--dtype", metavar="TYPE", help="As in fp16, tf32, or '{a: bf16, b: bf16, out: fp32}'."),
    click.option("--precision", metavar="WORD", help="full; tf32 or split for fp32; fast for FP8."),
    click.option("--layout", metavar="A,B[,OUT]", help="As in row,col."),
    click.option("--batch", metavar="COUNT", help="Products in each call."),
    click.option("--epilogue", metavar="TEXT", help="As in 'relu(acc + bias[n])'."),
    click.option("--scaling", metavar="WORD", help="block, for FP8 with block scales, or none."),
    click.option(
        "--groups", metavar="COUNT", help="A grouped product; M, or with grouped: k its K, counts all groups."
    ),
    set_option,
)
_RUNNING = (
    click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, metavar="N", help="Of the inputs."),
    click.option(
        "--timeout",
        type=Seconds(),
        default=20.0,
        show_default=True,
        help="After this, a kernel counts as hung.",
    ),
    debug_option,
)
_TARGETS = click.argument("targets", metavar="[TARGET]...", nargs=-1)
_SUITES = click.option(
    "--suite",
    "suites",
    multiple=True,
    metavar="NAME|FILE",
    help="A shipped suite or a CSV file; may be repeated.",
)
_SWEEPS = click.option(
    "--sweep", "sweeps", multiple=True, metavar="KEY=V1,V2", help="A row for each value; several combine."
)


def _with_options(*options: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


problem_options = _with_options(_TARGETS, *_SIZES, _SUITES, *_FIELDS, _SWEEPS, *_RUNNING)
tuning_options = _with_options(*_SIZES, _SUITES, *_FIELDS, *_RUNNING)


@dataclass(frozen=True)
class Request:
    """Holds the values of `problem_options`."""

    targets: tuple[str, ...]
    shapes: tuple[str, ...]
    m: str | None
    n: str | None
    k: str | None
    suites: tuple[str, ...]
    dtype: str | None
    precision: str | None
    layout: str | None
    batch: str | None
    epilogue: str | None
    scaling: str | None
    groups: str | None
    settings: tuple[str, ...]
    sweeps: tuple[str, ...]
    seed: int
    timeout: float

    def read_settings(self) -> dict[str, str]:
        return parse_assignments("--set", self.settings)

    def read_sweeps(self) -> dict[str, list[str]]:
        from gemmgen.language.fields import FIELDS, find_field
        from gemmgen.language.messages import suggestion
        from gemmgen.language.thousands import find_split_number

        texts = parse_assignments("--sweep", self.sweeps)
        sweeps = {key: split_values(text) for key, text in texts.items()}
        for key, values in sweeps.items():
            _warn(f"--sweep {key}", find_split_number(texts[key]))
            if find_field(name := key.partition(".")[0]) is None:
                raise UsageError(f"--sweep {key}: unknown field{suggestion(name, FIELDS)}")
            if not all(values):
                raise UsageError(f"--sweep {key}: has an empty value")
        return sweeps

    def read_cases(self) -> list["Case"]:
        """List the problems. Every option but the sizes applies to all of them, and overrides a suite."""
        from gemmgen.language.values import MAX_SIZE, Count, Size, parse_size
        from gemmgen.measure.suites import Case, read_suite, spell_key

        shapes: list[Any] = [_named("--shape", parse_size, text) for text in self.shapes]
        for text in self.shapes:
            _warn("--shape", Size.doubt(text))
        lists = {"--m": self.m, "--n": self.n, "--k": self.k}
        if any(text is not None for text in lists.values()):
            if absent := [option for option, text in lists.items() if text is None]:
                raise UsageError(f"--m, --n and --k go together; add {' and '.join(absent)}")
            sizes = [_read_sizes(option, str(text)) for option, text in lists.items()]
            if math.prod(map(len, sizes)) > _MOST_CASES:
                raise UsageError(f"--m, --n and --k give more than {_MOST_CASES:,} problems")
            shapes += itertools.product(*sizes)
        cases = [case for suite in dict.fromkeys(self.suites) for case in read_suite(suite)]
        cases += [Case(shape=shape) for shape in shapes]
        if not cases:
            names_shape = self.targets or "shape" in {*self.read_settings(), *self.read_sweeps()}
            cases = [Case()] if names_shape else read_suite(_DEFAULT_SUITE)

        fields = self._fields()
        overruled = {key.partition(".")[0] for key in fields} | {*map(spell_key, self.read_settings())}
        if "dtype" in overruled:  # a suite's precision goes with its type
            overruled.add("precision")
        batch = None if self.batch is None else _named("--batch", Count(MAX_SIZE), self.batch)
        groups = None if self.groups is None else _named("--groups", Count(MAX_SIZE), self.groups)
        grouping = {"grouped": "true"} if groups else {}  # a row with groups along K keeps them there
        return [
            replace(
                case,
                batch=batch or (1 if groups else case.batch),
                groups=groups or case.groups,
                fields=grouping | _without(case.fields.items(), overruled) | fields,
            )
            for case in cases
        ]

    def _fields(self) -> dict[str, str]:
        from gemmgen.language.fields import parse_precision
        from gemmgen.language.values import fold

        dtype = self.dtype
        precision = None if self.precision is None else _named("--precision", parse_precision, self.precision)
        if fold(dtype) == "tf32" and precision in (None, "tf32"):  # over a target's own precision too
            dtype, precision = "fp32", "tf32"
        layout = self.layout and self.layout.replace("/", ",")
        fields = {"layout": layout, "epilogue": self.epilogue, "precision": precision}
        fields |= {"scaling": self.scaling}
        if dtype is not None and "{" not in dtype:  # the inputs alone: a target keeps its others
            fields |= {"dtype.a": dtype, "dtype.b": dtype}
        else:
            fields["dtype"] = dtype
        return {key: value for key, value in fields.items() if value is not None}


def _read_sizes(option: str, text: str) -> list[int]:
    from gemmgen.language.thousands import find_split_number
    from gemmgen.language.values import MAX_SIZE, Count

    _warn(option, find_split_number(text, guess=True))
    return [_named(option, Count(MAX_SIZE), size) for size in re.split(r"\s*,\s*|\s+", text.strip())]


def _warn(option: str, doubt: str) -> None:
    if doubt:
        warnings.warn(f"{option}: {doubt}", stacklevel=1)


def _without(fields: Iterable[tuple[str, Any]], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in fields if key not in keys and key.partition(".")[0] not in keys}


def _named(option: str, parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except UsageError as error:
        raise UsageError(f"{option}: {error}") from None


def split_values(text: str) -> list[str]:
    """Split at the commas outside brackets, so that `[2, 1]` and `max(acc, 0)` stay whole."""
    values, depth = [""], 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += character
    return list(dict.fromkeys(value.strip() for value in values))

"""Options that several commands share."""

import warnings
from collections.abc import Iterable

import click

from gemmgen.errors import UsageError


def _remember_debug(context: click.Context, _: click.Parameter, value: bool) -> None:
    if value:
        context.meta["debug"] = True


debug_option = click.option(
    "--debug", is_flag=True, expose_value=False, callback=_remember_debug, help="Show tracebacks."
)
set_option = click.option(
    "--set", "settings", multiple=True, metavar="KEY=VALUE", help="Set a schedule field, as in stages=4."
)


def parse_assignments(option: str, texts: Iterable[str]) -> dict[str, str]:
    assignments: dict[str, str] = {}
    for text in texts:
        key, _, value = (part.strip() for part in text.partition("="))
        if not key or not value:
            raise UsageError(f"{option} {text!r}: expected KEY=VALUE, as in {option} stages=4")
        if key in assignments:
            raise UsageError(f"{option} gives {key} twice")
        for other, earlier in assignments.items():
            if field := _shared_field(key, other):
                _report_dropped(f"{option} {field}", field, [earlier, value])
        assignments[key] = value
    return assignments


def read_overrides(settings: Iterable[str], **options: str | None) -> dict[str, str]:
    """Returns the fields of `--set`, and those that have an option of their own, such as `--arch`."""
    overrides = parse_assignments("--set", settings)
    for name, value in options.items():
        if value is not None:
            others = [overrides.pop(key) for key in list(overrides) if _shared_field(key, name)]
            if len(_distinct(name, [*others, value])) > 1:
                raise UsageError(f"--{name} and --set both give {name}")
            overrides[name] = value
    return overrides


def check_repeats(command: click.Command, arguments: list[str]) -> None:
    """Finds each option that takes one value and was given several, of which click keeps the last."""
    options = [each for each in command.params if isinstance(each, click.Option) and not each.is_flag]
    lists = click.Command(
        None,
        params=[click.Option([*each.opts, str(each.name)], multiple=True) for each in options],
        context_settings={"ignore_unknown_options": True, "allow_extra_args": True},
        add_help_option=False,
    )
    given = lists.make_context(None, list(arguments), resilient_parsing=True).params
    for option in options:
        if not option.multiple:
            _report_dropped(option.opts[-1], str(option.name), given[str(option.name)] or [])


def _report_dropped(option: str, name: str, values: list[str]) -> None:
    """A script may rely on the last value to override its defaults, but not on a build for two chips."""
    if len(distinct := _distinct(name, values)) < 2:
        return
    cause = f"{option} takes one value, and was given {' and '.join(distinct)}"
    if name == "arch":
        remedy = f"run the command once for each, or build a --library with --arch {','.join(distinct)}"
        raise UsageError(f"{cause}; a folder holds one chip's kernels, so {remedy}")
    warnings.warn(f"{cause}; only {values[-1]} is used", stacklevel=1)


def _distinct(name: str, values: list[str]) -> list[str]:
    if name == "arch" and len(values) > 1:
        from gemmgen.language.fields import parse_arch

        values = [parse_arch.find(value) or value for value in values]
    return list(dict.fromkeys(values))


def _shared_field(one: str, other: str) -> str | None:
    """Returns the field, or the part of one, that both keys are spellings of."""
    from gemmgen.language.fields import find_field

    (head, dot, part), (other_head, _, other_part) = one.partition("."), other.partition(".")
    field = find_field(head)
    return (
        f"{field.name}{dot}{part}"
        if field and (field, part) == (find_field(other_head), other_part)
        else None
    )

"""`gemmgen build --library`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import click

from gemmgen.api.assembly import Assembly, ProductRequest
from gemmgen.completion.complete import complete
from gemmgen.completion.contract import contract_of
from gemmgen.errors import CompileError, Fault, ScheduleError, UsageError
from gemmgen.language.fields import find_field, parse_arch
from gemmgen.language.messages import abridged
from gemmgen.language.names import parse_name
from gemmgen.language.reader import read_schedule
from gemmgen.language.schedule import Schedule
from gemmgen.manifest.index import ProductEntry
from gemmgen.measure.products import list_products
from gemmgen.measure.suites import Case, read_suite
from gemmgen.runtime import driver
from gemmgen.targets import DEFAULT_ARCH, TARGETS, Gpu
from gemmgen.toolchain.artifact import Artifact
from gemmgen.toolchain.library import write_library


def build_library(
    name: str,
    sources: Sequence[str],
    suites: Sequence[str],
    output: Path,
    overrides: Mapping[str, str],
    strict: bool,
) -> None:
    try:
        name = parse_name(name)
    except UsageError as error:
        raise UsageError(f"--library: {error}") from None
    chips = [value for key, value in overrides.items() if find_field(key) is find_field("arch")]
    settings = {key: value for key, value in overrides.items() if find_field(key) is not find_field("arch")}
    arches = _read_arches(chips[-1]) if chips else []
    schedules = _read_schedules(sources, settings)
    requests = _merge([*map(_request_of, schedules), *_read_suites(suites, settings)])
    named = [each.arch or DEFAULT_ARCH for request in requests for each in request.schedules]
    gpus = _gpus(arches or named)
    assembly = Assembly([_without_native(each) for each in requests], gpus)
    click.echo(f"kernels to compile: {len({job.key for job in assembly.jobs})}", err=True)
    products, kernels = assembly.compile()
    problems = _compiler_warnings(products, kernels)
    if strict and problems:
        raise CompileError("\n".join(problems))
    _report(write_library(name, products, kernels, output), products, kernels)
    for problem in problems:
        click.secho(f"WARNING: {problem}", err=True, fg="yellow", bold=True)


def _read_arches(text: str) -> list[str]:
    try:
        return [parse_arch(word) for word in text.replace(",", " ").split() or [text]]
    except UsageError as error:
        raise UsageError(f"--arch: {error}") from None


def _gpus(arches: Sequence[str]) -> list[Gpu]:
    """The GPU present stands for its arch if native is asked for, and otherwise the arch's usual part."""
    gpus = {arch: target.part for arch, target in TARGETS.items() if arch in arches}
    if "native" in arches:
        gpu = driver.device_info(0)
        gpus[gpu.require_arch()] = gpu
    return list(gpus.values())


def _without_native(request: ProductRequest) -> ProductRequest:
    """A schedule for whichever GPU is present suits any chip as well as it can."""
    schedules = (read_schedule(x, {"arch": None}) if x.arch == "native" else x for x in request.schedules)
    return replace(request, schedules=tuple(schedules))


def _read_schedules(sources: Sequence[str], settings: Mapping[str, str]) -> list[Schedule]:
    schedules = []
    faults: list[Fault] = []
    for source in sources:
        try:
            schedules.append(read_schedule(source, settings, rules=complete))
        except ScheduleError as error:
            faults += error.faults
    if faults:
        raise ScheduleError(faults)
    return list(dict.fromkeys(schedules))


def _request_of(schedule: Schedule) -> ProductRequest:
    """A file's `shape` gives the weight's sizes, and leaves M free unless variants already divide it."""
    free = schedule if schedule.variants else replace(schedule, shape=None)
    shapes = (schedule.shape,) if schedule.shape else ()
    return ProductRequest(schedule.name, (free,), shapes, Case().batch_for(schedule))


def _read_suites(suites: Sequence[str], settings: Mapping[str, str]) -> list[ProductRequest]:
    products = list_products([case for suite in suites for case in read_suite(suite)], settings)
    return [ProductRequest(x.name, (x.schedule,), tuple(x.counts), x.batch, True) for x in products]


def _merge(requests: Sequence[ProductRequest]) -> list[ProductRequest]:
    """Requests of one name are one product: a file for each chip, and last the suite's rows."""
    merged: dict[str, ProductRequest] = {}
    for request in requests:
        first = merged.setdefault(request.name, request)
        if first is request:
            continue
        (schedule,), sizes = request.schedules, first.sizes | request.sizes
        is_alike = (
            contract_of(schedule) == contract_of(first.schedules[0]) and first.sizes.items() <= sizes.items()
        )
        is_rival = not request.has_own_batch and any(each.arch == schedule.arch for each in first.schedules)
        if is_rival or not is_alike:
            one, other = (each.origin.file or "the suite" for each in (first.schedules[-1], schedule))
            cause = "are for the same chip" if is_alike else "differ in their sizes or in what they compute"
            raise UsageError(f"{one} and {other} both name a product {request.name}, and {cause}; rename one")
        shapes = tuple(sorted({*first.shapes, *request.shapes}))
        merged[request.name] = replace(request, schedules=(*first.schedules, schedule), shapes=shapes)
    return list(merged.values())


def _compiler_warnings(products: Sequence[ProductEntry], kernels: Sequence[Artifact]) -> list[str]:
    lines = []
    for number, kernel in enumerate(kernels):
        arch, tile = kernel.manifest.arch, "x".join(map(str, kernel.manifest.schedule["tile"]))
        for warning in kernel.warnings:
            users = [each.name for each in products if number in each.kernels_on(arch)]
            lines.append(f"{abridged(users, 3)} on {arch}, with tile {tile}: {warning}")
    return lines


def _report(folder: Path, products: Sequence[ProductEntry], kernels: Sequence[Artifact]) -> None:
    click.echo(folder)
    for product in products:
        sizes = ", ".join(f"{size} = {value}" for size, value in product.sizes.items() if value > 1)
        counts = ", ".join(f"{len(product.kernels_on(arch))} for {arch}" for arch in product.chips)
        click.echo(f"  {product.name} ({sizes or 'any sizes'}): {counts}")
    cubins = {cubin for kernel in kernels for cubin in kernel.cubins}
    click.echo(
        f"  distinct kernels: {len(kernels)}, with {sum(map(len, cubins)) / 1e6:.1f} MB of machine code"
    )

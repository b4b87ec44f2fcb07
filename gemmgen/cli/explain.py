"""`gemmgen explain`."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from gemmgen.cli.options import debug_option, read_overrides, set_option
from gemmgen.errors import UnavailableError
from gemmgen.language.schedule import DEFAULT_SHAPE, Schedule
from gemmgen.targets import Gpu

if TYPE_CHECKING:
    from gemmgen.lowering.plan import Plan

FORMAT = 1


@click.command()
@click.argument("source", metavar="SCHEDULE")
@click.option("--shape", metavar="MxNxK", help="The problem, in place of the schedule's shape.")
@click.option(
    "--batch", type=click.IntRange(1, 2**31 - 1), default=1, metavar="COUNT", help="Products in each call."
)
@click.option(
    "--groups",
    type=click.IntRange(1, 2**31 - 1),
    metavar="COUNT",
    help="A grouped product; M, or with grouped: k its K, counts all groups.",
)
@click.option(
    "--arch", metavar="ARCH", help="The chip, or native for the GPU present and its own calibration."
)
@set_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--ptx", is_flag=True, help="Add the PTX.")
@click.option("--sass", is_flag=True, help="Add the machine code. Needs nvdisasm.")
@debug_option
def explain(
    source: str,
    shape: str | None,
    batch: int,
    groups: int | None,
    arch: str | None,
    settings: tuple[str, ...],
    as_json: bool,
    ptx: bool,
    sass: bool,
) -> None:
    """Show the completed schedule, what it costs and its predicted time. Needs no GPU."""
    from gemmgen.completion.complete import complete
    from gemmgen.completion.explain import explain as explain_plan
    from gemmgen.language.reader import read_schedule
    from gemmgen.language.writer import to_mapping
    from gemmgen.lowering.plan import lower
    from gemmgen.manifest.expressions import evaluate
    from gemmgen.measure.suites import Case

    overrides = read_overrides(settings, shape=shape, arch=arch)
    if groups and not read_schedule(source, overrides).grouped:
        overrides["grouped"] = "true"
    given = read_schedule(source, overrides, rules=complete)
    batch = Case(batch=batch, groups=groups).batch_for(given)
    completed, gpu = _complete(given, batch)

    # The first variant that takes the problem, or else the base.
    sizes = {**dict(zip("mnk", completed.shape or DEFAULT_SHAPE, strict=True)), "batch": batch}
    conditions = [variant.condition for variant in completed.variants]
    index = next(index for index, condition in enumerate([*conditions, 1]) if evaluate(condition, sizes))
    plan = lower(completed)[index]
    asked = to_mapping([*(variant.schedule for variant in given.variants), given][index])
    report = {
        "format": FORMAT,
        "schedule": to_mapping(completed),
        "variant": completed.variants[index].when if index < len(conditions) else None,
        "chosen": [name for name in to_mapping(plan.schedule) if name not in asked],
        "problem": sizes | ({"batch": 1, "groups": batch} if given.grouped else {}),
        **explain_plan(replace(plan.schedule, shape=completed.shape), plan, batch, gpu),
    }
    compiled = _compile(plan, ptx, sass)
    report |= {**compiled, "warnings": report["warnings"] + compiled["warnings"]}
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(_lines(report, plan)))


def _complete(given: Schedule, batch: int) -> tuple[Schedule, Gpu | None]:
    from gemmgen.completion.complete import complete

    if given.arch != "native":
        return complete(given, batch=batch), None
    from gemmgen.api.selection import complete_for
    from gemmgen.runtime import driver

    return complete_for(given, batch=batch), driver.device_info(0)


def _compile(plan: "Plan", ptx: bool, sass: bool) -> dict[str, Any]:
    from gemmgen.toolchain.backends import BACKENDS
    from gemmgen.toolchain.listing import disassemble
    from gemmgen.toolchain.report import read_reports, read_warnings

    backend = BACKENDS[plan.design.backend]
    source, arch = backend.render_source(plan).text, plan.design.target.arch
    try:
        compiled = backend.compiler.compile_source(source, arch)
    except UnavailableError as error:
        if ptx or sass:
            raise
        return {"compiled": None, "warnings": [f"not compiled: {error}"]}
    kernel = next(each for each in read_reports(compiled.log) if each.symbol == plan.symbol)
    found = {
        "registers_at_launch": kernel.registers,
        "shared_bytes": kernel.static_shared_bytes + plan.shared_bytes,
        "spill_bytes": kernel.spill_stores,
    }
    listings = {"ptx": backend.compiler.source_to_ptx(source, arch)} if ptx else {}
    listings |= {"sass": disassemble(compiled.cubin)} if sass else {}
    return {"compiled": found, "warnings": list(read_warnings(compiled.log)), **listings}


def _scaled(value: float, unit: str) -> str:
    power = min(5, (len(str(int(value))) - 1) // 3)
    return f"{value / 1000**power:.4g} {' kMGTP'[power].strip()}{unit}"


def _basis(model: dict[str, Any], arch: str) -> str:
    if model["calibrated_on"] is None:
        cure = "`gemmgen calibrate` on the GPU, then --arch native, makes it accurate"
        return f"not calibrated for {arch}: from the datasheet figures of the {model['gpu']}; {cure}"
    error = f", median error {model['median_error']:.0%}" if model["median_error"] else ""
    source = model["file"] or "the shipped calibration"
    return f"for the {model['gpu']}, with {source} ({model['calibrated_on']}{error})"


def _describe_output(output: dict[str, Any]) -> str:
    shape = "x".join(map(str, output["shape"]))
    return f"{output['name']}, {shape} of {output['dtype']}, {_scaled(output['bytes'], 'B')}"


def _describe_launch(launch: dict[str, Any]) -> str:
    return f"{launch['kernel']}, {launch['blocks']:,} block{'s' * (launch['blocks'] != 1)}"


def _describe_workspace(workspace: dict[str, int]) -> str:
    states = f", of which {_scaled(workspace['reduction_bytes'], 'B')} hold the reductions' partial states"
    return _scaled(workspace["bytes"], "B") + states * bool(workspace["reduction_bytes"])


def _lines(report: dict[str, Any], plan: "Plan") -> list[str]:
    from gemmgen.language.writer import to_yaml

    counts, resources, grid, compiled = (report[key] for key in ("counts", "resources", "grid", "compiled"))
    count = "groups {groups}" if "groups" in report["problem"] else "batch {batch}"
    problem = ("{m}x{n}x{k}, " + count).format(**report["problem"])
    registers = (
        f"about {resources['registers_estimated']} of {resources['registers_limit']} for a compute thread"
    )
    shared = (
        f"{resources['shared_bytes']:,} B: a ring of {plan.design.stages} x {resources['stage_bytes']:,} B"
    )
    if compiled:
        registers += (
            f"; compiled: {compiled['registers_at_launch']} at launch, {compiled['spill_bytes']} B of spills"
        )
        shared += f"; compiled: {compiled['shared_bytes']:,} B"
    shared_tiles = f", {grid['shared_tiles']:,} of them shared along K" * bool(grid["shared_tiles"])
    rows = {
        "Problem": problem + (f"; the variant for {report['variant']}" if report["variant"] else ""),
        "Outputs": "; ".join(map(_describe_output, report["outputs"])),
        "Arithmetic": f"{_scaled(counts['flops'], 'FLOP')}; {_scaled(counts['issued_flops'], 'FLOP')} issued",
        "DRAM": _scaled(counts["dram_bytes"], "B"),
        "L2": _scaled(counts["l2_bytes"], "B"),
        "Shared memory": "{} written, {} read".format(
            *(_scaled(counts[f"shared_bytes_{x}"], "B") for x in ("written", "read"))
        ),
        "Barriers": "{mbarriers} mbarriers a block; {barrier_waits:,} waits by warps".format(
            **resources, **counts
        ),
        "Registers": registers,
        "Block": f"{resources['threads']} threads, {resources['blocks_per_sm']} an SM; {shared}",
        "Grid": "{blocks:,} blocks; {tiles:,} tiles of {k_blocks:,} K blocks".format(**grid) + shared_tiles,
        "Waves": f"{grid['waves']:,}, the last {grid['last_wave_fill']:.0%} full",
        "Launches": "; ".join(map(_describe_launch, report["launches"])),
        "Workspace": _describe_workspace(report["workspace"]),
        "Roofline": f"{report['floor_us']:,.1f} us",
        "Predicted": f"{report['predicted_us']:,.1f} us. {report['summary']}",
        "Model": _basis(report["model"], plan.design.target.arch),
    }
    fields = to_yaml(plan.schedule).splitlines()
    return [
        *(f"{line:36}  # chosen" if line.partition(":")[0] in report["chosen"] else line for line in fields),
        "",
        *(f"{label:14} {text}" for label, text in rows.items()),
        *(f"WARNING: {warning}" for warning in report["warnings"]),
        *(f"\n{report[kind].rstrip()}" for kind in ("ptx", "sass") if kind in report),
    ]

"""What one call on dense, aligned arrays writes and launches, by the manifest's own expressions."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from gemmgen.lowering.finishing import finishing_values
from gemmgen.lowering.launches import describe
from gemmgen.lowering.plan import Plan
from gemmgen.manifest.expressions import evaluate
from gemmgen.manifest.format import WORKSPACE_ALIGNMENT, Value
from gemmgen.manifest.signature import SOURCE_LINES, ArgumentSpec


def _dense(spec: ArgumentSpec, sizes: Mapping[str, int]) -> dict[str, int]:
    """Returns the manifest's variables for one array."""
    lines, length = (evaluate(extent, sizes) for extent in spec.lines_and_length)
    strides = {"ld": length, "step": 1, "batch_stride": lines * length * spec.batched}
    return {spec.variable: WORKSPACE_ALIGNMENT} | {f"{spec.variable}.{x}": strides[x] for x in strides}


def _output(spec: ArgumentSpec, sizes: Mapping[str, int], is_grouped: bool) -> dict[str, Any]:
    leads = spec.batched and (is_grouped or sizes["batch"] > 1)
    shape = [*[sizes["batch"]] * leads, *(spec.sized(sizes)[axis] for axis in spec.axes)]
    return {
        "name": spec.name,
        "dtype": spec.dtype,
        "shape": shape,
        "bytes": math.prod(shape) * spec.alignment,
    }


def describe_call(
    plan: Plan, sizes: Mapping[str, int], sms: int, clusters: int
) -> tuple[dict[str, Any], list[str]]:
    """Returns the outputs, launches and workspace, and the message of each unmet requirement.

    The GPU has so many SMs, and holds so many of the kernel's clusters at once.
    """
    signature = plan.design.signature
    if axis := signature.gathered_axis:  # which takes each line once
        sizes = {**sizes, SOURCE_LINES: sizes[axis]}
    (variant,) = describe(plan.schedule, (plan,), ()).variants
    known = {**sizes, "sm_count": sms, f"resident.{plan.symbol}": clusters}
    for spec in signature.arrays.values():
        known |= _dense(spec, sizes)
    known = with_values(known, variant.values)
    states, states_end = finishing_values(plan, 0)
    roles = {plan.symbol: "product"} | {each.symbol: "finishing" for each in plan.finishers}
    roles |= {plan.sorter.symbol: "sorting"} if plan.sorter else {}
    roles |= {plan.summer.symbol: "summing"} if plan.summer else {}
    report = {
        "outputs": [
            _output(signature.arrays[name], sizes, bool(signature.cut)) for name in signature.outputs
        ],
        "launches": [
            {
                "kernel": launch.symbol,
                "role": roles.get(launch.symbol, "repacking"),
                "blocks": math.prod(evaluate(blocks, known) for blocks in launch.grid),
            }
            for launch in variant.launches
            if evaluate(launch.when, known)
        ],
        "workspace": {
            "bytes": evaluate(variant.workspace, known),
            "reduction_bytes": evaluate(states_end, with_values(known, states)),
        },
    }
    return report, [each.message for each in variant.requires if not evaluate(each.holds, known)]


def with_values(known: Mapping[str, int], values: Iterable[Value]) -> dict[str, int]:
    result = dict(known)
    for value in values:
        result[value.name] = evaluate(value.value, result)
    return result

"""Rules on what the CuTe backend covers, which is a part of what the CUDA backend does."""

from gemmgen.dtypes import FP8
from gemmgen.language.messages import Objection, Objections, listed
from gemmgen.language.operations import OPERATIONS
from gemmgen.language.schedule import Schedule
from gemmgen.language.tree import Apply
from gemmgen.lowering.design import Design
from gemmgen.lowering.tiling import FRAGMENT_ROWS, ceil_div

# The values that it takes of each field that it limits.
CUTE_VALUES: dict[str, tuple[object, ...]] = {
    "arch": ("sm_90a",),
    "mma": ("wgmma",),
    "thread_tile": (),
    "load_bytes": (),
    "scheduler": ("data_parallel", "persistent"),
    "split_k": (1,),
    "batch_invariant": (False,),
    "scaling": ("none",),
    "grouped": (False,),
    "gather": ("none",),
}
_INPUTS = ("fp16", "bf16", *FP8)
_ARRAYS = ("fp16", "bf16", "fp32")
_TYPES = {"a": _INPUTS, "acc": ("fp32",), "out": (*_ARRAYS, *FP8)}  # B's follows from A's


def _refusal(field: str, what: str, cure: str) -> Objection:
    return field, f"backend: cute does not cover {what}; {cure}, or use backend: cuda"


def cute_fields(schedule: Schedule) -> Objections:
    if schedule.backend != "cute":
        return
    for field, values in CUTE_VALUES.items():
        if (value := getattr(schedule, field)) not in (None, *values):
            words = [str(each).lower() for each in values]
            shown = str(list(value) if isinstance(value, tuple) else value).lower()
            yield _refusal(field, shown, f"use {listed(words)}" if words else "leave it out")
    if schedule.epilogue.is_gated:
        yield _refusal("epilogue", "gate and up", "write it over acc")
    epilogue = schedule.epilogue
    if epilogue.reductions:
        yield _refusal("epilogue", "reductions", "write one expression")
    elif not epilogue.is_one_expression:
        yield _refusal(
            "epilogue", "several outputs" if epilogue.further_outputs else "let", "write one expression"
        )
    elif epilogue.position_lines:
        yield _refusal("epilogue", "m and n as values", "pass them as vectors")
    elif lacking := [
        x.operation for x in epilogue.nodes() if isinstance(x, Apply) and not OPERATIONS[x.operation].cute
    ]:
        yield _refusal("epilogue", lacking[0], "write it with other operations")
    types = schedule.dtype
    given = [(name, getattr(types, name), allowed) for name, allowed in _TYPES.items()]
    for name, dtype, allowed in (*given, *((name, dtype, _ARRAYS) for name, dtype in types.arrays)):
        if dtype not in (None, *allowed):
            yield _refusal("dtype", f"{name}: {dtype}", f"use {listed(allowed)}")
            return


def cute_design(design: Design) -> Objections:
    if design.backend != "cute":
        return
    rows, axis = design.oriented(design.tile)[0], design.oriented("MN")[0]
    step = FRAGMENT_ROWS * design.oriented(design.warps)[0]
    if rows % step:
        what = f"an {axis} of {rows}, which is not a multiple of its warps' {step}"
        yield _refusal("tile", what, f"make it {ceil_div(rows, step) * step}")

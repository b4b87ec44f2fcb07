"""Each chip's default kernel for each type."""

import pytest

from gemmgen.completion.complete import complete
from gemmgen.errors import ScheduleError
from gemmgen.language.reader import read_schedule
from gemmgen.lowering.plan import lower
from gemmgen.toolchain.build import build

KINDS = {
    **{name: {"dtype": name} for name in ("fp16", "bf16", "int8", "e4m3", "e5m2", "tf32", "fp32", "fp64")},
    "split": {"dtype": "fp32", "precision": "split"},
    "fast": {"dtype": "e4m3", "precision": "fast"},
    "fp16_sums": {"dtype": {"a": "fp16", "b": "fp16", "acc": "fp16"}},
}
NO_TENSOR_CORES = dict.fromkeys(("tf32", "split", "fast", "fp16_sums"))
NO_FP8 = {"e4m3": "simt", "e5m2": "simt", "fast": None}
# A block's KiB of shared memory, the usual family, and the exceptions besides fp32. None is a refusal.
CHIPS = {
    "sm_61": (48, "simt", NO_TENSOR_CORES),
    "sm_75": (64, "simt", NO_TENSOR_CORES),
    "sm_80": (163, "mma_sync", NO_FP8),
    "sm_86": (99, "mma_sync", NO_FP8),
    "sm_89": (99, "mma_sync", {}),
    "sm_90a": (227, "wgmma", {"fp64": "mma_sync"}),
    "sm_100": (227, "mma_sync", {}),
    "sm_120": (99, "mma_sync", {}),
}
# Every type, and each instruction on the oldest chip that has it. The shipped schedules cover Hopper.
COMPILED = {
    "sm_75": ("fp32", "fp16"),
    "sm_80": ("bf16", "int8", "fp64", "tf32"),
    "sm_86": ("split", "fp16_sums"),
    "sm_89": ("e4m3", "fp32"),
    "sm_100": ("fp64", "fast"),
    "sm_120": ("fp16", "e5m2"),
}


@pytest.mark.parametrize("arch", CHIPS)
def test_the_family_and_the_shared_memory(arch):
    kib, usual, exceptions = CHIPS[arch]
    for kind, fields in KINDS.items():
        schedule = read_schedule({**fields, "arch": arch})
        if family := {"fp32": "simt", **exceptions}.get(kind, usual):
            (plan,) = lower(complete(schedule))
            assert plan.design.mma == family, kind
            assert plan.shared_bytes <= kib * 1024, kind
        else:
            with pytest.raises(ScheduleError, match="needs tensor cores"):
                complete(schedule)


@pytest.mark.parametrize(("arch", "kind"), [(arch, kind) for arch in COMPILED for kind in COMPILED[arch]])
def test_it_compiles_without_spills(arch, kind):
    artifact = build(read_schedule({**KINDS[kind], "arch": arch}))
    assert (artifact.manifest.arch, artifact.warnings) == (arch, ())


@pytest.mark.parametrize("out", ["row", "col"])
def test_dgemm_with_a_transposed_b_does_not_spill(out):
    fields = {"dtype": "fp64", "layout": ["col", "row", out], "epilogue": "alpha * acc + beta * c[m, n]"}
    assert build(read_schedule(fields)).warnings == ()

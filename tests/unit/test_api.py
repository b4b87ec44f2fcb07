"""Which kernels `matmul` and `prepare` ask for. Lowering is real here; compiling and launching are not."""

import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gemmgen
from gemmgen import DeviceArray, ScheduleError, UnavailableError, UsageError
from gemmgen.api import functions, selection
from gemmgen.language.schedule import Layout, Types
from gemmgen.lowering.launches import describe
from gemmgen.lowering.plan import lower
from gemmgen.manifest.format import Module, Value
from gemmgen.manifest.signature import stored_signature
from gemmgen.runtime.call import Call
from gemmgen.runtime.context import on_device
from gemmgen.runtime.problem import read_problem
from gemmgen.runtime.repacks import explain_repacks
from gemmgen.toolchain.artifact import Artifact
from gemmgen.toolchain.report import KernelReport
from tests.fake_gpu.driver import FakeDriver


class Builder(list):
    """Stands in for `build_completed`, and lists the schedules that it was given."""

    spilling_tiles = ()
    spill_bytes = 64

    def __call__(self, schedule):
        self.append(schedule)
        plans = lower(schedule)
        manifest = describe(schedule, plans, tuple(Module(plan.stem, "") for plan in plans))
        spills = self.spill_bytes * (schedule.tile in self.spilling_tiles)
        report = KernelReport("gemm", 168, 0, spills, spills)
        return Artifact(manifest, tuple(repr(plan.schedule).encode() for plan in plans), reports=(report,))


@pytest.fixture
def gpu(monkeypatch):
    return FakeDriver(monkeypatch)


@pytest.fixture
def built(gpu, monkeypatch):
    monkeypatch.setattr(selection, "build_completed", builder := Builder())
    monkeypatch.setattr(selection, "_prepared", {})
    selection._recent_kernel.cache_clear()
    yield builder
    selection._recent_kernel.cache_clear()


def empty(*shape, dtype="bf16"):
    return DeviceArray.empty(shape, dtype)


def test_types_and_layouts_are_read_from_the_arrays(built):
    a, b, out = empty(64, 32, dtype="fp16").T, empty(64, 48, dtype="fp16"), empty(48, 32, dtype="fp32").T
    gemmgen.matmul(a, b, out=out, epilogue="acc + bias[n]", bias=empty(48))
    assert built[0].layout == Layout("col", "row", "col")
    assert built[0].dtype == Types("fp16", "fp16", "fp32", "fp32", (("bias", "bf16"),))


@pytest.mark.parametrize("dtype", ["float32", "torch.float32", np.float32, np.dtype("float32")])
def test_out_dtype_spellings(built, dtype):
    assert gemmgen.matmul(empty(8, 8), empty(8, 8), out_dtype=dtype).dtype == np.float32


def test_a_kernel_is_built_once_for_many_problems(built):
    for k in (64, 56, 64):
        gemmgen.matmul(empty(8, k), empty(k, 8))
    assert len(built) == 1


def test_a_given_schedule_keeps_its_fields(built, tmp_path):
    a, b = empty(8, 8), empty(8, 8)
    gemmgen.matmul(a, b, schedule={"tile": [64, 80, 64]})
    path = tmp_path / "mine.yaml"
    for stages in (2, 10):
        path.write_text(f"dtype: bf16\ntile: 64x64x64\nstages: {stages}\n")
        gemmgen.matmul(a, b, schedule=path)
    assert [built[0].tile, built[1].stages, built[2].stages] == [(64, 80, 64), 2, 10]


def test_a_variant_keeps_its_own_shape(built):
    variant = {"when": "m > 64", "shape": [8192, 8192, 8192]}
    gemmgen.matmul(empty(8, 8), empty(8, 8).T, schedule={"variants": [variant]})
    large = selection.pick_kernel(gemmgen.Schedule(Types("bf16", "bf16"), shape=(8192, 8192, 8192)))
    assert built[0].variants[0].schedule.tile == large.schedule.tile != built[0].tile


def test_faults_of_form_and_of_the_rules_are_reported_together(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("dtype: bf16\ntile: [128, 256, 24]\nstagse: 5\narch: native\n")
    with pytest.raises(ScheduleError) as caught:
        gemmgen.compile(path)
    assert [(fault.line, fault.field) for fault in caught.value.faults] == [(2, "tile"), (3, "stagse")]


def test_an_operand_named_like_a_keyword(built, gpu):
    gemmgen.matmul(empty(8, 8), empty(8, 8), epilogue="stream * acc", operands={"stream": 2.0})
    assert [launch.stream for launch in gpu.launches] == [0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda: {"bias": empty(8)}, UsageError, "unknown operand 'bias'"),
        (lambda: {"out": empty(8, 8), "out_dtype": "fp32"}, UsageError, "out_dtype is fp32, but out is bf16"),
        (lambda: {"epiloge": "relu"}, UsageError, "epiloge is no option of this call"),
        (lambda: {"out_dtype": "wide"}, UsageError, "out_dtype"),
        (lambda: {"schedule": "gemm_fp16"}, UsageError, "takes a as fp16, but it is bf16"),
        (lambda: {"epilogue": "acc +"}, ScheduleError, "epilogue"),
        (lambda: {"epilogue": ["acc"]}, ScheduleError, "epilogue"),
        (lambda: {"precision": "tf32"}, ScheduleError, "precision: tf32"),
        (lambda: {"schedule": 3}, ScheduleError, "a schedule is a path"),
    ],
)
def test_refusals_come_before_compiling(built, options, error, message):
    with pytest.raises(error, match=message):
        gemmgen.matmul(empty(8, 8), empty(8, 8), **options())
    assert not built


def test_an_unknown_gpu_is_refused(built, gpu):
    gpu.capability = (3, 5)
    with pytest.raises(UnavailableError, match="sm_35"):
        gemmgen.matmul(empty(8, 8), empty(8, 8))


def test_a_repack_warns_once_at_the_callers_line(built):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for k in (64, 63, 63):
            gemmgen.matmul(empty(8, k), empty(k, 8), schedule={"mma": "wgmma"})
    assert [(each.filename, "repacks" in str(each.message)) for each in caught] == [(__file__, True)]


def test_a_kernel_that_spills_is_passed_over(built):
    schedule = gemmgen.Schedule(Types("bf16", "bf16"), shape=(8192, 8192, 8192))
    first = selection.pick_kernel(schedule).schedule.tile
    selection._recent_kernel.cache_clear()
    built.spilling_tiles = (first,)
    m, n, k = selection.pick_kernel(schedule).schedule.tile
    assert m * n < first[0] * first[1] and k == first[2]
    selection._recent_kernel.cache_clear()
    built.spill_bytes = 12
    assert selection.pick_kernel(schedule).schedule.tile == first


def test_smaller_tiles_shorten_the_longer_side():
    assert list(selection._smaller_tiles((128, 208, 16))) == [(128, 128, 16), (64, 128, 16), (64, 64, 16)]


@pytest.mark.parametrize(
    ("types", "options", "precision"),
    [
        (("fp32", "fp32"), {"precision": "split"}, "split"),
        (("fp32", "fp32"), {"schedule": {"dtype": "tf32"}}, "tf32"),
        (("fp32", "fp32"), {"schedule": {"precision": "tf32"}}, "tf32"),
        (("e4m3", "e5m2"), {"precision": "fast"}, "fast"),
        (("fp64", "fp64"), {"epilogue": "1e300 * acc"}, None),
    ],
)
def test_types_and_precision_reach_the_schedule(gpu, types, options, precision):
    selector = functions._selector(
        options.get("schedule"), options.get("epilogue"), None, options.get("precision"), None
    )
    arrays = {name: empty(8, 8, dtype=dtype)._view for name, dtype in zip("ab", types, strict=True)}
    schedule = selector.schedule_for(read_problem(arrays, {}, selector.signature))
    assert (schedule.dtype.a, schedule.dtype.b, schedule.precision) == (*types, precision)


@pytest.mark.parametrize(
    ("precision", "k", "causes"),
    [
        ("full", 64, ["store b column-major"]),
        ("full", 63, ["store b column-major", "multiples of 16 bytes"]),
        ("split", 64, []),
    ],
)
def test_the_warning_names_the_cause_of_a_repack(built, precision, k, causes):
    """With a manifest that never reads a row-major b in place."""
    artifact = selection.pick_kernel(gemmgen.Schedule(Types("bf16", "bf16"), layout=Layout(b="row"))).artifact
    (variant,) = artifact.manifest.variants
    values = tuple(Value(each.name, 0) if each.name == "b_aligned" else each for each in variant.values)
    variants = (replace(variant, values=values),)
    artifact = replace(
        artifact, manifest=replace(artifact.manifest, schedule={"precision": precision}, variants=variants)
    )
    views = {"a": empty(8, k)._view, "b": empty(k, 64)._view}
    problem = read_problem(views, {}, stored_signature(artifact.manifest))
    with on_device(0) as context:
        messages = list(
            explain_repacks(artifact, context, problem, Call(artifact, problem, context).launch_count)
        )
    assert len(messages) == len(causes) and all(map(str.endswith, messages, causes))


@pytest.mark.filterwarnings("ignore:gemmgen repacks")
@pytest.mark.parametrize("column_major", [False, True])
def test_after_prepare_nothing_is_compiled_or_loaded(built, gpu, column_major):
    a, b = empty(512, 2048).T if column_major else empty(2048, 512), empty(4096, 512).T
    counts = [*range(1, 20), *range(20, 2048, 61)]
    gemmgen.prepare(a[:1], b, m=counts)
    before = len(built), len(gpu.modules)
    assert before[0] > 1
    assert not gpu.launches
    selection._recent_kernel.cache_clear()
    for m in counts:
        gemmgen.matmul(a[:m], b)
    assert (len(built), len(gpu.modules)) == before


@pytest.mark.parametrize("m", [2.5, "many", [-1]])
def test_prepare_refuses_other_row_counts(built, m):
    with pytest.raises(UsageError, match=r"^m "):
        gemmgen.prepare(empty(8, 8), empty(8, 8), m=m)


def test_importing_is_light_and_every_export_exists():
    program = (
        "import sys, gemmgen; print(sorted({'numpy', 'cuda', 'torch', 'cupy', 'jax'} & set(sys.modules)));"
        "from gemmgen import *; print(sorted({'torch', 'cupy', 'jax'} & set(sys.modules)))"
    )
    root = Path(gemmgen.__file__).parent.parent
    result = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)
    assert result.stdout.split() == ["[]", "[]"], result.stderr

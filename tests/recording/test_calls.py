"""Each call is counted, and its row reads back as the very kernel that it ran. Nothing is compiled here."""

from dataclasses import replace

import numpy as np
import pytest

import gemmgen
from gemmgen.api import selection
from gemmgen.language.fields import FIELDS
from gemmgen.measure.entries import list_entries, read_targets
from gemmgen.measure.machine import describe_gpu
from gemmgen.runtime import dispatch
from gemmgen.runtime.call import Call
from tests.unit import test_api
from tests.unit.test_api import empty

gpu, built = test_api.gpu, test_api.built
pytestmark = pytest.mark.filterwarnings("ignore:gemmgen repacks")


def operands(dtype="bf16", m=16):
    return empty(m, 128, dtype=dtype), empty(256, 128, dtype=dtype).T


def matmul(dtype="bf16", m=16, **options):
    return gemmgen.matmul(*operands(dtype, m), **options)


def integers(count, dtype="int32"):
    return gemmgen.DeviceArray.empty((count,), dtype)


CALLS = {
    "plain": matmul,
    "layouts": lambda: gemmgen.matmul(empty(128, 16).T, empty(128, 256), out=empty(256, 16).T),
    "batch": lambda: gemmgen.matmul(empty(3, 16, 128), empty(3, 128, 256)),
    "types": lambda: matmul("fp16", out_dtype="fp32", epilogue="bias_relu", bias=empty(256)),
    "int8": lambda: matmul("int8", out_dtype="bf16", epilogue="alpha * acc", alpha=0.5),
    "split": lambda: matmul("fp32", precision="split"),
    "negated": lambda: matmul(epilogue="-acc"),
    "reduced": lambda: matmul(epilogue={"let y": "acc * acc", "out": "y", "best[m]": "argmax(y)"}),
    "two FP8": lambda: gemmgen.matmul(empty(16, 128, dtype="e4m3"), empty(256, 128, dtype="e5m2").T),
    "scaled": lambda: matmul("e4m3", block_scales=(empty(16, 1, dtype="e8m0"), empty(1, 2, dtype="fp32"))),
    "experts": lambda: gemmgen.grouped_matmul(
        gemmgen.take(empty(9, 128), integers(16)), empty(4, 128, 256), integers(4), epilogue="swiglu"
    ),
    "groups along K": lambda: gemmgen.grouped_matmul(empty(128, 16).T, empty(128, 256), integers(4)),
    "invariant": lambda: matmul(batch_invariant=True),
    "fixed": lambda: matmul(schedule={"tile": "64x64x64", "alignment": 16, "swap_ab": False}),
    "shaped": lambda: matmul(schedule={"shape": "4096x256x128"}),
    "variants": lambda: matmul(schedule={"stages": 3, "variants": [{"when": "m < 99", "stages": None}]}),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_row_reads_back_as_the_kernel_that_ran(built, recording, name):
    for _ in range(3):
        CALLS[name]()
    (product,) = recording.products()
    ((shape, count),) = product.counts.items()
    assert (shape, count) == ((16, 256, 128), 3)
    assert selection.pick_kernel(product.at(shape), batch=product.batch).schedule == built[0]
    assert len(built) == 1

    (entry,) = list_entries(read_targets([], {}, False), recording.cases(), {}, describe_gpu())
    assert replace(entry.kernel, shape=None, variants=()) == replace(built[0], variants=())
    assert entry.through_matmul == (name not in ("invariant", "fixed", "shaped", "variants"))
    assert ",-" not in recording.path.read_text()


@pytest.mark.parametrize(
    ("format", "options"), [("int4", {"group_size": 64, "zero_points": True}), ("nvfp4", {})]
)
def test_so_does_that_of_a_quantized_weight(built, recording, format, options):
    gemmgen.matmul(empty(16, 128), gemmgen.quantize(np.ones((256, 128), np.float16), format, **options).T)
    (product,) = recording.products()
    assert selection.pick_kernel(product.at((16, 256, 128))).schedule == built[0]
    assert built[0].dtype.b == format


def test_spellings_of_one_product_share_a_row(built, recording):
    matmul()
    matmul(out=empty(16, 256))
    matmul(precision="full", out_dtype="bf16", batch_invariant=False, schedule={"arch": "native"})
    matmul(m=24)
    matmul(m=0)
    gemmgen.prepare(*operands(m=32))
    recording.write()
    assert recording.path.read_text().splitlines()[2:] == [
        ",3,16,256,128,1,,bf16,row,col,row,acc,",
        ",1,24,256,128,1,,bf16,row,col,row,acc,",
    ]


@pytest.mark.parametrize("split_k", [1, 2])
def test_a_built_kernel_records_what_it_computes_at_each_launch(built, recording, split_k):
    fields = {"name": "mine", "split_k": split_k, "cluster": "1x1", "epilogue": "relu"}
    matmul(schedule=fields)
    kernel = gemmgen.Kernel(built(built[0]))
    kernel.workspace_size(*operands())
    kernel(*operands())
    launch = kernel.bind(*operands(), out=empty(16, 256))
    launch(), launch()
    _, case = recording.cases()
    assert (case.name, case.count, case.fields["epilogue"]) == ("mine", 3, "relu(acc)")
    assert not any(FIELDS[key.partition(".")[0]].varies for key in case.fields)


def test_without_the_variable_a_call_is_an_ordinary_one(built, monkeypatch):
    monkeypatch.setenv("GEMMGEN_RECORD", "")
    matmul()
    assert type(list(dispatch._calls.values())[-1]) is Call

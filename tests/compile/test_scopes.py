"""An mbarrier that crosses a cluster is used at cluster scope, and costs no memory barrier."""

import re

import pytest

from gemmgen.codegen.cuda import render_source
from gemmgen.completion.complete import complete
from gemmgen.language.reader import read_schedule
from gemmgen.lowering.plan import lower
from gemmgen.toolchain import nvrtc
from gemmgen.toolchain.listing import disassemble
from tests.cases.building import HOPPER


@pytest.mark.parametrize("cluster", [[1, 1], [2, 1]])
def test_scope_follows_the_cluster(cluster):
    if nvrtc.nvrtc_version(HOPPER) < (12, 8):
        pytest.skip("needs NVRTC 12.8")
    (plan,) = lower(complete(read_schedule({"dtype": "bf16", "tile": [64, 16, 64], "cluster": cluster})))
    source = render_source(plan).text
    ptx = nvrtc.source_to_ptx(source, HOPPER)
    scoped_operations = set(re.findall(r"mbarrier\.(try_wait|arrive)\S*\.cluster\.", ptx))
    assert scoped_operations == ({"try_wait", "arrive"} if cluster != [1, 1] else set())
    scoped, unscoped = (
        re.findall(r"MEMBAR\S*|CCTL\S*", disassemble(nvrtc.compile_source(text, HOPPER).cubin))
        for text in (source, source.replace(">= 1208", ">= 9999"))
    )
    assert scoped == unscoped


def test_a_sum_in_a_cluster_fences_only_shared_memory():
    if nvrtc.nvrtc_version(HOPPER) < (12, 8):
        pytest.skip("needs NVRTC 12.8")
    fields = {"dtype": "bf16", "tile": [64, 16, 64], "split_k": 2, "warp_specialization": "cooperative"}
    (plan,) = lower(complete(read_schedule(fields)))
    assert plan.structure.tiling.reduction == "cluster"
    source = render_source(plan).text
    fences = [
        "MEMBAR.ALL.GPU" in disassemble(nvrtc.compile_source(text, HOPPER).cubin)
        for text in (source, source.replace(">= 1208", ">= 9999"))
    ]
    assert fences == [False, True]

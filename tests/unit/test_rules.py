"""Schedules that cannot work are refused with the need, the limit and a way out."""

import re

import pytest

from gemmgen.completion.complete import complete
from gemmgen.errors import ScheduleError
from gemmgen.language.reader import read_schedule

BASE = {"dtype": "bf16", "tile": "128x256x64", "warp_specialization": "cooperative", "swap_ab": False}


def faults(**fields):
    with pytest.raises(ScheduleError) as caught:
        complete(read_schedule(BASE | fields))
    return caught.value.faults


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ({"tile": "128x128x24"}, "tile", ["K is 24", "multiple of 16", "32 would work"]),
        ({"tile": "128x128x512"}, "tile", ["up to 256"]),
        ({"tile": "100x128x64"}, "tile", ["M is 100", "112 would work"]),
        ({"tile": "128x100x64"}, "tile", ["N is 100", "104 would work"]),
        ({"tile": "128x136x64", "layout": "row"}, "tile", ["row-major B", "144 would work"]),
        ({"tile": "8x24x64", "swap_ab": True}, "tile", ["N is 24", "32 would work"]),
        ({"stages": 5}, "stages", ["245,760 B", "232,448 B", "stages: 4 would work"]),
        ({"tile": "256x208x256"}, "tile", ["not one stage fits"]),
        ({"tile": "256x256x64", "warps": "8x1"}, "tile", ["256 for accumulators", "limit of 240"]),
        ({"tile": "192x208x64", "warps": "12x1"}, "tile", ["needs 130 registers", "limit of 128"]),
        ({"warp_specialization": "pingpong"}, "tile", ["256 for accumulators"]),
        ({"warps": "2x4"}, "warps", ["multiple of 4", "[8, 1]"]),
        ({"warps": "8x4"}, "warps", ["32 compute warps", "16"]),
        ({"warps": "12x1"}, "warps", ["idle", "[8, 1]"]),
        ({"warps": "8x1", "warp_specialization": "pingpong"}, "warps", ["4 warps, not 8"]),
        ({"cluster": "4x4"}, "cluster", ["16 blocks", "limit of 8"]),
        ({"cluster": "8x1", "tile": "64x16x16", "layout": "row"}, "cluster", ["B's tile", "8 blocks"]),
        ({"cluster": "2x1", "raster": 3}, "raster", ["4 would work"]),
        ({"split_k": 2, "scheduler": "stream_k"}, "split_k", ["need scheduler: split_k"]),
        ({"split_k": 1, "scheduler": "split_k"}, "split_k", ["2 to 64"]),
        ({"scheduler": "balanced", "layout": "row"}, "scheduler", ["row-major B", "swap_ab"]),
        ({"scheduler": "balanced", "warps": "4x2"}, "warps", ["only 1 warp along N"]),
        ({"scheduler": "data_parallel", "max_sms": 8}, "max_sms", ["persistent"]),
        ({"cluster": "2x2", "max_sms": 3}, "max_sms", ["4 would work"]),
        ({"scheduler": "stream_k", "batch_invariant": True}, "batch_invariant", ["stream_k"]),
        ({"split_k": 2, "batch_invariant": True}, "batch_invariant", ["leave out split_k"]),
        ({"backend": "cute", "scheduler": "stream_k"}, "scheduler", ["use backend: cuda"]),
        ({"grouped": True, "scheduler": "stream_k"}, "scheduler", ["only the device", "use persistent"]),
        ({"grouped": True, "layout": {"out": "col"}}, "layout", ["use out: row"]),
        ({"grouped": True, "epilogue": "acc + bias[batch, n]"}, "epilogue", ["use the index group"]),
        ({"epilogue": "acc + bias[group, n]"}, "epilogue", ["grouped: true"]),
        ({"grouped": True, "backend": "cute"}, "grouped", ["backend: cuda"]),
        ({"scaling": "block"}, "scaling", ["not bf16", "e4m3"]),
        ({"dtype": "e4m3", "scaling": "block", "precision": "fast"}, "precision", ["use full"]),
        ({"dtype": "e4m3", "scaling": "block", "tile": "128x128x96"}, "tile", ["K is 96", "128 would work"]),
        ({"dtype": "e4m3", "scaling": "block", "mma": "simt"}, "scaling", ["sm_89"]),
        ({"epilogue": "swiglu", "scheduler": "balanced"}, "scheduler", ["gate and up", "use persistent"]),
        ({"epilogue": "swiglu", "tile": "128x136x64", "swap_ab": False}, "tile", ["gate and up", "144"]),
        ({"epilogue": "acc * 1e39"}, "epilogue", ["beyond fp32"]),
    ],
)
def test_refusal(fields, field, words):
    (fault,) = faults(**fields)
    assert fault.field == field
    assert [word for word in words if word not in fault.message] == [], fault.message


@pytest.mark.parametrize(
    "fields",
    [
        {"tile": "256x256x64", "warps": "8x1"},
        {"tile": "192x208x64", "warps": "12x1"},
        {"tile": "256x256x64", "warps": "8x2"},
        {"tile": "256x256x64", "warp_specialization": "pingpong", "swap_ab": True},
        {"tile": "128x480x32", "warps": "4x3"},
        {"warps": "12x1"},
        {"warps": "2x4"},
        {"cluster": "4x4"},
    ],
)
def test_the_suggested_value_works(fields):
    (fault,) = faults(**fields)
    suggestion = re.search(r"(\[.*\]) would work", fault.message)[1]
    completed = complete(read_schedule(BASE | fields | {fault.field: suggestion}))
    assert str(list(getattr(completed, fault.field))) == suggestion


FP16_SUMS = "{a: fp16, b: fp16, acc: fp16}"
SYNC = "dtype=bf16; mma=mma_sync; warp_specialization=none; swap_ab=false"
SIMT = "dtype=fp32; warp_specialization=none; swap_ab=false"


def settings(text):
    return dict(each.split("=") for each in text.split("; "))


@pytest.mark.parametrize(
    ("given", "cause", "cure"),
    [
        ("arch=a100; mma=wgmma", "mma: sm_80 has no wgmma", "mma=mma_sync"),
        ("arch=t4; mma=mma_sync", "mma: sm_75 has no mma_sync", "mma=simt"),
        ("arch=a100; dtype=e4m3; mma=mma_sync", "no tensor cores for FP8", "mma=simt"),
        ("dtype=fp64; mma=wgmma", "mma: wgmma has no fp64", "mma=mma_sync"),
        ("dtype=fp32; mma=wgmma", "only with precision: tf32 or split", "mma=simt"),
        ("dtype=fp32; precision=split; mma=simt", "split needs tensor cores", "mma=wgmma"),
        ("dtype=fp32; precision=tf32; arch=t4", "precision: tf32 needs tensor cores", "precision=full"),
        (f"dtype={FP16_SUMS}; arch=t4", "dtype: acc: fp16 needs tensor cores", "dtype.acc=fp32"),
        ("dtype=tf32; thread_tile=[8, 8]", "thread_tile: is for mma: simt", "thread_tile=null"),
        ("mma=wgmma; thread_tile=[8, 8]", "thread_tile: wgmma fixes", "thread_tile=null"),
        ("arch=l4; warp_specialization=cooperative", "needs TMA", "warp_specialization=none"),
        ("arch=b200; cluster=[2, 1]", "cluster: gemmgen uses clusters only", "cluster=[1, 1]"),
        (f"{SYNC}; cluster=[2, 1]", "cluster: only TMA can multicast", "cluster=[1, 1]"),
        (f"{SYNC}; cluster=[2, 1]", "cluster: only TMA can multicast", "warp_specialization=cooperative"),
        (f"{SYNC}; scheduler=balanced", "width of a wgmma", "scheduler=stream_k"),
        ("dtype=e4m3; scheduler=balanced", "are promoted", "scheduler=persistent"),
        ("mma=simt; warp_specialization=pingpong", "needs wgmma", "warp_specialization=cooperative"),
        ("dtype=e4m3; tile=128x128x64; batch_invariant=true", "tile: K is 64", "tile.k=128"),
        ("dtype=fp32; precision=split; alignment=16", "always repacks", "alignment=any"),
        ("dtype=int8; layout=row; alignment=16", "only along K", "layout={a: row, b: col}"),
        ("load_bytes=4", "but TMA loads here", "mma=mma_sync; warp_specialization=none"),
        (
            "dtype=fp32; load_bytes=4; warp_specialization=cooperative",
            "but TMA loads here",
            "warp_specialization=none",
        ),
        ("dtype=fp32; load_bytes=2", "a is loaded in whole elements", "load_bytes=[4, 4]"),
        (f"{SYNC}; load_bytes=4; gather=a", "a is gathered", "load_bytes=[16, 4]"),
        (f"{SYNC}; load_bytes=4; alignment=16", "gain nothing", "alignment=any"),
        ("arch=a100; dtype=int8; layout=row; load_bytes=4", "b is always repacked", "load_bytes=[4, 16]"),
        ("arch=a100; dtype={a: bf16, b: int4}; load_bytes=8", "b is a packed weight", "load_bytes=[8, 16]"),
        ("dtype=int8; tile=128x128x48", "multiple of 32", "tile.k=64"),
        ("dtype=int8; tile=128x24x64; swap_ab=false", "with 8-bit types", "tile.n=32"),
        ("dtype=fp64; tile=64x64x8", "multiple of 16", "tile.k=16"),
        (f"{SYNC}; tile=48x64x32; warps=[2, 2]", "with 2 warps along M", "tile.m=64"),
        (f"{SYNC}; tile=64x48x32; warps=[2, 2]", "with 2 warps along N", "tile.n=64"),
        (f"{SYNC}; tile=128x128x32; warps=[8, 8]", "64 warps exceed", "warps=[4, 2]"),
        (
            f"{SYNC}; tile=32x32x32; warps=[2, 1]; warp_specialization=cooperative",
            "4, 8, 12 or 16 compute warps, not 2",
            "warps=[2, 2]",
        ),
        (f"{SYNC}; tile=256x256x32; warps=[2, 2]", "512 for accumulators", "tile=[256, 64, 32]"),
        (f"{SYNC}; arch=rtx3090; tile=128x128x64; stages=4", "limit of 101,376 B", "stages=2"),
        (f"{SIMT}; tile=60x64x16", "tile: M is 60", "tile.m=64"),
        (f"{SIMT}; tile=64x64x16; thread_tile=[6, 4]", "does not divide", "thread_tile=[2, 4]"),
        (
            f"{SIMT}; tile=16x16x16; thread_tile=[8, 8]",
            "no whole warps",
            "tile=[128, 128, 16]; thread_tile=[8, 8]",
        ),
        (
            f"{SIMT}; tile=64x64x16; thread_tile=[1, 1]",
            "exceed 1,024",
            "tile=[128, 128, 16]; thread_tile=[8, 8]",
        ),
        (
            f"{SIMT}; tile=256x256x8; thread_tile=[16, 16]",
            "256 for accumulators",
            "tile=[64, 128, 16]; thread_tile=[4, 8]",
        ),
        (f"{SIMT}; tile=128x128x16; thread_tile=[8, 8]; warps=[2, 2]", "do not cover", "warps=[4, 2]"),
        (
            f"{SIMT}; tile=32x32x16; thread_tile=[4, 4]; warp_specialization=cooperative",
            "compute warps, not 2",
            "warp_specialization=none",
        ),
    ],
)
def test_each_family_and_chip_names_a_cure_that_works(given, cause, cure):
    fields = {"dtype": "bf16"} | settings(given)
    with pytest.raises(ScheduleError) as caught:
        complete(read_schedule({}, fields))
    (fault,) = caught.value.faults
    assert cause in f"{fault.field}: {fault.message}"
    for value in settings(cure).values():
        assert value.replace("null", "leave it out") in fault.message.rpartition("; ")[2]
    complete(read_schedule({}, fields | settings(cure)))


def test_batch_invariant_variants_share_a_family():
    variants = [{"when": "m < 9", "mma": "mma_sync"}]
    with pytest.raises(ScheduleError, match="give every variant the same mma"):
        complete(read_schedule({"dtype": "bf16", "batch_invariant": True, "variants": variants}))


def test_faults_come_together_with_their_lines(tmp_path):
    path = tmp_path / "bad.yaml"
    path.write_text(
        "dtype: bf16\ntile: [128, 128, 24]\ncluster: [4, 4]\nvariants:\n  - {when: m < 9, warps: 3x1}\n"
    )
    with pytest.raises(ScheduleError) as caught:
        complete(read_schedule(path))
    found = [(fault.field, fault.line) for fault in caught.value.faults]
    assert found == [("tile", 2), ("cluster", 3), ("variants[0].warps", 5)]

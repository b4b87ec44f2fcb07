"""Files as users have them still open whole. Never rewrite the samples: add one for each new format."""

import json
from pathlib import Path

import pytest

from gemmgen.completion.complete import complete
from gemmgen.completion.tunings import with_saved_tuning
from gemmgen.errors import ArtifactError
from gemmgen.language.reader import read_schedule
from gemmgen.language.writer import to_mapping
from gemmgen.lowering.launches import describe
from gemmgen.lowering.plan import lower
from gemmgen.manifest.file import from_json, read, to_json
from gemmgen.manifest.signature import stored_signature
from gemmgen.targets import present_gpu

MANIFEST = Path(__file__).with_name("manifest_format_1.json").read_text()
REDUCING = Path(__file__).with_name("manifest_format_2.json").read_text()
TUNINGS = Path(__file__).with_name("tunings_format_1.json").read_text()


def test_a_manifest_of_format_1():
    assert json.loads(to_json(from_json(MANIFEST, "sample"))).items() >= json.loads(MANIFEST).items()


def test_a_completed_schedule_of_format_1():
    stored = json.loads(MANIFEST)["schedule"]
    assert to_mapping(complete(read_schedule(stored))).items() >= stored.items()


def test_a_manifest_of_format_2():
    manifest, record = read(REDUCING, "sample")
    assert json.loads(to_json(manifest, record)).items() >= json.loads(REDUCING).items()
    assert manifest.scale_dtypes == ("bf16", "e8m0")
    outputs = stored_signature(manifest).with_role("output")
    assert [(each.written, each.dtype, each.sized({"m": 5, "n": 70})) for each in outputs] == [
        ("top[m, n // 32]", "fp32", (5, 3)),
        ("best[m]", "int32", (5, 1)),
        ("total[n]", "fp32", (1, 70)),
        ("peak[0]", "fp32", (1, 1)),
    ]
    assert to_mapping(complete(read_schedule(manifest.schedule))).items() >= manifest.schedule.items()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 1}, "format must be an integer from 2"),
        ({"format": 5}, "upgrade gemmgen"),
        ({"outputs": ["top", "best", "total"]}, "outputs has 3 items"),
        ({"scale_dtypes": ["bf16", "int8"]}, "must be one of"),
    ],
)
def test_format_2_is_checked_without_its_checksum(changes, message):
    document = json.loads(REDUCING) | changes
    del document["checksum"]
    with pytest.raises(ArtifactError, match=message):
        from_json(json.dumps(document), "sample")


@pytest.mark.parametrize(
    ("epilogue", "version"),
    [
        ("bias_gelu", 1),
        ("let y: erf(acc); p: y; q: y; r: y; s: y; out: where(m == n, y, 0)", 1),
        ("let top[m, n // 16]: max(acc); out: acc - top", 1),
        ("out: acc; top[m, n // 16]: max(acc)", 2),
        ("total[0]: sum(acc)", 2),
    ],
)
def test_format_2_is_written_only_where_a_launcher_needs_it(epilogue, version):
    schedule = complete(read_schedule({"dtype": "bf16", "tile": [64, 64, 64], "epilogue": epilogue}))
    text = to_json(describe(schedule, lower(schedule), from_json(MANIFEST, "sample").modules[:1]))
    assert json.loads(text)["format"] == version and ("scale_dtypes" in text) == (version == 2)


def test_tunings_of_format_1(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMGEN_CACHE_DIR", str(tmp_path))
    gpu = present_gpu("NVIDIA H200", (9, 0), 132, 140 << 30, 60 << 20, 1_980_000, 3_201_000, 6016)
    path = tmp_path / "tunings" / "nvidia-h200.json"  # where the first release kept it
    path.parent.mkdir(parents=True)
    path.write_text(TUNINGS)
    asked = read_schedule({"dtype": "bf16", "arch": "sm_90a", "shape": [640, 5120, 5120]})
    tuned = with_saved_tuning(asked, 1, gpu)
    assert (tuned.tile, tuned.scheduler, tuned.raster) == ((128, 216, 64), "balanced", 8)

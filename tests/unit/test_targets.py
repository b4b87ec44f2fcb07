"""Each card gets its own peak rates, and only cubins that run on it."""

import json
from dataclasses import replace

import pytest

from gemmgen.completion.complete import complete
from gemmgen.completion.explain import explain
from gemmgen.completion.search import predicted_seconds
from gemmgen.errors import UnavailableError
from gemmgen.language.reader import read_schedule
from gemmgen.lowering.plan import lower
from gemmgen.model.calibration import SHIPPED, calibration_for, calibration_path
from gemmgen.resources import publish
from gemmgen.targets import TARGETS, present_gpu


def card(name, capability=(9, 0), sm_count=132):
    return present_gpu(name, capability, sm_count, 80 << 30, 50 << 20, 1_980_000, 2_619_000, 5120)


def square(dtype, gpu):
    return complete(read_schedule({"dtype": dtype, "shape": "8192x8192x8192", "arch": gpu.require_arch()}))


@pytest.mark.parametrize(
    ("name", "capability", "sm_count", "unit", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", (9, 0), 132, "bf16", 989),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", (9, 0), 60, "bf16", 989 * 60 / 132),
        ("NVIDIA H200", (9, 0), 132, "fp64", 67),
        ("NVIDIA GH200 480GB", (9, 0), 132, "e4m3", 1979),
        ("NVIDIA H100 PCIe", (9, 0), 114, "bf16", 756),
        ("NVIDIA H100 NVL", (9, 0), 132, "bf16", 835.5),
        ("NVIDIA H200 NVL", (9, 0), 132, "fp32", 60),
        ("NVIDIA H800", (9, 0), 132, "fp64", 1),
        ("NVIDIA H800 PCIe", (9, 0), 114, "bf16", 756),
        ("NVIDIA H20", (9, 0), 78, "bf16", 148),
        ("NVIDIA H20-3e", (9, 0), 78, "e4m3", 296),
        ("NVIDIA A100-SXM4-40GB", (8, 0), 108, "tf32", 156),
        ("NVIDIA A40", (8, 6), 84, "bf16", 149.7),
        ("NVIDIA L40", (8, 9), 142, "bf16", 181),
        ("NVIDIA L40S", (8, 9), 142, "bf16", 362),
        ("NVIDIA B300 SXM6 AC", (10, 3), 148, "int8", 150),
        ("NVIDIA GeForce RTX 4090", (8, 9), 128, "bf16", 165.2),
        ("Tesla T4", (7, 5), 40, "fp16", 65),
    ],
)
def test_a_card_has_its_datasheets_rates(name, capability, sm_count, unit, tflops):
    gpu = card(name, capability, sm_count)
    assert gpu.has_known_rates
    assert gpu.rate(unit) == pytest.approx(tflops * 1e12)


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        ("NVIDIA H800 NVL", (9, 0)),
        ("NVIDIA A10G", (8, 6)),
        ("NVIDIA RTX A4000", (8, 6)),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", (8, 9)),
        ("NVIDIA GB10", (12, 1)),
    ],
)
def test_a_similar_name_is_not_taken_for_a_known_card(name, capability):
    gpu = card(name, capability, 48)
    schedule = square("bf16", gpu)
    assert not gpu.has_known_rates
    (warning,) = explain(schedule, lower(schedule)[0], 1, gpu)["warnings"]
    assert f"rates of the {name} are unknown" in warning


@pytest.mark.parametrize(
    ("gpu", "dtype", "tflops"),
    [(card("NVIDIA H20", sm_count=78), "bf16", 148), (card("NVIDIA H800"), "fp64", 1)],
)
def test_the_model_follows_the_cards_rates(gpu, dtype, tflops):
    least = 2 * 8192**3 / (tflops * 1e12)
    assert 0.9 * least < predicted_seconds(square(dtype, gpu), gpu=gpu) < 2 * least


def test_a_calibration_of_the_first_release_keeps_its_meaning(monkeypatch, tmp_path, request):
    """Its weights are factors on an H100's rates, so they already hold the H20's slowness."""
    monkeypatch.setenv("GEMMGEN_CACHE_DIR", str(tmp_path))
    request.addfinalizer(calibration_for.cache_clear)
    h20, content = card("NVIDIA H20", sm_count=78), json.loads(SHIPPED.read_text())
    content.pop("own_rates", None)
    publish(tmp_path / "calibration" / calibration_path(h20.name).name, json.dumps(content).encode())
    calibration_for.cache_clear()
    schedule, h100 = square("bf16", h20), replace(card("NVIDIA H100", sm_count=78), is_present=False)
    assert predicted_seconds(schedule, gpu=h20) == pytest.approx(predicted_seconds(schedule, gpu=h100))


@pytest.mark.parametrize("capability", [(6, 2), (8, 7), (10, 1), (11, 0)])
def test_a_tegra_chip_gets_no_desktop_cubin(capability):
    assert not any(target.runs_on(capability) for target in TARGETS.values())
    with pytest.raises(UnavailableError, match="Tegra"):
        card("Jetson", capability, 16).require_arch()

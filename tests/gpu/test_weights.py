"""Quantized weights on the GPU."""

import pytest

import gemmgen
from gemmgen.measure import trial
from gemmgen.measure.problem import Candidate, Options
from gemmgen.quantized.formats import FORMATS
from tests.cases import weights
from tests.cases.isolation import run_checks
from tests.fake_gpu.checking import problem_of


@pytest.mark.parametrize("name", weights.SCHEDULES)
def test_schedule(worker, name):
    run_checks(worker, weights.SCHEDULES[name], weights.checks(weights.SCHEDULES[name], is_large=True))


@pytest.mark.parametrize("format", FORMATS)
def test_matmul_on_tensors(device, format):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    weight = gemmgen.quantize(torch.randn(1000, 3696, dtype=torch.bfloat16, device=device), format)
    for m in (1, 700):
        x = torch.randn(m, 3696, dtype=torch.bfloat16, device=device)
        expected = x.double() @ weight.dequantize("fp64").T
        results = [gemmgen.matmul(x, weight.T) for _ in range(3)]  # the later calls are warm
        assert (results[0] - expected).norm() < 0.005 * expected.norm()
        assert all(torch.equal(each, results[0]) for each in results)


@pytest.mark.parametrize("tokens", [16, 24, 128, 768])
def test_a_few_large_e8m0_scales_among_small_ones(tokens):
    weights.check_rare_large_scales(tokens)


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_the_verifier_and_the_timer(format):
    problem = problem_of((16, 1000, 3696), dtype={"a": "bf16", "b": format})
    (row,) = trial.measure(problem, [Candidate("matmul")], Options(seconds=0.01))
    assert row.status == "ok" and row.baseline, row.message

"""Quantized weights on the GPU."""

import pytest

import gemmgen
from gemmgen.quantized.formats import FORMATS
from tests.cases import weights
from tests.cases.isolation import run_checks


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

"""The fast paths of PyTorch's tensors and of the compiler backend are counted too."""

from unittest import mock

import pytest

from tests.unit import test_api, test_runtime_torch
from tests.unit.test_runtime_torch import torch

pytest.importorskip("torch")

import gemmgen
from gemmgen.runtime.libraries import library_of
from gemmgen.torch.backend.site import ArrayForm, Site, SiteForm
from tests.fake_gpu.driver import Runner

built, torch_gpu = test_api.built, test_runtime_torch.gpu


@pytest.fixture
def gpu(torch_gpu):
    torch_gpu.runner = Runner()
    torch_gpu.push_primary_context(0)
    return torch_gpu


def test_shortcuts_are_counted(built, recording):
    a, b, out = (torch.zeros(64, 64, dtype=torch.bfloat16) for _ in range(3))
    for _ in range(2):
        gemmgen.matmul(a, b, out=out)
    with mock.patch.object(library_of(torch.Tensor), "scan", None):
        for _ in range(3):
            gemmgen.matmul(a, b, out=out)
    assert [case.count for case in recording.cases()] == [5]


def test_a_site_of_the_backend_is_counted_at_each_dynamic_size(built, recording):
    weights = (ArrayForm(name, "bf16", (64, 128), (1, 64)) for name in ("b", "up"))
    inputs = ArrayForm("a", "bf16", ("0", 64), (64, 1)), *weights
    site = Site(SiteForm("swiglu", "full", 0, inputs, (("out", "bf16"),)), (16,))
    for rows in (16, 40, 16):
        site.launch((rows,), [place << 30 for place in range(1, 5)])
    (product,) = recording.products()
    assert product.counts == {(16, 256, 64): 2, (40, 256, 64): 1} and product.schedule.epilogue.is_gated

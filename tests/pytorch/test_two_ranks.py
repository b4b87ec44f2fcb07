"""This test runs the backend under DDP and FSDP2 on two ranks. tests/gpu/test_backend.py has only one."""

import os

import pytest

torch = pytest.importorskip("torch", minversion="2.11")


@pytest.mark.skipif(not os.environ.get("GEMMGEN_ALL_CASES"), reason="it is slow; set GEMMGEN_ALL_CASES=1")
def test_gradients_are_averaged_over_the_ranks(device, tmp_path, monkeypatch):
    from tests.pytorch import two_ranks

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(two_ranks.train, (tmp_path / "store",), two_ranks.RANKS)

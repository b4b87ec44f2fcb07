"""These tests run gemmgen.torch on the emulator. tests/gpu/test_torch.py runs them on a GPU."""

import pytest

from tests.emulated.compiler import COMPILER


@pytest.fixture(scope="module")
def device():
    from tests.pytorch.emulated import emulate_torch

    if not COMPILER:
        pytest.skip("the emulator needs a C++ compiler: install g++, or set CXX")
    with emulate_torch():
        yield "cpu"


@pytest.fixture
def backend():
    """Return a backend for torch.compile."""
    pytest.importorskip("torch").compiler.reset()
    return "aot_eager"


@pytest.fixture
def launches(device):
    """Watch the gemmgen backend. NumPy stands in for its kernels, so that none has to be built."""
    from tests.pytorch import sites

    with sites.watch(sites.in_numpy) as launches:
        yield launches


@pytest.fixture
def kernel_launches(device):
    """Watch the gemmgen backend, whose kernels run on the emulator."""
    from tests.pytorch import sites

    with sites.watch(sites.on_emulator) as launches:
        yield launches

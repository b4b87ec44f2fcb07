"""Every test in this folder needs a Hopper GPU, and is skipped without one."""

import os

import pytest

from gemmgen.errors import UnavailableError
from gemmgen.runtime import driver
from gemmgen.targets import TARGETS
from tests.cases.isolation import lean_worker

# By default JAX takes three quarters of the GPU's memory in each test process.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(scope="session", autouse=True)
def gpu() -> driver.Gpu:
    try:
        device = driver.device_info(0)
    except UnavailableError as error:
        pytest.skip(str(error))
    if all(target.capability != device.capability for target in TARGETS.values()):
        pytest.skip(f"gemmgen has no kernels for the {device.name}")
    return device


@pytest.fixture(scope="module")
def worker():
    with lean_worker() as worker:
        yield worker


@pytest.fixture
def device():
    """With `backend`, this lets the tests of tests/pytorch run on a GPU."""
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return "cuda"


@pytest.fixture
def backend():
    pytest.importorskip("torch").compiler.reset()
    return "inductor"

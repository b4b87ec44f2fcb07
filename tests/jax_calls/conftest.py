"""These tests run calls under JAX's transformations on the emulator. tests/gpu/test_jax.py uses a GPU."""

import pytest

from tests.emulated.compiler import COMPILER


@pytest.fixture(scope="module", autouse=True)
def platform():
    from tests.jax_calls.emulated import emulate_jax

    if not COMPILER:
        pytest.skip("the emulator needs a C++ compiler: install g++, or set CXX")
    with emulate_jax():
        yield

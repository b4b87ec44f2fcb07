"""tests/gpu/test_quantized.py runs the tests that take `like` on a GPU too."""

import numpy as np
import pytest


@pytest.fixture(params=["numpy", "torch"])
def like(request):
    """Return an array of the library and device under test."""
    return np.zeros(1) if request.param == "numpy" else pytest.importorskip("torch").zeros(1)

"""The tests of tests/quantized that compute, on PyTorch's CUDA tensors and on CuPy arrays."""

import pytest

from tests.quantized import test_packing, test_readers, test_weights

test_samples = test_readers.test_a_sample_dequantizes_as_its_writer_does
test_integers = test_weights.test_integers_with_experts_and_a_short_last_group_are_exact
test_global_scale = test_weights.test_a_global_scale_is_spread_over_the_rows
test_ties = test_weights.test_ties_go_to_the_even_code
test_same_bits = test_weights.test_every_library_gives_the_same_bits
test_zeros = test_weights.test_zeros_stay_zeros_with_finite_scales
test_packed = test_packing.test_every_library_packs_alike_and_loses_nothing
test_empty = test_weights.test_empty_and_tiny_weights


@pytest.fixture(params=["torch", "cupy"])
def like(request):
    if request.param == "cupy":
        return pytest.importorskip(
            "cupy", minversion="14", reason="CuPy 14 is the first with bfloat16"
        ).zeros(1)
    return pytest.importorskip("torch").zeros(1, device=request.getfixturevalue("device"))

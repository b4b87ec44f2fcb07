"""`GEMMGEN_RECORD` sees JAX's products. A warm call does not read it, so these sizes are new."""

import pytest

pytest.importorskip("jax")

import jax

from tests.jax_calls.test_transformations import linear, matrices


def test_a_jitted_function_counts_its_runs_and_not_its_tracing(recording):
    x, w = matrices((56, 136), (88, 136))
    compiled = jax.jit(linear).lower(x, w).compile()
    for _ in range(3):
        compiled(x, w).block_until_ready()
    assert {case.shape: case.count for case in recording.cases()} == {(56, 88, 136): 3}

"""These are the tests of tests/jax_calls/ on a GPU, and those that would take the emulator too long."""

import functools

import pytest

pytest.importorskip("jax")

import jax
import jax.numpy as jnp
import numpy as np

import gemmgen
from tests.cases.traced import EMULATED, FORMS, K, M, N
from tests.jax_calls.test_recording import *  # noqa: F403
from tests.jax_calls.test_transformations import *  # noqa: F403
from tests.jax_calls.test_transformations import (
    arrays_of,
    assert_same,
    biased,
    check_form,
    gradients,
    linear,
    matrices,
    reference,
)


@pytest.fixture(autouse=True)
def platform():
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")


@pytest.mark.parametrize("name", [name for name in FORMS if name not in EMULATED])
def test_the_other_forms(name):
    check_form(name)


@pytest.mark.parametrize("name", ["grouped", "reduced", "block_scales"])
def test_vmap_of_every_array_but_the_offsets(name):
    call, arrays = functools.partial(FORMS[name].call, jnp), arrays_of(name)
    others = [x if x.dtype == jnp.int32 else jnp.asarray(np.roll(x, 1, -1)) for x in arrays]
    expected = jax.tree.map(lambda *xs: np.stack(xs), jax.jit(call)(*arrays), jax.jit(call)(*others))
    stacked = [np.stack(pair) for pair in zip(arrays, others, strict=True)]
    assert_same(jax.jit(jax.vmap(call))(*stacked), expected)


@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [
        ([(M, K), (N, K)], "fp32"),
        ([(M - 1, K), (N, K), (1, N)], "fp16"),
        ([(M, K), (3, N, K), (N,)], "bf16"),
        ([(3, M, K), (3, N, K)], "bf16"),
        ([(3, M, K), (1, N, K)], "bf16"),
        ([(0, K), (N, K), (N,)], "bf16"),
    ],
)
def test_grad_without_jit(shapes, dtype):
    arrays = matrices(*shapes, dtype=dtype)
    function = biased if len(shapes) == 3 else linear
    assert_same(gradients(function)(*arrays), gradients(reference)(*arrays))


def test_transformations_compose():
    x, w, bias = matrices((3, M, K), (N, K), (N,), dtype="fp32")

    def per_example(function):
        return jax.vmap(gradients(function), (0, None, None))(x, w, bias)

    def of_mapped(function):
        return gradients(jax.checkpoint(jax.vmap(function, (0, None, None))))(x, w, bias)

    def second(function):
        return gradients(lambda *arrays: gradients(function)(*arrays)[0])(x, w, bias)

    def forward(function):
        return jax.jvp(function, (x, w, bias), (-x, w[::-1], bias))

    def scanned(function):
        def layers(x, weights):
            return jax.lax.scan(lambda x, w: (function(x, w, bias[:K]), None), x, weights)[0]

        return gradients(layers)(x[0], jnp.stack([w[:K], w[-K:]]))

    with jax.default_matmul_precision("highest"):
        for transform in (per_example, of_mapped, second, forward, scanned):
            found, expected = (jax.jit(functools.partial(transform, each))() for each in (biased, reference))
            assert_same(found, expected)


def test_a_call_keeps_its_place_in_the_stream():
    """The operations on either side are large enough to be running still, and the second call splits K."""
    x, w = matrices((2048, 4096), (4096, 4096))

    def chain(multiply, x):
        hidden = jnp.sign(multiply(-x, w))
        return -multiply(hidden[:8], w)

    ours, theirs = (jax.jit(functools.partial(chain, each)) for each in (linear, reference))
    for step in range(3):
        assert_same(ours(jnp.roll(x, step, 0)), theirs(jnp.roll(x, step, 0)))


def test_fp64():
    with jax.enable_x64():
        arrays = matrices((M, K), (N, K), (N,), dtype="fp64")
        expected = gradients(lambda x, w, bias: x @ w.T + bias)(*arrays)
        assert_same(jax.jit(gradients(biased))(*arrays), expected)


def test_a_fault_that_only_the_launch_finds_names_its_cause():
    call = jax.jit(lambda x, w, beta: gemmgen.matmul(x, w.T, epilogue="acc + beta * c[m, n]", beta=beta))
    x, w = arrays_of("plain")
    with pytest.raises(Exception, match=r"c\[m, n\] is missing"):
        call(x, w, 1.0).block_until_ready()
    assert_same(call(x, w, 0.0), reference(x, w))

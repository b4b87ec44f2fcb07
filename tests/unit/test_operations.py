"""The forms of every epilogue operation agree."""

import ctypes
import itertools
import math
import shutil
import subprocess
from pathlib import Path

import jinja2
import numpy as np
import pytest

from gemmgen.language.operations import OPERATIONS

FINITE = [0.0, 1e-6, 0.01, 0.3, 1.0, 1.7, 3.0, 5.5, 10.0, 20.0, 87.0, 100.0, 1e4, 1e15]
POINTS = np.array([*FINITE, *(-x for x in FINITE), 3e38, -3e38, math.inf, -math.inf, math.nan], np.float32)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    compiler = shutil.which("g++") or pytest.skip("needs g++")
    folder = tmp_path_factory.mktemp("operations")
    template = jinja2.Template(Path(__file__).with_name("operations.cpp.j2").read_text())
    (folder / "forms.cpp").write_text(template.render(operations=OPERATIONS.values()))
    # Promotion to double in a kernel's form would be slow on a GPU, so it is an error here.
    flags = ["-shared", "-fPIC", "-Werror=double-promotion", "-Werror=float-conversion"]
    flags += ["-ftrapv"]  # signed overflow ends the process
    subprocess.run([compiler, *flags, "forms.cpp", "-o", "forms.so"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "forms.so"))


def run(function, c_type, arguments):
    function.restype = c_type
    return np.array([function(*map(c_type, row)) for row in arguments])


def cases(operation):
    arguments = np.array(list(itertools.product(POINTS, repeat=operation.arity)), np.float64)
    return arguments, operation.numpy(*arguments.T)


@pytest.mark.parametrize("form", ["exact", "fp64"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_double_forms_match_numpy(library, name, form):
    arguments, expected = cases(OPERATIONS[name])
    actual = run(library[f"{form}_{name}"], ctypes.c_double, arguments)
    np.testing.assert_allclose(actual, expected, rtol=1e-13, atol=1e-14)


@pytest.mark.parametrize("name", OPERATIONS)
def test_cuda_form_matches_numpy(library, name):
    arguments, expected = cases(OPERATIONS[name])
    actual = run(library[f"cuda_{name}"], ctypes.c_float, arguments)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(actual, expected.astype(np.float32), rtol=1e-6, atol=2e-7)


def test_gelu_is_accurate_everywhere(library):
    far = np.geomspace(1e-30, 1e38, 2000)
    x = np.concatenate([np.linspace(-9, 9, 20_001), far, -far]).astype(np.float32).astype(np.float64)
    errors = run(library.cuda_gelu, ctypes.c_float, x[:, None]) - OPERATIONS["gelu"].numpy(x)
    assert (abs(errors) <= 1.5e-7 * abs(x)).all()  # The hardware's exponential may add 1.2e-7.


def test_fp64_forms_keep_their_tails(library):
    assert run(library.fp64_gelu, ctypes.c_double, [[-10.0]]) / -7.619853024160526e-23 == pytest.approx(1)
    assert -1e-36 < run(library.fp64_gelu_tanh, ctypes.c_double, [[-10.0]]) < -1e-38


@pytest.mark.parametrize("name", [name for name, operation in OPERATIONS.items() if operation.is_closed])
def test_int32_form_matches_numpy_and_wraps(library, name):
    points = [0, 1, -1, 7, -300, 65_537, 2**31 - 1, -(2**31)]
    rows = itertools.product(points, repeat=OPERATIONS[name].arity)
    arguments = [row for row in rows if abs(math.prod(row[:2])) <= 2**53]  # which float64 holds exactly
    expected = OPERATIONS[name].numpy(*np.array(arguments).T).astype(np.int64).astype(np.int32)
    np.testing.assert_array_equal(run(library[f"int32_{name}"], ctypes.c_int, arguments), expected)


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("gelu", [1.0], 0.8413447460685429),  # the normal distribution's value at 1
        ("gelu_tanh", [1.0], 0.8411919906082768),
        ("sigmoid", [math.log(3)], 0.75),
        ("silu", [math.log(3)], 0.75 * math.log(3)),
        ("leaky_relu", [-2.0, 0.25], -0.5),
        ("clamp", [7.0, 0.0, 6.0], 6.0),
        ("relu", [math.nan], math.nan),
        ("min", [1.0, math.nan], math.nan),
        ("less", [1.0, 2.0], 1.0),
        ("where", [0.0, math.nan, 2.0], 2.0),
        ("unless_zero", [0.0, math.nan], 0.0),
        ("divide", [1.0, 0.0], math.inf),
    ],
)
def test_known_values(name, arguments, expected):
    result = OPERATIONS[name].numpy(*arguments)
    assert result.dtype == np.float64
    assert float(result) == pytest.approx(expected, rel=1e-12, nan_ok=True)


def test_numpy_forms_broadcast_and_take_empty_arrays():
    for operation in OPERATIONS.values():
        for shape in ((2, 3), (0, 3)):
            arguments = [np.ones(shape, np.float16), np.ones(3), 2.0][: operation.arity]
            assert operation.numpy(*arguments).shape == shape

"""PyTorch, CuPy and JAX. Each test does much, because every worker that meets one pays for its import."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
from ml_dtypes import bfloat16

import gemmgen

RANDOM = np.random.default_rng(0)
A, W = (RANDOM.integers(-2, 3, shape).astype(np.float32) for shape in ((64, 64), (48, 64)))
EXPECTED = A @ W.T
SLEEP_CYCLES = 50_000_000


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return module


def tensors(torch):
    return [torch.from_numpy(host).bfloat16().cuda() for host in (A, W)]


def same(tensor, expected, what):
    np.testing.assert_array_equal(tensor.cpu().float().numpy(), expected, err_msg=what)


def test_torch_tensors(torch):
    a, w = tensors(torch)
    result = gemmgen.matmul(a, w.T)
    assert (type(result), result.dtype, result.device) == (torch.Tensor, torch.bfloat16, a.device)
    same(result, EXPECTED, "a new result")
    same(gemmgen.matmul(a.expand(3, 64, 64), w.T), np.stack([EXPECTED] * 3), "an expanded batch")
    same(gemmgen.matmul(a[:, :0], w.T[:0]), 0 * EXPECTED, "K = 0")

    for protocol in (("__dlpack__", "__dlpack_device__"), ("__cuda_array_interface__",)):
        out = torch.zeros_like(result)
        b, d = (SimpleNamespace(**{name: getattr(x, name) for name in protocol}) for x in (w.T, out))
        gemmgen.matmul(a, b, out=d)
        same(out, EXPECTED, f"through {protocol[0]}")
    ours = gemmgen.DeviceArray.from_numpy(A.astype(bfloat16))[1:].T
    theirs = torch.from_dlpack(ours)
    assert theirs.data_ptr() == ours.address
    same(theirs, A[1:].T, "a DeviceArray exported")

    weight = torch.nn.Parameter(w)
    with torch.no_grad():
        same(gemmgen.matmul(a, weight.T), EXPECTED, "a Parameter")
    with pytest.warns(UserWarning, match="b requires grad"):
        gemmgen.matmul(a, weight.T)
    with pytest.raises(gemmgen.UsageError, match="out requires grad"):
        gemmgen.matmul(a, w.T, out=result.requires_grad_())
    with pytest.raises(gemmgen.UsageError, match="b is a tensor on cpu"):
        gemmgen.matmul(a, w.T.cpu())

    results = []
    thread = threading.Thread(target=lambda: results.append(gemmgen.matmul(a, w.T)))
    thread.start()
    thread.join()
    same(results[0], EXPECTED, "from a new thread")


@pytest.mark.parametrize(
    ("a_type", "b_type", "out_type"),
    [
        ("float8_e4m3fn", "float8_e5m2", "bfloat16"),
        ("int8", "int8", "int32"),
        ("float32", "float32", "float32"),
        ("float64", "float64", "float64"),
    ],
)
def test_torch_types(torch, a_type, b_type, out_type):
    a, w = (
        torch.from_numpy(host).to(getattr(torch, name)).cuda() for host, name in ((A, a_type), (W, b_type))
    )
    result = gemmgen.matmul(a, w.T)
    assert result.dtype == getattr(torch, out_type)
    same(result, EXPECTED, "a new result")
    if a_type == "float64":
        scaled = gemmgen.matmul(a, w.T, epilogue="alpha * acc", alpha=1e-60)
        np.testing.assert_array_equal(scaled.cpu().numpy(), 1e-60 * EXPECTED.astype(np.float64))


def test_torch_streams_and_graphs(torch):
    a, w = tensors(torch)
    out, side = gemmgen.matmul(a, w.T), torch.cuda.Stream()
    a.neg_().neg_()  # loading a kernel later would synchronize, and hide a race
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLEEP_CYCLES)
        gemmgen.matmul(a.neg_(), w.T, out=out)
    torch.cuda.synchronize()
    same(out, -EXPECTED, "the kernel did not run on the current stream")

    torch.cuda._sleep(SLEEP_CYCLES)
    result = gemmgen.matmul(a.neg_(), w.T, stream=side)
    torch.cuda.synchronize()
    same(result, EXPECTED, "a given stream did not wait for the current one")

    with torch.cuda.stream(side):
        torch.cuda._sleep(SLEEP_CYCLES)
    gemmgen.matmul(a.clone(), w.T, out=out, stream=side)
    torch.zeros_like(a)  # takes the temporary's memory, if that was released
    torch.cuda.synchronize()
    same(out, EXPECTED, "a temporary was reused under the kernel")

    launch = gemmgen.compile("gemm_bf16").bind(a, w.T, out=out)
    by_tma = {"mma": "wgmma"}  # which cannot read unaligned operands in place
    with pytest.warns(UserWarning, match="repacks"):
        gemmgen.matmul(a[:, 1:], w.T[1:], schedule=by_tma)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch()
        plain, repacked = gemmgen.matmul(a, w.T), gemmgen.matmul(a[:, 1:], w.T[1:], schedule=by_tma)
    a.neg_()
    graph.replay()
    same(out, -EXPECTED, "a bound launch in a graph")
    same(plain, -EXPECTED, "matmul in a graph")
    same(repacked, -A[:, 1:] @ W.T[1:], "a workspace in a graph")


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_cupy(dtype):
    cupy = pytest.importorskip("cupy")
    if dtype is bfloat16 and int(cupy.__version__.split(".")[0]) < 14:
        pytest.skip("CuPy has bfloat16 from version 14")
    a, w = (cupy.asarray(host.astype(dtype)) for host in (A, W))
    result = gemmgen.matmul(a, w.T)
    assert (type(result), result.dtype) == (cupy.ndarray, dtype)
    np.testing.assert_array_equal(result.get().astype(np.float32), EXPECTED)

    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        gemmgen.matmul(a, w.T, out=result)
        graph = stream.end_capture()
        a.set((-A).astype(dtype))
        graph.launch()
        stream.synchronize()
    message = "the kernel was not captured from the current stream"
    np.testing.assert_array_equal(result.get().astype(np.float32), -EXPECTED, err_msg=message)


def test_jax():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    a, b = (jax.device_put(host.astype(bfloat16)) for host in (A, np.ascontiguousarray(W.T)))
    result = gemmgen.matmul(a, b)
    assert isinstance(result, jax.Array), type(result)
    assert (result.dtype, result.devices()) == (a.dtype, a.devices())
    np.testing.assert_array_equal(np.asarray(result).astype(np.float32), EXPECTED)
    chained = -gemmgen.matmul(-a, b)
    np.testing.assert_array_equal(np.asarray(chained).astype(np.float32), EXPECTED, "between JAX operations")

    with pytest.raises(gemmgen.UsageError, match="out is a JAX array, which is immutable"):
        gemmgen.matmul(a, b, out=result)
    with pytest.raises(gemmgen.UsageError, match="a is a JAX tracer"):
        jax.jit(gemmgen.prepare)(a, b)

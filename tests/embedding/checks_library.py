"""A generated C library makes the driver calls that Python does, and says what it lacks."""

import itertools
import os
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int64, c_size_t, c_void_p

import pytest

import gemmgen
from tests.embedding import blas_rules, checks_agreement, checks_weights, netlib, stand_in, tools
from tests.embedding.binding import CArray, Refused, struct_of
from tests.embedding.checks_agreement import WORKSPACE, draw_problem, from_c, from_python
from tests.embedding.library_binding import CLibrary
from tests.embedding.on_emulator import emulating
from tests.embedding.test_generated_c import STRICT, compile_both_ways

A, B, OUT = (index << 40 for index in range(1, 4))
UPDATE = "alpha * acc + beta * c[m, n]"
SMALL = {"tile": [32, 32, 16], "mma": "simt", "stages": 2, "scheduler": "data_parallel", "swap_ab": False}
SMALL |= {"warp_specialization": "none", "cluster": [1, 1]}
HOPPER = {"arch": "sm_90a", "tile": [64, 64, 64], "scheduler": "persistent", "cluster": [1, 1]}
HOPPER |= {"warp_specialization": "cooperative", "swap_ab": False}
DEEP_RING = {"tile": [16, 64, 128], "stages": 8}  # which takes more than 48 KiB
SCHEDULES = [
    {
        "name": "scaled",
        "dtype": "e4m3",
        "scaling": "block",
        "epilogue": "alpha[n] * acc",
        **HOPPER,
        "tile": [64, 64, 128],
        "variants": [{"when": "m <= 64 and k > 256", "tile": [64, 32, 128]}],
    },
    {"name": "plain", "dtype": "fp32", "shape": [64, 64, 64], **SMALL},
    {"name": "update", "dtype": "fp32", "layout": "col", "epilogue": UPDATE, **SMALL},
    {"name": "int4", **checks_weights.SCHEDULE, **SMALL, **DEEP_RING, "mma": "mma_sync", "swap_ab": True},
]
slow = pytest.mark.skipif(not os.environ.get("GEMMGEN_ALL_CASES"), reason="slow; set GEMMGEN_ALL_CASES=1")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tools.export_library("small", tmp_path_factory.mktemp("c"), *SCHEDULES, "--arch", "80,90")
    return CLibrary(folder, "-O0", *STRICT, "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error")


@pytest.fixture
def library(built):
    stand_in.set_context(stand_in.PRIMARY_CONTEXT)
    stand_in.take_record()
    before = modules()
    yield built.load()
    built.unload()
    assert modules() == before


def modules():
    return stand_in.variable("modules").value


def plain_problem(library, **changes):
    arrays = {"a": CArray(A), "b": CArray(B), "out": CArray(OUT)}
    return library["plain"].args(**{"m": 64, "n": 64, "k": 64, **arrays, **changes})


def check_agreement(library, seeds):
    products = gemmgen.load(library.folder)
    for name, product in products.items():
        if library.manifests[name].quantization:  # `draw_problem` cannot draw its weight
            continue
        launched = 0
        for seed in range(seeds):
            sizes, arrays, scalars = draw_problem(library.manifests[name], seed, 0)
            size, calls = from_c(library[name], sizes, arrays, scalars, 16)
            expected = from_python(product, library.manifests[name], arrays, scalars, 16)
            assert (size, calls) == expected, (name, seed, sizes)
            launched += size != "refused" and bool(calls)
        assert launched > seeds // 5


def test_it_makes_the_calls_that_python_does(built):
    stand_in.set_context(stand_in.PRIMARY_CONTEXT)
    check_agreement(built.load(), 60)
    built.unload()


def test_the_source_is_also_cpp_and_needs_no_atomics(built):
    compile_both_ways(tools.launcher_of(built.folder), "-fsyntax-only", "-U__ATOMIC_ACQUIRE")


def test_an_operand_with_two_meanings_has_two_members(built):
    header = (built.folder / "small.h").read_text()
    assert "struct small_input alpha_input;\n    float alpha_float;\n    float beta;" in header


def test_a_kernel_is_loaded_when_it_is_first_needed_or_on_request(library):
    before = modules()
    for _ in range(2):
        library["plain"].launch(plain_problem(library))
        assert modules() == before + 1
    library.call("load_all", library.handle)
    assert modules() == before + 5
    library.call("load_all", library.handle)
    assert modules() == before + 5


def test_a_failed_load_queues_nothing_and_is_tried_again(library):
    with stand_in.setting("load_status", 2), pytest.raises(Refused, match="driver's own words"):
        library["plain"].launch(plain_problem(library))
    assert not stand_in.take_record()
    library["plain"].launch(plain_problem(library))
    assert stand_in.take_record()


def test_threads_without_a_context_load_a_kernel_once(library):
    before, start = modules(), threading.Barrier(4)

    def launch(_):
        start.wait()
        library["plain"].launch(plain_problem(library))
        return stand_in.take_record()[0], stand_in.context()

    with ThreadPoolExecutor(4) as pool:
        ((first, context),) = set(pool.map(launch, range(4)))
    assert first.startswith("launch") and context is None and modules() == before + 1


def test_another_context_is_refused(library):
    stand_in.set_context(stand_in.REUSED_CONTEXT)
    with pytest.raises(Refused, match="not the one that the library was loaded into"):
        library["plain"].launch(plain_problem(library))


@pytest.mark.parametrize("number", [-1, 4])
def test_an_unknown_product_is_refused(library, number):
    product = library["plain"]
    product.number = number
    with pytest.raises(Refused, match="no product of that number; it has scaled, plain, update and int4"):
        product.launch(plain_problem(library))


@pytest.mark.parametrize(
    ("gpu", "message"),
    [
        ({"major": 7, "minor": 5}, "needs kernels for sm_75, and the library is for sm_80 and sm_90a"),
        ({"major": 8, "minor": 9, "shared_bytes": 99 << 10}, None),
        ({"major": 8, "minor": 9, "shared_bytes": 48 << 10}, "needs kernels for sm_89"),
        ({"major": 8, "minor": 7}, "no kernels for this kind of GPU"),
        ({"major": 12, "minor": 1}, "add sm_120 to --arch"),
        ({"cuda": 12_000}, "driver is older than CUDA 13"),
    ],
)
def test_each_gpu_gets_its_kernels_or_a_status_that_names_them(built, gpu, message):
    stand_in.set_context(stand_in.PRIMARY_CONTEXT)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in gpu.items():
            patch.setattr(stand_in.variable(name), "value", value)
        if message:
            with pytest.raises(Refused, match=message):
                built.load()
            return
        built.load()["plain"].launch(plain_problem(built))
        assert "programmatic" not in stand_in.take_record()[0]
        with pytest.raises(Refused, match="no kernels of the product scaled for sm_80"):
            built["scaled"].launch(plain_problem(built))
        built.unload()


def test_a_weight_is_packed_and_multiplied(library):
    fields = "n", "k", "batch", "codes", "scales", "zero_points", "global_scale"
    weight = struct_of([(name, c_int64) for name in fields])(40, 320, 0, A, OUT, WORKSPACE)
    number, size = library["int4"].number, c_size_t()
    library.call("packed_size", library.handle, number, byref(weight), byref(size))
    assert size.value == 3 * library.manifests["int4"].quantization.line_bytes(320)
    library.call("pack", library.handle, number, byref(weight), c_void_p(B), None)
    launch, *parameters = stand_in.take_record()
    assert "pack_weight" in launch and [int(x, 16) for x in parameters[:6]] == [A, OUT, WORKSPACE, B, 40, 320]
    library["int4"].launch(plain_problem(library, n=40, k=320))
    assert stand_in.take_record()[0].startswith("launch gemm_kernel")
    with pytest.raises(Refused, match="no quantized weight to pack"):
        library.call("pack", library.handle, library["plain"].number, byref(weight), c_void_p(B), None)


def blas(transposes="NN", sizes=(40, 24, 16), alpha=2.0, beta=3.0, dtype="fp32", lds=(48, 48, 48)):
    a, b, c = ((address, dtype, ld) for address, ld in zip((A, B, OUT), lds, strict=True))
    return transposes, sizes, alpha, a, b, beta, c


def test_gemm_is_a_launch_of_the_matching_product(library):
    a, b, c = CArray(A, 48), CArray(B, 48), CArray(OUT, 48)
    update = {"m": 40, "n": 24, "out": c, "c": c, "beta": 3}
    for arguments, name, fields in (
        (blas("nN"), "update", {**update, "k": 16, "a": a, "b": b, "alpha": 2}),
        (blas(alpha=0.0), "update", {**update, "alpha": 1}),
        # A row-major product computes the transpose, from B and A.
        (blas("cN", alpha=1.0, beta=0.0), "plain", {"m": 24, "n": 40, "k": 16, "a": b, "b": a, "out": c}),
    ):
        library.gemm(*arguments)
        calls = stand_in.take_record()
        library[name].launch(library[name].args(**fields))
        assert calls and calls == stand_in.take_record()


@pytest.mark.parametrize(
    "arguments", [blas(sizes=(0, 8, 8)), blas(sizes=(8, 0, 8)), blas(alpha=0.0, beta=1.0, dtype="fp64")]
)
def test_gemm_returns_at_once_where_blas_does(library, arguments):
    library.gemm(*arguments)
    assert library.gemm_workspace_size(*arguments) == 0 and not stand_in.take_record()


@pytest.mark.parametrize(
    ("arguments", "info", "message"),
    [
        (blas("XN", sizes=(-1, 0, 0)), 1, "transa must be N, T or C"),
        (blas("N/"), 2, "transb"),
        *(
            (blas(sizes=sizes), 3 + sizes.index(-1), "negative")
            for sizes in itertools.permutations((-1, 0, 1))
        ),
        (blas(lds=(39, 16, 40)), 8, "lda"),
        (blas("TN", lds=(15, 16, 40)), 8, "lda"),
        (blas(sizes=(0, 0, 0), lds=(1, 0, 1)), 10, "ldb"),
        (blas("NT", lds=(40, 23, 40)), 10, "ldb"),
        (blas(lds=(40, 16, 39)), 13, "ldc"),
        (blas(dtype="fp64"), 0, "no product of these types for this GPU; it has fp32 x fp32 -> fp32"),
        (blas(dtype="tf32"), 0, "no product of these types"),
        (blas("NT"), 0, "transa = N and transb = T; add one with layout: {a: col, b: row, out: col}"),
        (blas("TN"), 0, "only for alpha = 1 and beta = 0"),
        (blas(lds=(41, 16, 40)), 0, "workspace"),
    ],
)
def test_gemm_refuses_as_blas_does_or_names_what_is_missing(library, arguments, info, message):
    with pytest.raises(Refused, match=message) as refusal:
        library.gemm(*arguments)
    assert library.function("gemm_info")(refusal.value.status) == info and not stand_in.take_record()


def linked(tmp_path, *arguments):
    stand_in.set_context(stand_in.PRIMARY_CONTEXT)
    return CLibrary(tools.export_library("whole", tmp_path, *arguments), "-O0", *STRICT).load()


@slow
def test_every_kind_of_product_and_whole_menus_agree_with_python(tmp_path):
    """The shipped schedules keep their menus. The others would have hundreds of kernels between them."""
    sources = [
        {"scheduler": "persistent", "cluster": [1, 1], "tile": [64, 128, 128], **each}
        if isinstance(each, dict) and "variants" not in each
        else each
        for each in checks_agreement.SCHEDULES.values()
    ]
    check_agreement(linked(tmp_path, *sources), 100)


@slow
def test_gemm_takes_the_product_with_the_nearest_sizes(tmp_path):
    weights = {"narrow": ([8, 64, 4096], [32, 32, 16]), "wide": ([8, 4096, 64], [32, 64, 16])}
    files = [
        {"name": x, "dtype": "fp32", **SMALL, "shape": shape, "tile": tile}
        for x, (shape, tile) in weights.items()
    ]
    library = linked(tmp_path, *files)
    for sizes, grid in (((128, 8, 2048), "grid 4 "), ((2048, 8, 128), "grid 32 ")):
        library.gemm(*blas("TN", sizes, 1.0, 0.0, lds=(4096,) * 3), workspace=WORKSPACE)
        assert grid in stand_in.take_record()[0]


@slow
@pytest.mark.parametrize(
    ("dtype", "out", "fields"), [("fp32", "col", SMALL), ("fp64", "row", {**HOPPER, "tile": [64, 64, 16]})]
)
def test_gemm_computes_what_blas_defines(tmp_path, dtype, out, fields):
    files = [
        {"name": a + b, "dtype": dtype, "layout": [a, b, out], "epilogue": UPDATE, **fields}
        for a, b in itertools.product(("row", "col"), repeat=2)
    ]
    library = linked(tmp_path, *files)
    with emulating(map(library.stored.kernel, range(len(library.stored.index.kernels)))) as gpu:

        def to_device(host):
            return (array := gpu.array(host)), array.ctypes.data

        blas_rules.check_gemm(library, dtype, ["NN", "nT", "Cn", "tc"], to_device, lambda array: array)


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_a_cmake_target_may_have_a_hyphen(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text("""
cmake_minimum_required(VERSION 3.18)
project(app LANGUAGES C)
find_package(gemmgen REQUIRED)
gemmgen_add_library(my-kernels SCHEDULES sgemm_1_naive)
""")
    tools.build_without_toolkit(tmp_path, tmp_path / "build")
    assert b"my_kernels_launch" in (tmp_path / "build/libmy-kernels.a").read_bytes()


@slow
@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_the_llama_example_builds_and_its_library_serves_python(tmp_path):
    """No kernel runs here, so the example must say that its results are wrong."""
    result = subprocess.run(tools.llama_example(tmp_path), capture_output=True, text=True, timeout=120)
    assert re.fullmatch(r"[1-9]\d+ of \d+ elements are wrong\n", result.stdout), result.stderr
    server = {**os.environ, "GEMMGEN_LIBRARY": str(tmp_path / "generated/llama")}
    tools.run(sys.executable, "-m", "benchmarks.library.first_calls", env=server, cwd=tools.ROOT)


@slow
@pytest.mark.skipif(not netlib.FOLDER, reason=netlib.MISSING)
def test_netlib_accepts_the_error_exits(tmp_path):
    suite = tools.ROOT / "examples/blas/products.csv"
    fields = (f"--set={name}={value}" for name, value in SMALL.items())
    glue = netlib.link_glue(tools.export_library("blas", tmp_path, "--suite", suite, *fields))
    for letter in "sd":
        assert "GEMM  PASSED THE TESTS OF ERROR-EXITS" in netlib.run_tester(letter, str(glue), [0], tmp_path)

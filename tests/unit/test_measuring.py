"""Suites, the method's arithmetic, and which epilogues cuBLAS fuses."""

from dataclasses import replace

import pytest

from gemmgen.errors import UsageError
from gemmgen.measure import cpu
from gemmgen.measure.cublas import Fusion, find_fusion
from gemmgen.measure.machine import limit_seconds
from gemmgen.measure.problem import Baseline, Row, Timing
from gemmgen.measure.report import summarize
from gemmgen.measure.suites import read_suite, shipped_suites
from gemmgen.measure.timer import count_calls, count_sets
from gemmgen.targets import TARGETS, present_gpu, target_for
from tests.fake_gpu.checking import problem_of, typed_problem

H100 = replace(TARGETS["sm_90a"].part, memory_bytes=80 << 30)


def read(tmp_path, content):
    path = tmp_path / "suite.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_suite(str(path))


@pytest.mark.filterwarnings("error")
def test_shipped_suites_read():
    counts = {name: len(read_suite(name)) for name in shipped_suites()}
    expected = {"decode": 16, "prefill": 12, "quick": 5, "ragged": 8, "square": 9, "train": 11}
    expected |= {"classes": 48, "recorded": 150}
    assert counts == {**expected, "narrow": 12, "wide": 9, "models": counts["models"], "unaligned": 6}
    assert counts["models"] >= 40


def test_a_suite_gives_a_precision_either_way(tmp_path):
    cases = read(tmp_path, "m,n,k,dtype,precision\n1,1,1,TF32,\n1,1,1,float,Split\n1,1,1,fp32,")
    assert [case.fields["dtype.b"] for case in cases] == ["fp32"] * 3
    assert [case.fields.get("precision") for case in cases] == ["tf32", "split", None]


@pytest.mark.parametrize(
    "content",
    [
        "name,m,n,k,dtype,b,batch\ncafé,4096,64,8,bf16,row,2",
        "\ufeffName; M ;N;K;DType;B;Batch;\r\ncafé;4 096;64,0;8;BFloat16;Row-Major;2;\r\n;;;;;;;\r\n",
        'sep=,\nMy layers\n\n"k","n","m",name,dtype,b,batch\n# a, "remark\n8,64.0,"4,096",café,bf16,row,2\n',
        "```\nname,m,n,k,dtype,b,batch\n\x1b[32mcafé\x1b[0m,4.096E+03,6.40e1,8,bf16,row,2\n```",
        "name\tm\tn\tk\tdtype\tb\tbatch\rcafé\t4096\t64\t8\tbf16\trow\t2\r".encode("utf-16"),
        "name,m,n,k,dtype,b,batch\ncafé,4096,64,8,bf16,row,2\nname,m,n,k,dtype,b,batch\n".encode("cp1252"),
    ],
)
def test_a_suite_reads_however_it_was_saved(tmp_path, content):
    (case,) = read(tmp_path, content)
    assert (case.name, case.shape, case.batch) == ("café", (4096, 64, 8), 2)
    assert case.fields == {"dtype.a": "bf16", "dtype.b": "bf16", "layout.b": "row"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no header"),
        ("m,n,k\n", "no problems"),
        ("m,n,k,btach\n1,1,1,4", "did you mean batch"),
        ("m,n,k,M\n1,1,1,4", "m is given twice"),
        ("m,n,k\n1,1,1\n4.096,1,1", ":3: m: must be a whole number"),
        ("m,n,k\n4.000,1,1", ":2: m: must be a whole number"),
        ("m,n,k\n4,096,1,1", "has 4 cells and the header 3"),
        ("m,n,k\n1,1", ":2: k: "),
        ("m,n,k,a\n1,1,1,T", ":2: a: must be row or col"),
        ("m,n,k,precision\n1,1,1,fp16", ":2: precision: must be full"),
        ("m,n,k,dtype,precision\n1,1,1,tf32,split", "split contradicts the dtype tf32"),
        ("m,n,k\n5.03E+04,1,1", "may have been rounded"),
        (b"PK\3\4", "save it as CSV"),
    ],
)
def test_a_bad_suite_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, content)


def test_other_columns_and_a_total_are_ignored_aloud(tmp_path):
    with pytest.warns(UserWarning, match=":4: ignoring the row"):
        assert len(read(tmp_path, "name,m,n,k\nx,1,2,3\ny,1,2,3\nTotal,2,4,6")) == 2
    with pytest.warns(UserWarning, match="ignoring .notes"):
        assert read(tmp_path, "m,n,k,notes\n1,2,3,fast")[0].shape == (1, 2, 3)


@pytest.mark.parametrize(
    ("shape", "sets", "calls"),
    [
        ((256, 256, 256), 200, 400),
        ((1, 4096, 4096), 90, 90),  # 3 GB, as memory is the limit
        ((4096, 4096, 4096), 3, 6),  # 200 MB
        ((16384, 16384, 16384), 1, 1),
        ((8192, 4096, 16), 60, 60),  # nearly all output
    ],
)
def test_the_rotation_follows_the_method(shape, sets, calls):
    problem = problem_of(shape)
    assert count_sets(problem, H100) == sets
    assert count_calls(problem, H100, sets) == calls


def test_the_limit_is_the_devices_own():
    other = present_gpu("other", (9, 0), 66, 80 << 30, 50 << 20, 1_980_000, 3_350_000, 8000)
    square, decode = problem_of((8192, 8192, 8192)), problem_of((1, 4096, 4096))
    assert limit_seconds(square, H100) == pytest.approx(2 * 8192**3 / 989e12)
    assert limit_seconds(square, other) == pytest.approx(2 * limit_seconds(square, H100))
    assert limit_seconds(decode, other) == pytest.approx(limit_seconds(decode, H100) / 2)


@pytest.mark.parametrize(
    ("kind", "capability", "tflops"),
    [
        ("e4m3/e5m2 fast", (9, 0), 1979),
        ("tf32", (9, 0), 494.5),
        ("fp32 split", (9, 0), 989 / 6),
        ("fp16 acc=fp16", (9, 0), 989),
        ("e4m3", (8, 0), 19.5),  # no FP8 unit
    ],
)
def test_the_name_and_the_limit_of_each_precision(kind, capability, tflops):
    problem = typed_problem(kind, (8192, 8192, 8192))
    assert problem.arithmetic == kind
    assert problem.flops / limit_seconds(problem, target_for(capability).part) == pytest.approx(tflops * 1e12)


def test_a_summary_has_a_line_for_each_type_within_a_suite():
    def row(suite, kind, ratio):
        problem, theirs = replace(typed_problem(kind, (8, 8, 8)), suite=suite), Timing(ratio, 0, 7)
        return Row(
            problem, "matmul", "ok", timing=Timing(1, 0, 7), baseline=Baseline(theirs, theirs, "product")
        )

    rows = [row("wide", "fp32", 1), row("wide", "tf32", 2), row("wide", "tf32", 8), row("narrow", "int8", 3)]
    assert [(each.suite, each.dtype, round(each.geometric_mean, 2)) for each in summarize(rows)] == [
        ("wide", "fp32", 1),
        ("wide", "tf32", 4),
        ("wide", None, 2.52),
        ("narrow", None, 3),
        (None, None, 2.63),
    ]


def test_numpy_times_a_part_of_a_huge_problem(monkeypatch):
    shapes = []

    def at_ten_gigaflops(a, b, out):
        shapes.append((a.dtype.name, *out.shape, b.shape[1]))
        return 2 * out.size * b.shape[1] / 1e10

    monkeypatch.setattr(cpu, "_time", at_ten_gigaflops)
    baseline = cpu.time_product(problem := problem_of((2**20, 2**20, 2**20), 64))
    assert baseline.seconds == pytest.approx(problem.flops / 1e10)
    assert (baseline.timed, shapes[-1]) == ("1024x1024x1024", ("float32", 1, 1024, 1024, 1024))
    baseline = cpu.time_product(problem_of((8, 16, 4), 3, dtype="fp64"))
    assert (baseline.timed, shapes[-1]) == ("3 of 8x16x4", ("float64", 3, 8, 16, 4))


def test_cublas_fuses_only_a_plain_sum_in_int32():
    def fusion(epilogue):
        return find_fusion(problem_of((8, 8, 8), dtype="int8", epilogue=epilogue))

    assert fusion("acc + c[m, n]") == Fusion(1, 1, "c")
    assert fusion("2 * acc") is fusion("bias") is fusion("relu") is None


@pytest.mark.parametrize(
    ("epilogue", "fusion"),
    [
        ("acc", Fusion()),
        ("gelu_tanh(v[n] + acc)", Fusion(bias="v", activation="gelu_tanh")),
        ("alpha * acc + beta * c[m, n]", Fusion(0.5, 1.25, "c")),
        ("relu(c[m, n] - acc * 2)", Fusion(-2, 1, "c", activation="relu")),
        ("gelu(acc)", None),
        ("acc + bias[m]", None),
        ("alpha * (acc + bias[n])", None),
        ("relu(acc) + c[m, n]", None),
        ("acc * s[0]", None),
    ],
)
def test_what_cublas_fuses(epilogue, fusion):
    assert find_fusion(problem_of((8, 8, 8), epilogue=epilogue)) == fusion

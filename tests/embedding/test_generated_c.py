"""The generated C compiles cleanly, and its arithmetic is the manifest's."""

import ctypes
import random

import pytest

from gemmgen.codegen.c_expressions import Term, print_term, simplify
from gemmgen.codegen.c_text import c_comment, c_names, c_string
from gemmgen.codegen.environment import render
from gemmgen.manifest.expressions import ARITY, evaluate
from tests.cases.building import buildable_shipped
from tests.embedding import tools

STRICT = (*tools.WARNINGS, "-Wconversion", "-Wshadow")


def compile_both_ways(source, *flags):
    # cuda.h is not passed as a system header here, since users do not pass it as one.
    # The optimizer's warnings are the same in both languages, so only C gets that far.
    for compiler in (["cc", "-std=c99"], ["c++", "-x", "c++", "-std=c++11", "-fsyntax-only"]):
        tools.run(*compiler, *STRICT, *flags, f"-I{tools.cuda_include()}", "-c", source, "-o", "/dev/null")


@pytest.mark.parametrize("name", buildable_shipped())
def test_a_launcher_is_strict_c99_and_also_cpp(name, tmp_path):
    compile_both_ways(tools.launcher_of(tools.export(name, tmp_path)), "-O2")


def test_operands_may_be_named_like_keywords_and_macros(tmp_path):
    epilogue = (
        "float * acc + float_ + errno[n] + EOF[m] + linux[0] + new[m, n] + int64_t + p + data + _SIZE_T"
    )
    folder = tools.export({"name": "awkward", "dtype": "fp16", "epilogue": epilogue}, tmp_path)
    compile_both_ways(tools.launcher_of(folder))
    header = folder / "awkward.h"
    for compiler in (["cc", "-x", "c", "-std=gnu11"], ["c++", "-x", "c++", "-std=gnu++17"]):
        tools.run(*compiler, "-include", "errno.h", "-include", "stdio.h", "-fsyntax-only", header)
    assert "float float__;\n    float float_;\n    struct awkward_input errno_;" in header.read_text()


def test_the_struct_of_a_kernel_without_out(tmp_path):
    epilogue = "let y: acc + floor[n]; round[m, n // 16]: max(y); int[m]: argmax(y); sum[0]: sum(y)"
    folder = tools.export(
        {"name": "reduced", "dtype": "fp16", "tile": "64x64x64", "epilogue": epilogue}, tmp_path
    )
    compile_both_ways(tools.launcher_of(folder), "-include", "math.h")
    header = (folder / "reduced.h").read_text()
    assert "struct reduced_output round; /* fp32 (float), m x ceil(n / 16), row-major" in header
    assert "struct reduced_output int_; /* int32 (int32_t), m values" in header
    assert "reduced_output out;" not in header


def test_an_artifact_name_that_extends_another_links_with_it(tmp_path):
    folders = [tools.export({"name": name, "dtype": "bf16"}, tmp_path) for name in ("plan", "plan_workspace")]
    sources = map(tools.launcher_of, folders)
    tools.run(
        "cc", *STRICT, f"-I{tools.cuda_include()}", "-fPIC", "-shared", *sources, "-o", tmp_path / "both.so"
    )
    headers = [flag for folder in folders for flag in ("-include", folder / f"{folder.name}.h")]
    tools.run("cc", *STRICT, *headers, "-fsyntax-only", "-x", "c", "/dev/null")


def test_names_and_text_are_escaped():
    names = {"bias": "bias", "class": "class_", "I": "I_", "__LINE_": "operand__LINE_", "myBias": "myBias"}
    assert c_names(names) == names
    assert c_string('a "b" \\ ??/ é\n') == r'"a \042b\042 \134 \077\077/ \303\251\012"'
    assert c_comment("a */ b /*/ c\n??/") == "a * / b / * / c ? ?/"


def draw_expression(draw, depth):
    if depth == 0:
        return draw.choice(["x", "y", "x", "y", 0, 1, 3, 65536, 2**31 - 1, 2**40])
    name = draw.choice([*ARITY, "*", "*", "+"])
    arguments = [draw_expression(draw, draw.randrange(depth)) for _ in range(ARITY[name])]
    if name in ("/", "%", "ceil_div"):  # which the manifest keeps from negative numbers
        arguments = [("max", argument, 0) for argument in arguments]
    return (name, *arguments)


def largest_step(expr, variables):
    inner = [largest_step(each, variables) for each in expr[1:]] if isinstance(expr, tuple) else []
    return max([abs(evaluate(expr, variables)), *inner])


def test_printed_arithmetic_is_exact_or_fails(tmp_path):
    draw = random.Random(0)
    expressions = [draw_expression(draw, 4) for _ in range(600)]
    terms = {name: Term(name, 2**48) for name in "xy"}
    cases = "".join(
        f"case {index}: return {print_term(simplify(expr, {}), terms).text};\n"
        for index, expr in enumerate(expressions)
    )
    calls = {"checked_add", "checked_subtract", "checked_multiply", "checked_divisor", "ceil_div"}
    helpers = render("host/arithmetic.c.j2", name="test", calls=calls | {"minimum", "maximum"})
    (tmp_path / "helpers.inc").write_text(helpers)
    (tmp_path / "cases.inc").write_text(cases)
    flags = [
        "-shared",
        "-fPIC",
        "-fsanitize=undefined",
        "-fsanitize-undefined-trap-on-error",
        f"-I{tmp_path}",
    ]
    tools.run("cc", *flags, tools.ROOT / "tests/embedding/arithmetic.c", "-o", tmp_path / "arithmetic.so")
    compute = ctypes.CDLL(str(tmp_path / "arithmetic.so")).compute
    compute.restype = ctypes.c_int64

    failures = 0
    for index, expr in enumerate(expressions):
        for x, y in ((0, 0), (1, 5), (7, 2), (2**31, 2**30), (2**48, 2**48), (3, 2**48)):
            status, variables = ctypes.c_int(), {"x": x, "y": y}
            found = compute(ctypes.byref(status), index, ctypes.c_int64(x), ctypes.c_int64(y))
            try:
                may_fail = largest_step(expr, variables) > 2**60
            except ZeroDivisionError:
                continue
            assert may_fail if status.value else found == evaluate(expr, variables), (expr, x, y)
            failures += bool(status.value)
    assert failures

"""The manual's schedules, suites, Python and C work as they are printed."""

import ast
import importlib.util
import json
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import gemmgen
from gemmgen.completion.complete import complete
from gemmgen.language.reader import read_schedule
from gemmgen.measure.suites import read_suite
from tests.docs.pages import INLINE, each_page, each_snippet, page_of, whole_schedule
from tests.embedding import tools
from tests.emulated.compiler import COMPILER, machine
from tests.emulated.device import emulate

# Output and other text that nothing can run is fenced as `text`.
LANGUAGES = {"yaml", "json", "csv", "python", "c", "sh", "text", INLINE}
# Their arrays cannot be on the emulator, even where they are installed.
FRAMEWORKS = {"torch", "cupy", "jax"}

# What a Python snippet may use without defining it: a type and a shape.
M, N, K = 16, 32, 32
ARRAYS = {
    "a": (ml_dtypes.bfloat16, (M, K)),
    "b": (ml_dtypes.bfloat16, (K, N)),
    "x": (ml_dtypes.bfloat16, (M, K)),
    "w": (ml_dtypes.bfloat16, (N, K)),
    "y": (ml_dtypes.bfloat16, (M, N)),
    "bias": (ml_dtypes.bfloat16, (N,)),
    "a8": (ml_dtypes.float8_e4m3fn, (M, K)),
    "w8": (ml_dtypes.float8_e4m3fn, (N, K)),
    "sa": (np.float32, (M, 1)),
    "sw": (np.float32, (1, 1)),
    "experts": (ml_dtypes.bfloat16, (2, K, N)),
    "biases": (ml_dtypes.bfloat16, (2, N)),
    "index": (np.int32, (M,)),
}
# The same for C.
C_PRELUDE = """
#include <stdint.h>
#include <stdio.h>
extern int64_t m, n, k;
extern void *x, *weights, *y, *bias, *stream;
int cudaMalloc(void **, size_t);
"""


@each_page()
def test_every_block_is_in_a_language_that_is_tested(page):
    assert [snippet.place for snippet in page.snippets if snippet.language not in LANGUAGES] == []


@each_snippet("yaml")
def test_schedule(snippet, tmp_path):
    path = tmp_path / "example.yaml"
    path.write_text(whole_schedule(snippet), encoding="utf-8")
    assert complete(read_schedule(path)).tile


@each_snippet("json")
def test_json(snippet):
    assert json.loads(snippet.text)


@each_snippet("csv")
def test_suite(snippet, tmp_path):
    path = tmp_path / "example.csv"
    path.write_text(snippet.text, encoding="utf-8")
    lines = [line for line in snippet.text.splitlines() if not line.startswith("#")]
    assert len(read_suite(str(path))) == len(lines) - 1


def can_run(tree):
    modules, words = set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases):
                modules |= {alias.name for alias in aliases}
            case ast.ImportFrom(module, aliases):
                modules |= {f"{module}.{alias.name}" for alias in aliases}
            case ast.Name(word) | ast.Attribute(_, word):
                words.add(word)
    words.update(*(module.split(".") for module in modules))
    return not words & FRAMEWORKS and all(importlib.util.find_spec(x.partition(".")[0]) for x in modules)


def export(name, parent):
    """The manual's library is called model. Any other name is that of a saved or a shipped schedule."""
    if (saved := parent / f"{name}.yaml").exists():
        return tools.export(saved, parent)
    if name != "model":
        return tools.export(name, parent)
    parent.mkdir(exist_ok=True)
    fields = {"tile": "128x32x64", "scheduler": "persistent", "cluster": "1x1", "swap_ab": False}
    return tools.export_library(name, parent, {"name": "qkv", "dtype": "bf16", "alignment": 16, **fields})


def build_folders(text):
    """Those that the text names as `generated/NAME`."""
    for name in set(re.findall(r"generated/(\w+)", text)):
        export(name, Path("generated"))


def run_python(snippets):
    """In one namespace, as a reader would type a page."""
    random = np.random.default_rng(0)
    with emulate():
        names = {"gemmgen": gemmgen, "offsets": gemmgen.DeviceArray.from_numpy(np.array([5, M], np.int32))}
        for name, (dtype, shape) in ARRAYS.items():
            names[name] = gemmgen.DeviceArray.from_numpy(random.integers(-2, 3, shape).astype(dtype))
        for snippet in snippets:
            code = compile(snippet.text, snippet.place, "exec")
            if can_run(ast.parse(snippet.text)):
                build_folders(snippet.text)
                exec(code, names)
        # The emulator's memory is NaN until it is written. A snippet's own emulator has freed its arrays.
        for name, value in names.items():
            if isinstance(value, gemmgen.DeviceArray) and machine().is_global(value.address, 1):
                assert not np.isnan(value.numpy()).any(), f"{name} was not all written"


@pytest.mark.skipif(not COMPILER, reason="the emulator needs a C++ compiler: install g++, or set CXX")
@pytest.mark.filterwarnings("error::UserWarning")
@each_page("python")
def test_python(page, tmp_path, monkeypatch, caplog):
    caplog.set_level("NOTSET", "gemmgen")  # This also undoes a page's own setting afterwards.
    monkeypatch.chdir(tmp_path)
    run_python(page.code("python"))


@pytest.mark.parametrize(
    ("text", "runs"),
    [
        ("import os.path\nfrom gemmgen import matmul\nmatmul(a, b)", True),
        ("import torch", False),
        ("from gemmgen.torch import patch", False),
        ("gemmgen.torch.patch(model)", False),
        ("import a_library_that_is_absent", False),
    ],
)
def test_which_python_runs(text, runs):
    assert can_run(ast.parse(text)) == runs


@pytest.mark.skipif(bool(tools.missing_tool()), reason=str(tools.missing_tool()))
@each_snippet("c")
def test_c_compiles(snippet, tmp_path):
    lines = snippet.text.splitlines()
    includes = "\n".join(line for line in lines if line.startswith("#include"))
    body = "\n".join(line for line in lines if not line.startswith("#include"))
    page_of(snippet).save_files(tmp_path)
    source = tmp_path / (snippet.file_name or "fragment.c")
    if not snippet.file_name:
        source.write_text(f"{includes}{C_PRELUDE}void example(void) {{\n{body}\n}}\n", encoding="utf-8")
    folders = [export(name, tmp_path) for name in re.findall(r'"(\w+)\.h"', includes)]
    flags = "-std=c99", "-fsyntax-only", *tools.WARNINGS, "-isystem", tools.cuda_include()
    tools.run("cc", *flags, *(f"-I{x}" for x in folders), source)

"""Who may import what, and how little the light paths load."""

import ast
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

# A module may import from its own layer and from earlier ones.
LAYERS = [
    *("errors", "dtypes", "targets", "quantized", "resources", "language", "manifest", "lowering", "model"),
    *(
        "completion",
        "recording",
        "codegen",
        "toolchain",
        "runtime",
        "api",
        "__init__",
        "measure",
        "tuning",
        "cli",
    ),
    *("torch", "jax", "__main__"),
]
# It imports a framework's package once a call is being traced by that framework.
HOOKS = Path("api/tracing.py")
FRAMEWORKS = {"torch", "jax", "cupy", "matplotlib"}


def imports(path):
    """Each as a full dotted name, those inside functions included."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def graph():
    package = ROOT / "gemmgen"
    return {path.relative_to(package): set(imports(path)) for path in package.rglob("*.py")}


def test_imports_point_to_earlier_layers(graph):
    for path, names in graph.items():
        own = LAYERS.index(path.parts[0].removesuffix(".py"))
        for name in names:
            package, _, rest = name.partition(".")
            layer = rest.partition(".")[0]
            if package == "gemmgen" and not (path == HOOKS and layer in FRAMEWORKS):
                assert LAYERS.index(layer if layer in LAYERS else "__init__") <= own, f"{path} imports {name}"
            assert package != "cuda" or own >= LAYERS.index("toolchain"), f"{path} imports {name}"


def test_one_module_calls_the_driver(graph):
    callers = [str(path) for path, names in graph.items() if "cuda.bindings.driver" in names]
    assert callers == ["runtime/driver.py"]


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for path in (ROOT / "gemmgen").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(str(path.relative_to(ROOT)))
    assert homes["Schedule"] == ["gemmgen/language/schedule.py"]
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_few_files_test_a_family_by_its_name():
    """The others ask the family for an attribute, so a new family changes none of them."""
    comparison = re.compile(r"""(==|!=|\bin|\bcase) [(\[{]?["'](wgmma|mma_sync|simt)["']""")
    paths = [path for path in (ROOT / "gemmgen").rglob("*.py") if path.parent.name != "families"]
    paths += [path for path in (ROOT / "templates").rglob("*") if path.is_file()]
    assert comparison.search('if design.mma in ("simt", "wgmma"):')
    found = [str(path.relative_to(ROOT)) for path in paths if comparison.search(path.read_text())]
    assert len(found) <= 3, found


def loaded_by(code, *arguments):
    """The top-level modules, and the mapped files, of a new interpreter that has run the code."""
    report = "import sys; print(*sys.modules, file=sys.stderr); print(open('/proc/self/maps').read())"
    command = [sys.executable, "-c", f"try:\n {code}\nfinally:\n {report}", *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    return {name.partition(".")[0] for name in result.stderr.split()}, result.stdout


def test_importing_starts_no_cuda_and_loads_no_framework():
    modules, maps = loaded_by("import gemmgen")
    assert "gemmgen" in modules and not modules & {"cuda", "numpy", "rich", *FRAMEWORKS}
    assert "libcuda" not in maps


def test_building_stays_light_and_loading_needs_no_compiler(tmp_path):
    modules, _ = loaded_by("from gemmgen.cli.main import main; main()", "build", "decode", "-o", tmp_path)
    assert not modules & {"rich", "scipy", *FRAMEWORKS}
    _, maps = loaded_by("import sys, gemmgen; gemmgen.load(sys.argv[1])", tmp_path / "decode")
    assert "libnvrtc" not in maps and "libcuda.so" not in maps


def test_a_cached_build_skips_the_model_and_writes_the_same(tmp_path):
    build = ("from gemmgen.cli.main import main; main()", "build", "mlp_up", "--set", "raster=10", "-o")
    modules = [loaded_by(*build, tmp_path / name)[0] for name in ("first", "second")]
    assert "numpy" not in modules[1]
    for path in (tmp_path / "first/mlp_up").iterdir():
        assert path.read_bytes() == (tmp_path / "second/mlp_up" / path.name).read_bytes()

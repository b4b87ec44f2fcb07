"""Building a library, `gemmgen.load` of one and GEMMGEN_LIBRARY, with kernels that are never compiled."""

import hashlib
import json
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gemmgen
from gemmgen import ArtifactError, DeviceArray, UnavailableError, UsageError
from gemmgen.api import functions, preloaded, selection
from gemmgen.completion.complete import complete
from gemmgen.completion.contract import contract_of
from gemmgen.language.reader import read_schedule
from gemmgen.language.writer import to_mapping
from gemmgen.manifest.index import INDEX_FILE, read_index
from gemmgen.recording.recorder import recorder_for
from gemmgen.runtime import dispatch, driver
from gemmgen.toolchain.library import LibraryFolder
from tests.embedding import tools
from tests.fake_gpu.commands import build_without_compiling, invoke
from tests.fake_gpu.driver import FakeDriver

N, K = 768, 512
SUITE = f"name,m,n,k,epilogue\nup,1,{N},{K},\nup,20001,{N},{K},\n"
FIXED = "dtype: bf16\ntile: 64x64x64\ncluster: 1x1\nscheduler: persistent\nswap_ab: false\n"
TUNED = f"""{FIXED}arch: sm_90a
warp_specialization: cooperative
shape: [256, {N}, {K}]
variants: [{{when: m <= 16, tile: 64x32x64}}]
"""


def with_checksums(schedule):
    artifact = build_without_compiling(schedule)
    pairs = zip(artifact.manifest.modules, artifact.cubins, strict=True)
    modules = (replace(module, sha256=hashlib.sha256(cubin).hexdigest()) for module, cubin in pairs)
    return replace(artifact, manifest=replace(artifact.manifest, modules=tuple(modules)))


@pytest.fixture(autouse=True)
def compiled(tmp_path, monkeypatch):
    """Lists the schedules that have been compiled."""
    FakeDriver(monkeypatch)
    monkeypatch.chdir(tmp_path)
    schedules = []
    monkeypatch.setattr(selection, "build_completed", lambda x: schedules.append(x) or with_checksums(x))
    monkeypatch.setattr(selection, "_prepared", {})
    restart()
    yield schedules
    restart()


def restart():
    """Forgets what a new process would not know."""
    for cache in (selection._recent_kernel, preloaded._preloaded, functions._cached_selector):
        cache.cache_clear()
    dispatch._calls.clear()


def build(*arguments, status=0, **files):
    for name, text in files.items():
        with open(name.replace("_dot_", "."), "w") as file:
            file.write(text)
    output = invoke("build", *arguments, "--library", "model", status=status)
    restart()
    return output


@pytest.fixture
def tuned(tmp_path, compiled):
    build("up.yaml", up_dot_yaml=TUNED)
    compiled.clear()
    return tmp_path / "generated/model"


def operands(m, n=N, dtype="bf16"):
    return DeviceArray.empty((m, K), dtype), DeviceArray.empty((n, K), dtype).T


def tiles_run(monkeypatch):
    tiles, call = [], dispatch.new_call
    monkeypatch.setattr(
        dispatch, "new_call", lambda x, *rest: tiles.append(x.manifest.schedule["tile"]) or call(x, *rest)
    )
    return tiles


def test_it_holds_the_kernel_that_matmul_picks_at_every_m_and_compiles_none(compiled, monkeypatch):
    output = build("--suite", "calls.csv", "--arch", "native", calls_dot_csv=SUITE)
    library = LibraryFolder("generated/model")
    (product,) = library.index.products
    (ranges,) = product.chips["sm_90a"]
    assert f"up (n = {N}, k = {K}): {len(compiled)} for sm_90a" in output and len(compiled) > 4
    counts = [20001, *(limit + step for limit in ranges.limits[:12] for step in (0, 1))]
    for m in counts:
        picked = selection.pick_kernel(read_schedule({"dtype": "bf16", "shape": [m, N, K]})).artifact
        held = library.kernel(product.kernel_for("sm_90a", {"m": m}))
        assert (held.manifest.schedule, held.cubins) == (picked.manifest.schedule, picked.cubins)

    restart()
    compiled.clear()
    monkeypatch.setenv("GEMMGEN_LIBRARY", "generated/model")
    gemmgen.prepare(*operands(8), m=range(1, 300, 50))
    for m in counts[:6]:
        gemmgen.matmul(*operands(m))
    assert not compiled


@pytest.mark.filterwarnings("ignore:gemmgen repacks")
@pytest.mark.parametrize("layout", ["row, col", "col, row"])
def test_either_layout_serves_a_k_of_one(compiled, monkeypatch, layout):
    build("any.yaml", "--arch", "native", any_dot_yaml=f"{FIXED}layout: {layout}\n")
    compiled.clear()
    monkeypatch.setenv("GEMMGEN_LIBRARY", "generated/model")
    a, b = DeviceArray.empty((64, 1), "bf16"), DeviceArray.empty((1, N), "bf16")
    gemmgen.prepare(a, b, m=[64])
    gemmgen.matmul(a, b)
    assert not compiled


def test_products_share_kernels_and_another_chip_gets_the_models_choice(compiled):
    output = build("up.yaml", "gate.yaml", "--arch", "a100, sm_90a", up_dot_yaml=TUNED, gate_dot_yaml=TUNED)
    assert "warning: up and gate: written for sm_90a, so the model chooses its kernels for sm_80" in output
    up, gate = LibraryFolder("generated/model").index.products
    assert up.chips == gate.chips and len(up.kernels_on("sm_90a")) == 2 and len(up.kernels_on("sm_80")) > 2
    assert len(compiled) == len(set(compiled)) == len(up.kernels_on("sm_80")) + 2
    with open("generated/model/model.c") as source:
        assert source.read().count("static const uint64_t cubin_") == len(compiled)


def test_files_of_one_name_serve_their_own_chips_and_a_suite_gives_the_rest():
    ampere = f"name: up\narch: sm_80\n{FIXED}"
    files = {"up_dot_yaml": TUNED, "ampere_dot_yaml": ampere, "calls_dot_csv": SUITE}
    assert "warning" not in build("up.yaml", "ampere.yaml", "--suite", "calls.csv", **files)
    (product,) = LibraryFolder("generated/model").index.products
    assert {arch: len(product.kernels_on(arch)) for arch in product.chips} == {"sm_80": 1, "sm_90a": 2}
    assert product.sizes == {"n": N, "k": K, "batch": 1}


@pytest.mark.parametrize(
    ("arguments", "other", "message"),
    [
        (["--arch", "sm_80,sm_99"], "", "--arch: "),
        (["other.yaml"], f"name: up\n{TUNED}stages: 3", "up.yaml and other.yaml both name a product up"),
        (["other.yaml"], "name: up\ndtype: fp16", "differ in their sizes or in what they compute"),
        (["other.yaml"], "name: up\ndtype: bf16\nshape: 8x8x8", "differ in their sizes"),
        (["other.yaml"], "dtype: bf16\ntile: 4096x4096x64", "other.yaml:2: tile"),
        (["other.yaml", "--arch", "80"], "dtype: e4m3\nscaling: block", "block scales need tensor cores"),
        (["--suite", "absent.csv"], "", "absent.csv: no such file"),
    ],
)
def test_a_fault_is_found_before_anything_is_compiled(tmp_path, compiled, arguments, other, message):
    assert message in build("up.yaml", *arguments, status=2, up_dot_yaml=TUNED, other_dot_yaml=other)
    assert not compiled and not (tmp_path / "generated").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--suite", "quick"], "--suite needs --library NAME"),
        (["decode", "--arch", "sm_80,sm_90a"], "a list of chips needs --library NAME"),
        (["decode", "--library", "../up"], "--library: '../up' must be a C identifier"),
        (["--library", "model"], "Missing argument"),
    ],
)
def test_wrong_options(arguments, message):
    assert message in invoke("build", *arguments, status=2)


@pytest.mark.parametrize("command", ["build", "build --library model", "bench", "tune -o best.yaml"])
@pytest.mark.parametrize("suite", [SUITE, 'm,n,k,fields\n1,2,3,"{gather: a}"\n'])
def test_a_suite_is_not_taken_for_a_schedule(command, suite):
    Path("calls.CSV").write_text(suite)
    assert "write --suite calls.CSV" in invoke(*command.split(), "calls.CSV", status=2)


@pytest.mark.skipif(bool(tools.missing_tool()), reason=tools.missing_tool() or "")
@pytest.mark.parametrize("name", ["a", "check"])
def test_a_short_name_clashes_with_nothing_in_the_c(name):
    Path("up.yaml").write_text(FIXED)
    invoke("build", "up.yaml", "--library", name)
    flags = "-std=c99", "-fsyntax-only", "-Wshadow", *tools.WARNINGS, f"-I{tools.cuda_include()}"
    tools.run("cc", *flags, f"generated/{name}/{name}.c")


def test_a_rebuild_replaces_only_its_own_files(tuned):
    earlier = {path.name for path in (tuned / "kernels").iterdir()}
    (tuned / "notes.txt").write_text("mine")
    (tuned / "kernels/notes.json").write_text("mine")
    with (tuned / "model.c").open("a") as source:
        source.write("/* an edit */")
    assert "kept as model.c.bak" in build("up.yaml", "--set", "stages=2")
    names = {path.name for path in tuned.iterdir()}
    assert names == {INDEX_FILE, "kernels", "model.c", "model.c.bak", "model.h", "notes.txt"}
    kernels = {path.name for path in (tuned / "kernels").iterdir()}
    assert len(kernels) == 5 and "notes.json" in kernels and not kernels & earlier

    next(tuned.glob("kernels/*.cubin")).write_text("damaged")
    assert "warning" not in build("up.yaml", "--set", "stages=2")
    assert list(gemmgen.load(tuned)) == ["up"]

    (tuned / "model.h").write_text("int mine;")
    assert "model.h was not written by gemmgen" in build("up.yaml", status=2)
    assert {path.name for path in (tuned / "kernels").iterdir()} == kernels


def test_a_library_and_a_single_kernel_do_not_share_a_folder(tuned, monkeypatch):
    monkeypatch.setattr("gemmgen.toolchain.build.build_completed", with_checksums)
    assert "holds a library" in invoke("build", "up.yaml", "--set", "name=model", status=2)
    assert "is a library" in invoke("build", "generated/model", status=2)
    shutil.rmtree(tuned)
    tuned.mkdir()
    (tuned / "model.json").write_text('{"format": 1, "generator": "gemmgen"}')
    assert "holds a single kernel" in build("up.yaml", status=2)


def test_a_loaded_product_is_called_like_a_kernel(tuned, monkeypatch):
    up, tiles = gemmgen.load(tuned.rename("renamed"))["up"], tiles_run(monkeypatch)
    assert up(*operands(16)).shape == (16, N) and up.workspace_size(*operands(17)) == 0
    up.bind(*operands(17, n=8), out=DeviceArray.empty((17, 8), "bf16"))()
    assert tiles == [[64, 32, 64], [64, 64, 64]]
    with pytest.raises(UsageError, match="kernel up takes a as bf16"):
        up(*operands(16, dtype="fp16"))
    gpu = replace(driver.device_info(0), capability=(8, 0))
    monkeypatch.setattr(driver, "device_info", lambda device: gpu)
    with pytest.raises(UnavailableError, match=r"up has kernels for sm_90a, but GPU 0 .* needs sm_80"):
        up(*operands(18))


def test_matmul_takes_a_kernel_only_for_the_same_product(tuned, compiled, monkeypatch):
    monkeypatch.setenv("GEMMGEN_LIBRARY", f"{tuned}:")
    tiles = tiles_run(monkeypatch)
    for options in ({}, {"schedule": "up.yaml"}, {"epilogue": "none"}, {"schedule": {"tile": "64x32x64"}}):
        gemmgen.matmul(*operands(16), **options)
    assert not compiled and tiles == [[64, 32, 64]] * 4
    others = [{"epilogue": "relu"}, {"out_dtype": "fp32"}, {"batch_invariant": True}]
    others += [{"schedule": fields} for fields in ({"tile": "64x64x64"}, {"max_sms": 8}, {"alignment": 16})]
    calls = [(operands(16), options) for options in others]
    for arrays, options in [*calls, (operands(16, n=2 * N), {}), (operands(16, dtype="fp16"), {})]:
        restart()
        gemmgen.matmul(*arrays, **options)
        assert compiled.pop(), options


def call_with_every_feature():
    x, w = operands(16)
    experts = DeviceArray.empty((4, K, N), "bf16")
    offsets, index = DeviceArray.empty((4,), "int32"), DeviceArray.empty((16,), "int64")
    scales = DeviceArray.empty((16, K // 128), "fp16"), DeviceArray.empty((K // 128, N // 128), "fp32")
    small = {"schedule": {"tile": "64x64x128", "scheduler": "persistent", "cluster": "1x1"}}
    gemmgen.matmul(x, experts, epilogue="out: acc; best[m]: argmax(acc)", out_dtype="fp32", **small)
    gemmgen.matmul(*operands(16, dtype="e4m3"), block_scales=scales, **small)
    gemmgen.matmul(x, gemmgen.quantize(np.ones((64, K), np.float16), "int4").T, **small)
    gemmgen.matmul(x, w, schedule="up.yaml")
    gemmgen.grouped_matmul(gemmgen.take(x, index), experts, offsets, epilogue="swiglu", **small)
    gemmgen.grouped_matmul(x.T, x, offsets, **small)


def test_a_recorded_program_compiles_nothing_with_its_library(tmp_path, compiled, monkeypatch):
    (tmp_path / "up.yaml").write_text(TUNED)
    with monkeypatch.context() as patch:
        patch.setenv("GEMMGEN_RECORD", path := str(tmp_path / "calls.csv"))
        call_with_every_feature()
        recorder_for(path).write()
    build("--suite", "calls.csv")
    assert len(LibraryFolder("generated/model").index.products) == 6
    compiled.clear()
    monkeypatch.setenv("GEMMGEN_LIBRARY", "generated/model")
    call_with_every_feature()
    assert not compiled


@pytest.mark.parametrize("name", ["decode_int4", "fp8_block", "expert_gradients", "gemm_tf32"])
def test_a_tuned_schedule_is_the_same_product_as_the_one_that_it_came_from(name):
    schedule = read_schedule(name)
    assert contract_of(read_schedule(to_mapping(complete(schedule)))) == contract_of(schedule)


def test_the_first_format_of_the_index_still_opens():
    index = read_index(Path(__file__).with_name("library_format_1.json").read_bytes(), "the sample")
    (product,) = index.products
    assert [product.kernel_for("sm_90a", {"m": m}) for m in (16, 17)] == [0, 1]
    assert [product.kernel_for("sm_80", {"m": m}) for m in (1, 2**20)] == [2, 8]
    assert contract_of(read_schedule(product.schedule)) == contract_of(read_schedule({"dtype": "bf16"}))


def edit_index(folder, change):
    content = json.loads((folder / INDEX_FILE).read_text())
    change(content)
    (folder / INDEX_FILE).write_text(json.dumps(content))


def swap_manifests(folder):
    first, second = folder.glob("kernels/*.json")
    texts = first.read_text(), second.read_text()
    first.write_text(texts[1])
    second.write_text(texts[0])


def first_ranges(content):
    return content["products"][0]["chips"]["sm_90a"][0]


DAMAGE = {
    "is not JSON": lambda folder: (folder / INDEX_FILE).write_text("{"),
    "has format 2, and this gemmgen reads up to 1": lambda x: edit_index(x, lambda y: y.update(format=2)),
    "checksum does not match": lambda x: edit_index(x, lambda y: first_ranges(y).update(kernels=[1])),
    "one kernel's number": lambda x: edit_index(x, lambda y: first_ranges(y).update(kernels=[2])),
    "a manifest's digest": lambda x: edit_index(x, lambda y: y.update(kernels=["../../elsewhere"])),
    "cubin is damaged": lambda folder: [x.write_text("x") for x in folder.glob("kernels/*.cubin")],
    "cannot read": lambda folder: shutil.rmtree(folder / "kernels"),
    "not the manifest that the index names": swap_manifests,
}


def warnings_of_calls(compiled):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for m in (16, 17):
            gemmgen.matmul(*operands(m))
    assert compiled
    return [str(each.message) for each in caught]


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_an_error_for_load_and_one_warning_for_matmul(tuned, compiled, monkeypatch, cause):
    DAMAGE[cause](tuned)
    with pytest.raises(ArtifactError, match=cause):
        gemmgen.load(tuned)
    monkeypatch.setenv("GEMMGEN_LIBRARY", str(tuned))
    (warning,) = warnings_of_calls(compiled)
    assert f"passing over GEMMGEN_LIBRARY={tuned}" in warning and cause in warning


def test_a_library_for_another_gpu_or_none_at_all_gives_one_warning(compiled, monkeypatch):
    build("up.yaml", "--arch", "sm_80", up_dot_yaml=FIXED)
    compiled.clear()
    monkeypatch.setenv("GEMMGEN_LIBRARY", "generated/model:absent:generated/model/model.c")
    first, second, third = warnings_of_calls(compiled)
    assert "it is a file, and a library is a folder" in third
    assert "built for sm_80, and this GPU needs --arch sm_90a" in first and "no such folder" in second


def test_an_index_may_be_reformatted(tuned):
    path = tuned / INDEX_FILE
    text = json.dumps(json.loads(path.read_text()) | {"note": "mine"}, indent=4, sort_keys=True)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert list(gemmgen.load(tuned)) == ["up"]

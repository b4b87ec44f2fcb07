"""Writing a built folder, and reading one back."""

import copy
import errno
import json
import os
import pickle
from pathlib import Path

import pytest

from gemmgen.errors import ArtifactError, UsageError
from gemmgen.language.reader import read_schedule
from gemmgen.manifest.file import from_json, to_json
from gemmgen.toolchain.artifact import read_artifact, write_artifact
from gemmgen.toolchain.build import build
from tests.cases.released import restore

SCHEDULE = {"name": "demo", "dtype": "bf16", "tile": [64, 64, 64], "epilogue": "acc + beta * c[m, n]"}
FILES = {"demo.c", "demo.cu", "demo.cuh", "demo.cubin", "demo.h", "demo.json"}


@pytest.fixture(scope="module")
def artifact():
    return build(read_schedule(SCHEDULE))


@pytest.fixture(scope="module")
def with_variant():
    return build(read_schedule({**SCHEDULE, "variants": [{"when": "m <= 64", "stages": 2}]}))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_folder_reads_back_even_if_renamed(with_variant, tmp_path):
    folder = write_artifact(with_variant, tmp_path / "new/parent").rename(tmp_path / "renamed")
    assert set(contents(folder)) == FILES | {"demo_v1.cu", "demo_v1.cuh", "demo_v1.cubin"}
    (folder / "notes.json").write_text("{}")
    loaded = read_artifact(folder)
    assert (loaded.manifest, loaded.cubins) == (with_variant.manifest, with_variant.cubins)


def test_an_artifact_pickles(artifact):
    assert pickle.loads(pickle.dumps(artifact)) == artifact


def test_a_rebuild_drops_its_own_leftovers_and_nothing_else(artifact, with_variant, tmp_path):
    folder = write_artifact(with_variant, tmp_path)
    (folder / "demo_v2.cu").write_text("mine")
    write_artifact(artifact, tmp_path)
    assert set(contents(folder)) == FILES | {"demo_v2.cu"}


def test_a_rebuild_repairs_damage(artifact, tmp_path):
    folder = write_artifact(artifact, tmp_path)
    whole = contents(folder)
    (folder / "demo.json").write_text("junk")
    assert contents(write_artifact(artifact, tmp_path)) == whole


@pytest.mark.parametrize("path", ["demo/demo.c", "demo/demo.json", "demo/demo.h/inner", "demo"])
def test_a_users_file_of_the_same_name_is_kept(artifact, tmp_path, path):
    mine = tmp_path / path
    mine.parent.mkdir(parents=True, exist_ok=True)
    mine.write_text("mine")
    with pytest.raises(UsageError, match=r"not written by gemmgen|in the way"):
        write_artifact(artifact, tmp_path)
    assert [each for each in tmp_path.rglob("*") if each.is_file()] == [mine] and mine.read_text() == "mine"


def test_a_full_disk_leaves_what_was_there(artifact, with_variant, tmp_path, monkeypatch):
    folder = write_artifact(artifact, tmp_path / "old")
    before, write = contents(folder), Path.write_bytes

    def fill_up(path, content):
        if path.suffix == ".json":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    for parent in ("old", "new"):
        with pytest.raises(UsageError, match="No space left"):
            write_artifact(with_variant, tmp_path / parent)
    assert contents(folder) == before and not os.listdir(tmp_path / "new")


def test_permissions_follow_the_umask(artifact, tmp_path):
    folder = write_artifact(artifact, tmp_path / "parent")
    assert folder.stat().st_mode == folder.parent.stat().st_mode


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("demo.cubin", b"\x7fELF", "checksum"),
        ("demo.cubin", None, "demo.cubin is missing"),
        ("demo.json", None, "no manifest"),
        ("demo.json", b'{"format": 1, "na', "not JSON"),
        ("demo.json", b"\xff\x00\xfe", "not JSON"),
        ("demo.json", b"[" * 100_000, "not JSON"),
        ("demo.json", b"[]", "must be an object"),
        ("demo.json", b'{"format": 99}', "format 99.*upgrade gemmgen"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_damaged_folder_is_refused(artifact, tmp_path, name, content, message):
    path = write_artifact(artifact, tmp_path) / name
    path.unlink()
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ArtifactError, match=message):
        read_artifact(path.parent)


def test_an_old_manifest_must_name_its_cubins_kernels(tmp_path):
    path = restore("hopper", tmp_path) / "hopper.json"
    path.write_text(path.read_text().replace("hopper_v1_kernel", "hopper_v2_kernel"))
    with pytest.raises(ArtifactError, match="launches hopper_v2_kernel"):
        read_artifact(path.parent)


def test_a_missing_folder_is_refused(tmp_path):
    with pytest.raises(ArtifactError, match="not a folder"):
        read_artifact(tmp_path / "nowhere")


def changed(document, path, value):
    document = node = copy.deepcopy(document)
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = value
    del document["checksum"]  # which would refuse every change
    return json.dumps(document)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("name",), "a b", "name must be a C identifier"),
        (("arch",), "sm_1", "arch must be one of .*sm_90a"),
        (("modules", 0, "cuda"), "13", "cuda must be an integer"),
        (("operands", 0, "dtype"), "fp16", "must be one of fp32, fp64"),
        (("operands", 0, "dtype"), "fp64", "must be one of nothing"),
        (("modules", 0, "cubin"), "../demo.cubin", "plain name"),
        (("operands", 1, "name"), "beta", "repeats 'beta'"),
        (("operands", 1, "unless_zero"), ["c"], "must be one of beta"),
        (("variants", 0, "when"), 0, "when must be one of 1"),
        (("variants", 0, "workspace"), "workspace", "variable that is defined here"),
        (("variants", 0, "workspace"), ["**", 1, 2], r"workspace\[0\] must be one of"),
        (("variants", 0, "workspace"), ["+", 1], "has 2 items"),
        (("variants", 0, "workspace"), 2**63, "an integer"),
        (("variants", 0, "workspace"), json.loads('["not", ' * 300 + "1" + "]" * 300), "nested too deeply"),
        (("variants", 0, "values", 0, "value"), "clusters", "variable that is defined here"),
        (("variants", 0, "values", 0, "name"), "m", "a new name"),
        (("variants", 0, "launches", 0, "block"), [32, 1, 1], "differs from that of an earlier launch"),
        (("variants", 0, "launches", -1, "module"), 1, "an integer from 0 to 0"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_inconsistent_manifest_is_refused(artifact, path, value, message):
    with pytest.raises(ArtifactError, match=message):
        from_json(changed(json.loads(to_json(artifact.manifest)), path, value), "demo.json")


def places(node, path=()):
    """Every key, in the first and last object of each list."""
    if isinstance(node, dict) and path != ("schedule",):
        for key, item in node.items():
            yield (*path, key)
            yield from places(item, (*path, key))
    elif isinstance(node, list) and node:
        for index in {0, len(node) - 1} if isinstance(node[0], dict) else ():
            yield (*path, index)
            yield from places(node[index], (*path, index))


def test_every_field_is_checked(artifact):
    document = json.loads(to_json(artifact.manifest))
    paths = [path for path in places(document) if path not in (("generator",), ("checksum",))]
    assert len(paths) > 80
    for path in paths:
        for value in (None, 1.5, [[]]):
            with pytest.raises(ArtifactError):
                from_json(changed(document, path, value), "demo.json")

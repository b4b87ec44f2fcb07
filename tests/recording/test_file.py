"""Processes share a recording, a kill leaves it whole, and no other file is ever replaced."""

import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gemmgen.errors import UsageError
from gemmgen.measure.suites import read_suite
from gemmgen.recording.recorder import recorder_for
from gemmgen.recording.rows import ProductCells

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
_PROGRAM = "import sys; from tests.recording.test_file import add; "


def add(path, m=1):
    recorder = recorder_for(str(path))
    product = ProductCells(str(m), "8", "8", "1", "", "bf16", "row", "col", "row", "acc", "")
    recorder.add_call(recorder.count_of(product, ""))
    return recorder


def counts(path):
    return {case.shape[0]: case.count for case in read_suite(str(path))}


def add_and_write(path, m):
    for _ in range(30):
        add(path).write()
    add(path, m), add(path, m)  # these are left for the exit


def test_forked_processes_add_their_own_calls_and_lose_none(recording):
    add(recording.path), add(recording.path)
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=add_and_write, args=(recording.path, m)) for m in range(2, 6)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    recording.write()
    assert counts(recording.path) == {1: 122, 2: 2, 3: 2, 4: 2, 5: 2}
    assert os.listdir(recording.path.parent) == ["calls.csv"]


def test_a_killed_process_leaves_a_recording_that_the_next_adds_to(recording):
    def start(code):
        command = [sys.executable, "-c", _PROGRAM + code, recording.path]
        return subprocess.Popen(command, cwd=Path(__file__).parents[2])

    with start("[add(sys.argv[1], m % 500 + 1) for m in range(10**8)]") as process:
        while process.poll() is None and not (recording.path.exists() and recording.path.stat().st_size):
            time.sleep(0.01)
        process.kill()
    before = counts(recording.path)
    assert start("add(sys.argv[1]), add(sys.argv[1])").wait() == 0
    assert counts(recording.path) == before | {1: before[1] + 2}


def test_names_and_deleted_rows_survive_a_spreadsheet_and_more_calls(recording):
    add(recording.path), add(recording.path, 2).write()
    title, header, first, _ = recording.path.read_text().splitlines()
    recording.path.write_bytes(f"\ufeff{title},,,\r\n{header}\r\nqkv{first}\r\n,,,\r\n".encode())
    add(recording.path)
    assert [(case.name, case.count) for case in recording.cases()] == [("qkv", 2)]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: b"m,n,k\n1,2,3\n", "is not a recording as gemmgen writes it"),
        (lambda text: b"\xff\xfe" + text, "is not a recording"),
        (lambda text: text + b"# my note\n", "csv:4: is not a row"),
        (lambda text: text.replace(b"format 1", b"format 2"), "has format 2"),
    ],
)
def test_any_other_content_is_left_alone_with_one_warning(recording, edit, cause):
    add(recording.path).write()
    sound = recording.path.read_bytes()
    recording.path.write_bytes(edit(sound))
    with pytest.warns(UserWarning, match=cause) as caught:
        add(recording.path).write()
        add(recording.path).write()
    assert len(caught) == 1 and recording.path.read_bytes() == edit(sound)
    recording.path.write_bytes(sound)
    assert recording.cases()[0].count == 3


def test_a_path_that_cannot_be_a_file_gives_a_warning(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (("", "not an ordinary file"), ("pipe", "not an ordinary file"), ("pipe/x", "exists")):
        with pytest.warns(UserWarning, match=f"GEMMGEN_RECORD: cannot record to .*{cause}"):
            add(tmp_path / name).write()


def test_a_newer_recording_is_refused(recording):
    recording.path.write_text("# gemmgen recording format 2\nm,n,k\n1,2,3\n")
    with pytest.raises(UsageError, match="has format 2"):
        recording.cases()

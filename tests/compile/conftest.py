"""The stand-in GPU, for the commands that save what they measure."""

import shutil

import pytest

from gemmgen.api import selection
from gemmgen.cli import job
from gemmgen.measure import timer
from gemmgen.resources import cache_dir
from gemmgen.tuning import hosts
from tests.fake_gpu.commands import InProcess
from tests.fake_gpu.driver import FakeDriver
from tests.fake_gpu.numpy_runner import NumpyRunner
from tests.fake_gpu.tuning import FatedBuilder


@pytest.fixture
def fake(monkeypatch, tmp_path):
    """With a cache of its own, which starts with the shared one's host libraries."""
    shared, own = cache_dir(), tmp_path / "cache"
    own.mkdir()
    for library in shared.glob("host-*.so"):
        shutil.copy(library, own)
    monkeypatch.setenv("GEMMGEN_CACHE_DIR", str(own))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(job, "Worker", InProcess)
    monkeypatch.setattr(hosts, "Worker", InProcess)
    monkeypatch.setattr(timer, "_MOST_SETS", 2)
    monkeypatch.setattr(timer, "_GRAPH_SECONDS", 1e-6)
    gpu = FakeDriver(monkeypatch, NumpyRunner())
    gpu.built = FatedBuilder(monkeypatch)
    yield gpu
    selection._recent_kernel.cache_clear()
    for library in own.glob("host-*.so"):
        if shared.is_dir() and not (shared / library.name).exists():
            shutil.move(library, shared)

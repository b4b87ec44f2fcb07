"""Tests share one cache of their own, and leave the user's alone. They compile only what they run."""

import gc
import os
import uuid
from collections.abc import Iterator

import pytest

from tests.recording.reading import Recording

os.environ["GEMMGEN_COMPILE_WORKERS"] = "0"
os.environ.pop("GEMMGEN_RECORD", None)


def pytest_collection_finish() -> None:
    """Otherwise every full collection of garbage would walk the modules of PyTorch, JAX and transformers."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    if "GEMMGEN_CACHE_DIR" in os.environ:
        yield
        return
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent  # the workers' common folder
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GEMMGEN_CACHE_DIR", str(root / "cache"))
        yield


@pytest.fixture(autouse=True)
def private_data(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    """No test meets the tunings and calibrations that the user or another test has saved."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GEMMGEN_DATA_DIR", str(tmp_path_factory.getbasetemp() / "data" / uuid.uuid4().hex))
        yield


@pytest.fixture
def recording(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMGEN_RECORD", str(path := tmp_path / "calls.csv"))
    return Recording(path)

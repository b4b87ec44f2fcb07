import pytest

from gemmgen.measure.products import list_products
from gemmgen.measure.suites import read_suite
from gemmgen.recording.recorder import recorder_for


class Recording:
    def __init__(self, path):
        self.path = path

    def write(self):
        recorder_for(str(self.path)).write()

    def cases(self):
        self.write()
        return read_suite(str(self.path))

    def products(self):
        return list_products(self.cases())


@pytest.fixture
def recording(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMGEN_RECORD", str(path := tmp_path / "calls.csv"))
    return Recording(path)

"""Reads back what the fixture `recording` has recorded."""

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

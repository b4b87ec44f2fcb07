"""Counts a process's products, and writes them from a thread so that no call waits for the disk."""

import contextlib
import multiprocessing.util
import os
import threading
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

from gemmgen.errors import UsageError
from gemmgen.recording.file import Counted, add_counts
from gemmgen.recording.rows import ProductCells

_PERIOD_SECONDS = 1.0
_REST_FACTOR = 20  # after a write the thread rests for so many times as long, however large the file is


@dataclass
class CallCount:
    name: str
    calls: int = 0  # only callers write this
    written: int = 0  # and only the recorder this


class Recorder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._counts: dict[ProductCells, CallCount] = {}
        self._has_warned = False
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """A forked process has no thread yet, and leaves the calls so far to its parent."""
        self._lock, self._has_news = threading.Lock(), threading.Event()
        self._is_started = False
        for count in self._counts.values():
            count.written = count.calls

    def count_of(self, product: ProductCells, name: str) -> CallCount:
        return self._counts.setdefault(product, CallCount(name))

    def add_call(self, count: CallCount) -> None:
        count.calls += 1
        if not self._is_started:
            self._start()
        if count.calls == 1:  # a new product is written at once, and mere counts can wait
            self._has_news.set()

    def _start(self) -> None:
        self._is_started = True
        # Unlike atexit's functions, this also runs at the end of a process that multiprocessing has forked.
        multiprocessing.util.Finalize(None, self.write, exitpriority=0)
        with contextlib.suppress(RuntimeError):  # an interpreter that is shutting down starts no thread
            threading.Thread(target=self._keep_writing, name="gemmgen recorder", daemon=True).start()

    def _keep_writing(self) -> None:
        while True:
            self._has_news.wait(_PERIOD_SECONDS)
            self._has_news.clear()
            started = time.thread_time()
            self.write()
            time.sleep(_REST_FACTOR * (time.thread_time() - started))

    def write(self) -> None:
        """Adds the calls since the last write. A failure gives one warning, and they wait for the next."""
        with self._lock:
            news = {
                product: Counted(count.name, count.calls - count.written)
                for product, count in self._counts.copy().items()
                if count.calls > count.written
            }
            if not news:
                return
            try:
                add_counts(self._path, news)
            except (UsageError, OSError) as error:
                if not self._has_warned:
                    self._has_warned = True
                    cause = f"{self._path}: {error.strerror}" if isinstance(error, OSError) else error
                    warnings.warn(f"GEMMGEN_RECORD: cannot record to {cause}", stacklevel=1)
            else:
                for product, counted in news.items():
                    self._counts[product].written += counted.calls


_recorders: dict[str, Recorder] = {}


def recorder_for(name: str) -> Recorder:
    """The path is resolved once, so a later change of directory does not move the file."""
    if name not in _recorders:
        _recorders.setdefault(name, Recorder(Path(os.path.realpath(os.path.expanduser(name)))))
    return _recorders[name]

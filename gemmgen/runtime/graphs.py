"""This module learns when a captured graph dies, whoever owns it.

The driver tells of a death by calling a C function on a thread of its own, which may neither call CUDA nor
safely run Python. So that function only posts semaphores, and a thread of gemmgen's does the rest.
"""

import atexit
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable

from gemmgen.runtime import driver

_SEMAPHORE_BYTES = 64  # more than any C library's sem_t
_EXIT_SECONDS = 5.0  # freeing memory may wait for a kernel that hangs

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p
_actions: dict[int, Callable[[], object]] = {}  # by the semaphore that says that their graph is dead
_lock = threading.Lock()
_acting = threading.Lock()


def _new_semaphore() -> int:
    """Its memory is not Python's, because a graph can die while the interpreter shuts down."""
    address: int = _libc.malloc(_SEMAPHORE_BYTES)
    _libc.sem_init(ctypes.c_void_p(address), 0, 0)
    return address


def _act_on_one_death() -> bool:
    for address in list(_actions):
        if _libc.sem_trywait(ctypes.c_void_p(address)) == 0:
            with _acting:
                _actions.pop(address)()
            _libc.free(ctypes.c_void_p(address))
            return True
    return False


def _watch(bell: int) -> None:
    while True:
        if _libc.sem_wait(ctypes.c_void_p(bell)) == 0:  # a signal may interrupt it
            while not _act_on_one_death():  # the graph's own semaphore may be posted after the bell
                time.sleep(0.001)


@functools.cache
def _bell() -> int:
    """Start the thread, and return the semaphore that wakes it once for each death."""
    bell = _new_semaphore()
    threading.Thread(target=_watch, args=(bell,), name="gemmgen graphs", daemon=True).start()
    # Python ends a daemon thread wherever it is, and inside a tensor's destructor that aborts the process.
    # So the exit waits for the action under way, and lets no other begin.
    atexit.register(_acting.acquire, timeout=_EXIT_SECONDS)
    os.register_at_fork(after_in_child=lambda: atexit.unregister(_acting.acquire))  # it has no such thread
    return bell


def when_graph_dies(stream: int, action: Callable[[], object]) -> None:
    """Call `action` once the graph being captured, its copies and their launches are all gone."""
    with _lock:
        bell, own = _bell(), _new_semaphore()
    _actions[own] = action
    driver.attach_to_graph(stream, _libc.sem_post, (own, bell))

"""Where the templates and shipped schedules are: inside an installed package, or beside a checkout's.

And where the files are that gemmgen keeps for the user.
"""

import contextlib
import fcntl
import hashlib
import os
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import chain
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_path = lru_cache(maxsize=64)(Path)  # every new problem asks for the path of the tunings

TEMPLATES = _ROOT / "templates"
SCHEDULES = _ROOT / "schedules"
SUITES = SCHEDULES / "suites"


@cache
def program_digest() -> str:
    """Digests all that decides what a schedule becomes. A checkout changes without changing its version."""
    digest = hashlib.sha256()
    templates = [*TEMPLATES.rglob("*.cu*"), *TEMPLATES.glob("cute/*")]
    # Each kind is sorted apart, so that a wheel and its checkout agree although their folders differ.
    for path in chain(*map(sorted, (_PACKAGE.rglob("*.py"), templates, SCHEDULES.glob("calibration/*")))):
        with contextlib.suppress(OSError):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def cache_dir() -> Path:
    """This is `$GEMMGEN_CACHE_DIR`, or `gemmgen` under the user's cache folder. It may not exist yet."""
    return _user_dir("GEMMGEN_CACHE_DIR", "XDG_CACHE_HOME", "~/.cache")


def data_dir() -> Path:
    """This holds the user's measurements, which unlike the cache cannot be made again without a GPU."""
    return _user_dir("GEMMGEN_DATA_DIR", "XDG_DATA_HOME", "~/.local/share")


def _user_dir(own_variable: str, shared_variable: str, default: str) -> Path:
    if chosen := os.environ.get(own_variable):
        return _path(os.path.expanduser(chosen))
    return _path(os.environ.get(shared_variable) or os.path.expanduser(default), "gemmgen")


def saved_dirs() -> tuple[Path, Path]:
    """Measurements are written to the first. The second, where gemmgen 0.1 wrote them, is only read."""
    return data_dir(), cache_dir()


def gpu_files(folder: str, gpu: str) -> tuple[Path, ...]:
    """Returns the file of this kind for GPUs of this name, in each of `saved_dirs`."""
    return _gpu_files(saved_dirs(), folder, gpu)


@lru_cache(maxsize=64)
def _gpu_files(roots: tuple[Path, ...], folder: str, gpu: str) -> tuple[Path, ...]:
    name = re.sub("[^a-z0-9]+", "-", gpu.lower()).strip("-")[:100] or "gpu"
    return tuple(root / folder / f"{name}.json" for root in dict.fromkeys(roots))


def draft_path(path: Path) -> Path:
    """Return a new name beside a file, under which its next content can be written."""
    return path.with_name(f"{path.name[:40]}.{os.urandom(8).hex()}.tmp")


def publish(path: Path, content: bytes) -> None:
    """Writes by rename, so that a reader sees the old file or the new one, whole."""
    draft = draft_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        with contextlib.suppress(OSError):  # a file that is replaced keeps its permissions
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def holding_lock(descriptor: int) -> Iterator[None]:
    """Waits for other processes that hold the lock of this open file or folder."""
    with contextlib.suppress(OSError):  # not every file system has locks
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # closing is not enough if a fork has copied the descriptor
            fcntl.flock(descriptor, fcntl.LOCK_UN)


def read_entry(path: Path) -> bytes | None:
    """Returns what `write_entry` left there, or None if it is missing, unreadable or damaged."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, payload = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return payload if checksum == _checksum(path, payload) else None


def write_entry(path: Path, payload: bytes) -> None:
    """Stores what can be made again. A cache only saves time, so a failure to write is no error."""
    with contextlib.suppress(OSError):
        publish_entry(path, payload)


def publish_entry(path: Path, payload: bytes) -> None:
    publish(path, _checksum(path, payload) + payload)


def _checksum(path: Path, payload: bytes) -> bytes:
    # Covering the name makes an entry that was copied over another a miss too.
    return hashlib.sha256(path.name.encode() + payload).digest()

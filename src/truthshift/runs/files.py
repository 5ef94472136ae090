"""Writes and locks files, and finds the user's cache."""

import errno
import gc
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from truthshift.errors import OptionError
from truthshift.formats import compute_hash

PARTIAL_SUFFIX = ".partial"
_RETRY_DELAYS_SECONDS = (0.01, 0.1, 0.5, 1)


def get_cache_directory() -> Path:
    return user_cache_path("truthshift")


def write_atomically(path: Path, content: str | bytes, is_exclusive: bool = True) -> None:
    """After a crash the file is complete or unchanged. Without `is_exclusive`, other processes may write it too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{path.name}{'' if is_exclusive else uuid4().hex}{PARTIAL_SUFFIX}")
    with partial_path.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())
    replace_path(partial_path, path)


def replace_path(source: Path, target: Path) -> None:
    """Rename a file onto a file, or a directory onto an empty one.

    Windows renames onto no directory, and denies access while a reader, a virus scanner or a memory map has either
    path open.
    """
    if source.is_dir() and target.is_dir():
        target.rmdir()
    for delay in _RETRY_DELAYS_SECONDS:
        with suppress(PermissionError):
            source.replace(target)
            return
        gc.collect()  # closes the memory maps of unreferenced tensors
        time.sleep(delay)
    source.replace(target)


def write_cache_file(name: str, content: str | bytes) -> None:
    """Does nothing if the cache is not writable."""
    with suppress(OSError):
        write_atomically(get_cache_directory() / name, content, is_exclusive=False)


def check_writable(path: Path) -> None:
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise OptionError("out", path, f"can't be written: {directory} is not a writable directory.")


@contextmanager
def lock_output(output_path: Path, lock_path: Path) -> Iterator[None]:
    """Raise `OptionError` if another process or thread has the lock."""
    lock = FileLock(lock_path, blocking=False)
    try:
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise OptionError("out", output_path, "is in use by another run. Wait for it, or use another path.") from None
    except (OSError, NotImplementedError) as error:
        cause = getattr(error, "strerror", None)
        if getattr(error, "errno", errno.ENOLCK) in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            cause = "its file system does not support file locks. Use a local disk, or mount it with locking enabled"
        raise OptionError("out", output_path, f"can't be written: {cause}.") from error
    try:
        yield
    finally:
        lock.release()


@cache
def hash_package_source() -> str:
    """Hash the package's code and texts, so that no change of method reuses a cached result."""
    paths = (path for path in sorted(Path(__file__).parents[1].rglob("*")) if path.suffix in (".py", ".txt"))
    return compute_hash(*(path.read_bytes() for path in paths))

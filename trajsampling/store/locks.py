"""The locks that all buffers on one storage take, and the one on a checkpoint's folder."""

import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

POSIX = sys.platform != "win32"  # Windows has no flock, and cannot open a folder.
if POSIX:
    import fcntl


class ProcessLock:
    """Excludes other processes, once it is shared. The system releases it when its holder dies.

    It does not count: take it inside the lock among threads, and once.
    """

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self.passed_on = path is not None  # whether a second process may have it
        self._file: FileIO | None = None
        _LOCKS.add(self)

    def share(self) -> None:
        if self._path is None and POSIX:
            handle, name = tempfile.mkstemp(prefix="trajsampling-", suffix=".lock")
            self._file, self._path = FileIO(handle, "a"), Path(name)
            weakref.finalize(self, _remove, self._path, os.getpid())

    def __reduce__(self) -> tuple[Any, ...]:
        self.passed_on |= bool(self._path and get_spawning_popen())
        return ProcessLock, (self._path if get_spawning_popen() else None,)

    def __enter__(self) -> None:
        if self._path is not None:
            self._file = self._file or FileIO(self._path, "a")
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX)
            except BaseException:  # Ctrl-C may come just after the lock is granted.
                self.__exit__()
                raise

    def __exit__(self, *error: object) -> None:
        if self._file is not None:
            fcntl.flock(self._file, fcntl.LOCK_UN)


def _remove(path: Path, creator: int) -> None:
    if os.getpid() == creator:
        path.unlink(missing_ok=True)


def _note_fork() -> None:
    for lock in _LOCKS:
        lock.passed_on = lock._path is not None


def _close_inherited() -> None:
    """A lock belongs to an open file, which a forked child must not keep alive."""
    for lock in _LOCKS:
        if lock._file is not None:
            lock._file.close()
            lock._file = None


_LOCKS: weakref.WeakSet[ProcessLock] = weakref.WeakSet()
if POSIX:
    os.register_at_fork(before=_note_fork, after_in_child=_close_inherited)


class Locks:
    def __init__(self, processes: ProcessLock | None = None) -> None:
        self.threads, self.processes = threading.RLock(), processes or ProcessLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Locks, (self.processes,)


@contextmanager
def folder_locked(path: Path, *, writing: bool) -> Iterator[None]:
    """Admit one writer, or any number of readers, of this machine."""
    if not POSIX:
        yield
        return
    handle = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
        yield
    finally:
        fcntl.flock(handle, fcntl.LOCK_UN)
        os.close(handle)

"""Every use of Numba's and NumPy's internals. ``tests/index/test_compiled.py`` tests them."""

import ctypes
import hashlib
import os
import pickle
import sys
import uuid
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import caching, serialize


class _CheckedFiles:
    """A compiled function's files in the cache: one for each signature, with a checksum.

    Numba's own files have no checksum, so it would fail on a damaged one at every import, or run
    damaged machine code. Here such a file counts as missing, and is replaced after compiling.
    """

    def __init__(self, folder: str, name: str) -> None:
        self.folder, self.name = Path(folder), name

    def _file(self, key: Any) -> Path:
        """The key holds the signature and the kind of processor."""
        identity = repr((key, numba.__version__, sys.version)).encode()
        return self.folder / f"{self.name}.{hashlib.sha256(identity).hexdigest()[:16]}.nbc"

    def load(self, key: Any) -> Any:
        try:
            content = self._file(key).read_bytes()
        except OSError:
            return None
        checksum, code = content[:4], content[4:]
        return pickle.loads(code) if code and checksum == _checksum(code) else None

    def save(self, key: Any, compiled: Any) -> None:
        code, draft = serialize.dumps(compiled), self.folder / f"{uuid.uuid4().hex}.tmp"
        try:
            draft.write_bytes(_checksum(code) + code)
            os.replace(draft, self._file(key))
        finally:
            draft.unlink(missing_ok=True)


def _checksum(code: bytes) -> bytes:
    return zlib.crc32(code).to_bytes(4, "little")


class _Cache(caching.FunctionCache):
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        name = f"{function.__module__}.{function.__qualname__}"
        self._cache_file = _CheckedFiles(self.cache_path, name)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # If the disk is full, the next import compiles again.
            super().save_overload(signature, compiled)


def enable_cache(dispatcher: Any) -> None:
    """Like Numba's ``cache=True``, but no state of the cache's folder or files is an error."""
    with suppress(RuntimeError):  # Neither the install nor the user's cache folder is writable.
        dispatcher._cache = _Cache(dispatcher.py_func)


def entry_point(dispatcher: Any) -> Any:
    """The machine code of a function that has one signature, without Numba's check of types."""
    # An OrderedDict's own values() hashes each key in Python, and turns Ctrl-C into a KeyError.
    (compiled,) = dict.values(dispatcher.overloads)
    return compiled.entry_point


def state_words(bits: np.random.SFC64) -> Any:
    """A view of the generator's state, which is valid for as long as the generator is kept.

    Words 0 to 3 decide what it draws. Word 4 holds the unused half of an earlier draw, or 0.
    This call overwrites the state, to check that NumPy lays it out in that way.
    """
    pattern = np.array([1, 2, 3, 4, 2**32 + 1], np.uint64)
    bits.state = {**bits.state, "state": {"state": pattern[:4]}, "has_uint32": 1, "uinteger": 1}
    words = np.asarray((ctypes.c_int64 * 5).from_address(bits.ctypes.state_address))
    if not np.array_equal(words, pattern):
        raise RuntimeError(f"NumPy {np.__version__} is not supported. Install an earlier one.")
    return words

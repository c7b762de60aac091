"""Memory-mapped files: claiming their space, finding them, and their checksums.

Such a file takes its space only when a page is first touched. If the disk is full by then, the
system kills the process with SIGBUS. Claiming the space beforehand fails with an ``OSError``.
"""

import ctypes
import errno
import mmap
import os
import shutil
import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tensordict import MemoryMappedTensor
from torch.overrides import TorchFunctionMode

_POPULATE_READ, _POPULATE_WRITE = 22, 23  # advice for madvise, which Linux knows from 5.14 on
_BYTES_AHEAD = 2**20
_MAPS = Path("/proc/self/maps")
_LIBC = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None


def claim(leaves: Iterable[Any], rows: int | None = None, *, writing: bool) -> None:
    """Touch each page of these tensors, or of their first rows, if they are memory-mapped.

    Reading needs space too where the files are kept in memory, as in ``/dev/shm``.
    """
    for leaf in leaves:
        if _is_mapped(leaf):
            size = leaf.nbytes if rows is None else leaf.nbytes // len(leaf) * rows
            _claim_bytes(leaf, 0, size, _POPULATE_WRITE if writing else _POPULATE_READ)


def _is_mapped(leaf: Any) -> bool:
    return isinstance(leaf, MemoryMappedTensor) and not leaf.is_nested and leaf.is_contiguous()


def _claim_bytes(leaf: MemoryMappedTensor, start: int, stop: int, advice: int) -> None:
    if _LIBC is None or start >= stop:
        return
    page = (leaf.data_ptr() + start) & -mmap.PAGESIZE
    size = leaf.data_ptr() + stop - page
    failed = _LIBC.madvise(ctypes.c_void_p(page), ctypes.c_size_t(size), advice)
    if failed and ctypes.get_errno() == errno.EFAULT:
        raise OSError(
            errno.ENOSPC,
            "There is no space left for a memory-mapped file, or the file has been cut short. "
            "Free some space, or give the storage a scratch_dir on a larger disk.",
        )


class SpaceAhead:
    """Claims the space for a storage's next records, many at a time so that few writes pay."""

    def __init__(self, leaves: Iterable[torch.Tensor], capacity: int) -> None:
        self._leaves: list[Any] = [leaf for leaf in leaves if _is_mapped(leaf)]
        self._capacity, self._start, self._stop = capacity, 0, 0
        self._ahead = _BYTES_AHEAD * capacity // max(sum(leaf.nbytes for leaf in self._leaves), 1)

    @property
    def needed(self) -> bool:
        return bool(self._leaves)

    def claim(self, head: int, count: int) -> None:
        """Make sure of ``count`` slots from ``head`` on, round the end of the ring if need be."""
        if not self._leaves or self._start <= head <= self._stop - count:
            return
        stop = head + min(count + self._ahead, self._capacity)
        for leaf in self._leaves:
            size = leaf.nbytes // self._capacity
            _claim_bytes(leaf, head * size, min(stop * size, leaf.nbytes), _POPULATE_WRITE)
            _claim_bytes(leaf, 0, stop * size - leaf.nbytes, _POPULATE_WRITE)
        self._start, self._stop = head, stop


class ClaimingNewFiles(TorchFunctionMode):
    """Inside this context, each new file that this thread maps gets its space before it is written.

    It goes around TorchRL's code that saves a buffer, which maps its files with ``from_file``.
    Some of TorchRL's checkpointers also copy the records into mapped files that have no name.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (torch.Tensor.copy_, torch.Tensor.__setitem__) and not _file_of(args[0]):
            claim(args[:1], writing=True)
        if function is not torch.from_file or not kwargs.get("shared"):
            return function(*args, **kwargs)
        file = args[0] if args else kwargs["filename"]
        new = not os.path.exists(file) or not os.path.getsize(file)
        tensor = function(*args, **kwargs)
        if new and tensor.nbytes:
            _allocate(file, tensor.nbytes)
        return tensor


def _allocate(file: str, size: int) -> None:
    if hasattr(os, "posix_fallocate"):
        with open(file, "r+b") as stream:
            try:
                return os.posix_fallocate(stream.fileno(), 0, size)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                    raise OSError(error.errno, error.strerror, file) from None
    check_free_space(file, size)


def check_free_space(file: str, size: int) -> None:
    """The next best thing, where the space for a file cannot be claimed."""
    if shutil.disk_usage(os.path.dirname(file) or ".").free < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), file)


def _file_of(leaf: Any) -> str | None:
    """The name of a memory-mapped tensor's file, if it has one."""
    try:
        return leaf.filename if isinstance(leaf, MemoryMappedTensor) else None
    except RuntimeError:
        return None


def in_a_file(leaf: torch.Tensor) -> bool:
    """Whether writing to this tensor may change a file that outlives the program."""
    if isinstance(leaf, MemoryMappedTensor):
        return _file_of(leaf) is not None
    if not leaf.is_cpu:
        return False
    if not _MAPS.exists():  # Without Linux's list, any tensor may be one of NumPy's memory maps.
        return not leaf.is_shared()
    for line in _MAPS.read_bytes().splitlines():
        addresses, *_, name = line.split(maxsplit=5)
        start, stop = (int(address, 16) for address in addresses.split(b"-"))
        if start <= leaf.data_ptr() < stop:
            temporary = name.startswith(b"/dev/shm/torch_") or name.endswith(b"(deleted)")
            return name.startswith(b"/") and not temporary
    return False


def crc32(file: Path) -> int:
    """The CRC-32 of all bytes of a file. Its holes count as zeros, but are not read."""
    checksum, position, size = 0, 0, file.stat().st_size
    with file.open("rb", buffering=0) as stream:
        while position < size:
            try:
                start = stream.seek(position, os.SEEK_DATA)
            except (AttributeError, OSError) as error:  # Not every system can find holes.
                no_more_data = getattr(error, "errno", None) == errno.ENXIO
                start = stream.seek(size if no_more_data else position)
            chunk = stream.read(2**18)
            checksum = zlib.crc32(chunk, _after_zeros(checksum, start - position))
            position = start + len(chunk) if chunk else size
    return checksum


def _after_zeros(checksum: int, count: int) -> int:
    """``zlib.crc32(bytes(count), checksum)``, in a time that grows with the logarithm of count.

    A CRC is the inverted remainder of a polynomial, and each zero byte multiplies that by x ** 8.
    """
    remainder, power = checksum ^ 0xFFFFFFFF, 1 << (31 - 8)
    while count:
        if count & 1:
            remainder = _product(remainder, power)
        count, power = count >> 1, _product(power, power)
    return remainder ^ 0xFFFFFFFF


def _product(first: int, second: int) -> int:
    """That of two polynomials, modulo the one of CRC-32. Bit 31 stands for 1, and bit 30 for x."""
    product = 0
    for bit in reversed(range(32)):
        if first >> bit & 1:
            product ^= second
        second = second >> 1 ^ (0xEDB88320 if second & 1 else 0)
    return product

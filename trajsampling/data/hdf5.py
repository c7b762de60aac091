"""Reading an uncompressed HDF5 data set's rows straight from its file.

HDF5 spends most of a small read on selections, and copies each chunk through a cache. If the rows
lie in the file as they do in memory, it is enough to ask HDF5 once where they are.
"""

import math
import os
from functools import cached_property
from typing import Any

import numpy as np

from ..index.arrays import Array

_MOST_BYTES = 2**30  # One read gives no more than 2 GiB.


class Hdf5Rows:
    """Gives the rows of a slice, as the data set itself does."""

    def __init__(self, data: Any) -> None:
        self.data, self.dtype = data, data.dtype
        self.shape: tuple[int, ...] = data.shape or ()
        self._filename = os.path.abspath(data.file.filename)  # The working folder may change.

    def __reduce__(self) -> tuple[Any, ...]:
        """H5py's objects cannot be pickled, so another process opens the file again."""
        return _reopened, (type(self.data.file), self._filename, self.data.name)

    def __getitem__(self, rows: Any) -> Array:
        return self.data[rows]

    def check_open(self) -> None:
        if not self.data:
            raise OSError("An HDF5 file has been closed. It must stay open while its data is read.")

    @cached_property
    def blocks(self) -> tuple[int, Array] | None:
        """The rows in a block, and where each block starts in the file; if it can be read so."""
        data, row_bytes = self.data, math.prod(self.shape[1:]) * self.dtype.itemsize
        plain_file = hasattr(os, "preadv") and (data.file.mode, data.file.driver) == ("r", "sec2")
        plain_rows = self.dtype.kind in "iuf" and not data.id.get_create_plist().get_nfilters()
        if not (plain_file and plain_rows and row_bytes) or data.file.userblock_size:
            return None
        is_enum = self.dtype.metadata is not None
        if is_enum or data.id.get_type().get_precision() != 8 * self.dtype.itemsize:
            return None
        if (start := data.id.get_offset()) is not None:
            rows = max(_MOST_BYTES // row_bytes, 1)
            return rows, start + np.arange(0, self.shape[0], rows) * row_bytes
        if not data.chunks or data.chunks[1:] != self.shape[1:]:
            return None
        rows = data.chunks[0]
        starts = np.full(-(-self.shape[0] // rows), -1)
        data.id.chunk_iter(lambda one: starts.put(one.chunk_offset[0] // rows, one.byte_offset))
        return (rows, starts) if (starts >= 0).all() else None  # An unwritten chunk has no place.

    def read(self, slices: Array, count: int) -> Array:
        """For slices that each lie within one of the ``blocks``, as ``sources.py`` lists them."""
        assert self.blocks
        (rows, starts), (firsts, places, lengths) = self.blocks, slices.T
        out = np.empty((count, *self.shape[1:]), self.dtype)
        width, memory = out[:1].nbytes, out.reshape(-1).view(np.uint8).data
        offsets = starts[firsts // rows] + firsts % rows * width
        for offset, place, size in np.stack([offsets, places * width, lengths * width], 1).tolist():
            if os.preadv(self._handle, [memory[place : place + size]], offset) < size:
                raise OSError(f"{self.data.file.filename} is shorter than it was. Open it again.")
        return out

    @cached_property
    def _handle(self) -> int:
        return self.data.file.id.get_vfd_handle()


def _reopened(file_class: type, filename: str, name: str) -> Hdf5Rows:
    return Hdf5Rows(file_class(filename, "r")[name])

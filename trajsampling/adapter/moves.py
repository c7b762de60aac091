"""Keeps torch from moving a storage's memory while a buffer reads or writes it.

To share a tensor with another process, torch copies all the memory that the tensor is a view of,
and frees the original. A multiprocessing queue does that in a thread of its own. Torch has one
Python object for each block of memory and moves the block through that object's methods, so
attributes with the methods' names can take the buffers' locks first. A buffer's next call then
finds the new address in the storage's fingerprint.
"""

import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn, Protocol

from tensordict import (
    LazyStackedTensorDict,
    MemoryMappedTensor,
    is_non_tensor,
    is_tensor_collection,
)
from torch import Tensor, UntypedStorage, storage

_BY_DESCRIPTOR, _BY_NAME = "_share_fd_cpu_", "_share_filename_cpu_"


class User(Protocol):
    def thread_locks(self) -> list[Any]:
        """Reentrant locks. Whoever holds them all keeps every other thread from the memory."""


# The blocks of each user, by torch's identity for them. Nothing here keeps either alive.
_BLOCKS_OF: dict[weakref.ref[User], set[int]] = {}
_ABANDONED: list[Any] = []  # locks whose holders a fork has left behind

_wait_for_move = storage._share_memory_lock_protected(lambda block: None)


def guard(user: User, contents: Any) -> None:
    """From now on, these tensors move only under the user's locks. The caller holds those."""
    blocks: list[Any] = [leaf.untyped_storage() for leaf in cpu_leaves(contents)]
    _BLOCKS_OF[weakref.ref(user, _BLOCKS_OF.pop)] = {block._cdata for block in blocks}
    for block in blocks:
        # Torch's share_memory_ holds a lock of its own while it calls one of the other two
        # methods. So it is replaced first, and a call that has begun ends before they can block.
        vars(block).setdefault("share_memory_", partial(_share, weakref.ref(block)))
        _wait_for_move(block)
        for method in (_BY_DESCRIPTOR, _BY_NAME):
            vars(block).setdefault(method, partial(_move, weakref.ref(block), method))
        _wait_for_move(block)


def share_for_good(contents: Any) -> None:
    """Put these tensors in shared memory, and refuse the move that another strategy would make."""
    for leaf in cpu_leaves(contents):
        block: Any = leaf.untyped_storage()
        if not block.is_shared() and not isinstance(leaf, MemoryMappedTensor):
            block.share_memory_()
        try:
            block._get_shared_fd()
            vars(block)[_BY_NAME] = partial(_refuse, "file_descriptor")
        except RuntimeError:
            if block.is_shared():
                vars(block)[_BY_DESCRIPTOR] = partial(_refuse, "file_system")


def cpu_leaves(value: Any) -> Iterator[Tensor]:
    """The tensors on the CPU. A lazy stack's own are copies, so it gives those of its members."""
    if isinstance(value, Tensor):
        if value.is_cpu:
            yield value
    elif is_tensor_collection(value) and not is_non_tensor(value):
        stacked = isinstance(value, LazyStackedTensorDict)
        for member in value.tensordicts if stacked else value.values():
            yield from cpu_leaves(member)


def _share(reference: weakref.ref[Any]) -> Any:
    block: Any = reference()
    return block if block.is_shared() else storage._StorageBase.share_memory_(block)


def _move(reference: weakref.ref[Any], method: str) -> Any:
    block: Any = reference()
    while True:
        locks = _locks_on(block)
        with ExitStack() as held:
            for lock in locks:
                # Other threads may take these locks in another order, so let go and start again.
                if not lock.acquire(timeout=0.1):
                    break
                held.callback(lock.release)
            else:
                if locks == _locks_on(block):  # A buffer may have been built meanwhile.
                    return getattr(UntypedStorage, method)(block)


def _locks_on(block: Any = None) -> list[Any]:
    """The locks of this block's users, or of all users."""
    found = []
    for reference, blocks in _BLOCKS_OF.copy().items():
        if (block is None or block._cdata in blocks) and (user := reference()) is not None:
            found += [lock for lock in user.thread_locks() if lock not in _ABANDONED]
    return found


def _refuse(strategy: str) -> NoReturn:
    raise RuntimeError(
        f"This tensor is part of a buffer that is shared by the {strategy!r} strategy, and another "
        "strategy would hide its writes from the other processes. Send a clone, or call "
        f"torch.multiprocessing.set_sharing_strategy({strategy!r}) in every process."
    )


def _after_fork() -> None:
    """Only the forking thread lives on, so nothing may wait for any other."""
    storage._share_memory_map.clear()
    for lock in _locks_on():
        if lock.acquire(blocking=False):
            lock.release()
        else:
            _ABANDONED.append(lock)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

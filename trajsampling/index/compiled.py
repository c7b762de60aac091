"""Compiling loops with Numba, once for each install.

A kernel releases the GIL, allocates nothing and cannot be interrupted. Numba checks no bounds, so
a kernel must check any number that it did not make itself.
"""

import itertools
import logging
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import numba
from llvmlite import ir
from numba.core import cgutils, event
from numba.extending import intrinsic

from .arrays import Array
from .internals import enable_cache, entry_point

Ints = Annotated[Array, numba.int64[::1]]
Int32s = Annotated[Array, numba.int32[::1]]
Floats = Annotated[Array, numba.float64[::1]]
Flags = Annotated[Array, numba.boolean[::1]]
IntRows = Annotated[Array, numba.int64[:, ::1]]
Int32Rows = Annotated[Array, numba.int32[:, ::1]]
FloatRows = Annotated[Array, numba.float64[:, ::1]]
Float32Rows = Annotated[Array, numba.float32[:, ::1]]
FlagRows = Annotated[Array, numba.boolean[:, ::1]]

LINE = 64  # bytes in a line of the processor's cache

_SCALARS = {int: numba.int64, float: numba.float64, bool: numba.boolean}
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

# A kernel must be compiled again when what it calls changes, which Numba would not notice.
_TEXTS = (file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
_CALLED = b"".join(text for text in _TEXTS if b"@inner" in text)

if numba.config.DISABLE_JIT:
    raise ImportError("trajsampling runs compiled loops. Unset NUMBA_DISABLE_JIT.")


class _Notice(event.Listener):
    given = False

    def on_start(self, event: Any) -> None:
        if not _Notice.given:
            _Notice.given = True
            logging.getLogger("trajsampling").warning(
                "trajsampling is compiling its loops. Later imports use Numba's cache."
            )

    def on_end(self, event: Any) -> None:
        pass


def _types(hint: Any) -> list[Any]:
    """The Numba types that an annotation allows."""
    if hint in _SCALARS:
        return [_SCALARS[hint]]
    if get_origin(hint) is Annotated:
        return [get_args(hint)[1]]
    if alternatives := get_args(hint):
        return [_types(alternative)[0] for alternative in alternatives]
    members = get_type_hints(hint, include_extras=True).values()
    return [numba.types.NamedTuple([_types(member)[0] for member in members], hint)]


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function for its annotated types now, so that no later call has to."""
    hints = get_type_hints(function, include_extras=True)
    del hints["return"]
    signatures = list(itertools.product(*map(_types, hints.values())))
    sources = _CALLED + Path(function.__code__.co_filename).read_bytes()
    stamp = zlib.crc32(sources + repr(numba.config.BOUNDSCHECK).encode())
    function.__qualname__ += f"_{stamp:08x}"  # This names its files in the cache.
    dispatcher = numba.njit(**_OPTIONS)(function)
    enable_cache(dispatcher)
    with event.install_listener("numba:compile", _Notice()):
        for signature in signatures:
            dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher


def bind(kernel: Any, *arguments: Any) -> Callable[..., Any]:
    """A kernel with its first arguments fixed. Their types are checked now, and never again.

    Checking types is nine tenths of the cost of calling a small kernel. Any further arguments
    go unchecked, so an array among them must be one that the caller has just made.
    """
    (signature,) = kernel.signatures
    for argument, kind in zip(arguments, signature, strict=False):
        if isinstance(kind, numba.types.Array) and numba.typeof(argument) != kind:
            raise TypeError(f"{kernel.__name__} takes {kind}, not {numba.typeof(argument)}.")
    return partial(entry_point(kernel), *arguments)


def in_turn(calls: list[Callable[[], Any]]) -> Callable[[], bool]:
    """A function that makes the calls in order, and stops at the first that returns true.

    No Python runs between two bound kernels, so Ctrl-C cannot come between them either.
    """
    bound = [partial(call) for call in calls]
    return lambda: any(map(partial.__call__, bound))


def inner(function: Callable[..., Any]) -> Callable[..., Any]:
    """``@inner`` marks a function that only kernels call."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)


@inner
def touch(array: Array, at: int) -> None:
    """Start loading an item that will be needed soon. It need not exist."""
    prefetch(array.ctypes.data + at * array.itemsize)


@intrinsic
def memcpy(typing: Any, target: Any, source: Any, size: Any) -> Any:
    """Copy so many bytes from one address to another."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in values[:2])
        cgutils.raw_memcpy(builder, *pointers, values[2], 1)

    return numba.void(numba.int64, numba.int64, numba.int64), emit


@intrinsic
def differ(typing: Any, first: Any, second: Any, size: Any) -> Any:
    """Whether the ``size`` bytes at one address differ from those at another."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in values[:2]]
        kind = ir.FunctionType(cgutils.int32_t, [cgutils.voidptr_t] * 2 + [values[2].type])
        memcmp = cgutils.get_or_insert_function(builder.module, kind, "memcmp")
        return cgutils.is_true(builder, builder.call(memcmp, [*pointers, values[2]]))

    return numba.boolean(numba.int64, numba.int64, numba.int64), emit


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Start loading an address into the cache. No address is an error."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer, word = builder.inttoptr(values[0], cgutils.voidptr_t), cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
        call = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(call, [pointer, word(0), word(2), word(1)])  # to read, into L2, as data

    return numba.void(numba.int64), emit

"""Numba's cache, on a copy of the index's folder, which imports in a moment without torch."""

import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from trajsampling.index import compiled
from trajsampling.index.internals import state_words
from trajsampling.index.tree import Tree

NOTICE = "trajsampling is compiling its loops. Later imports use Numba's cache.\n"
CALLEE = "from .compiled import inner\n@inner\ndef number():\n    return {}\n"
CALLER = """
from .callee import number
from .compiled import Ints, kernel
@kernel
def first(values: Ints) -> int:
    return values[1] * 0 + number()
@kernel
def second(value: int) -> int:
    return value
"""


@pytest.fixture
def package(tmp_path):
    (folder := tmp_path / "install/index").mkdir(parents=True)
    for name in ("__init__.py", "arrays.py", "compiled.py", "internals.py"):
        shutil.copy(Path(compiled.__file__).with_name(name), folder)
    (folder / "callee.py").write_text(CALLEE.format(1))
    (folder / "caller.py").write_text(CALLER)
    return folder


def run(package, size=2, first="pass", **variables):
    code = f"{first}; import numpy, index.caller as c; print(c.first(numpy.zeros({size}, 'i8')))"
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("NUMBA")}
    environment = inherited | {"XDG_CACHE_HOME": str(package.parents[1] / "home")} | variables
    command = [sys.executable, "-B", "-c", code]
    done = subprocess.run(command, cwd=package.parent, env=environment, capture_output=True)
    return done.stdout.decode().strip(), done.stderr.decode()


def test_it_compiles_once_and_again_after_a_callee_changes(package):
    assert [run(package), run(package)] == [("1", NOTICE), ("1", "")]
    (package / "callee.py").write_text(CALLEE.format(2))
    assert run(package) == ("2", NOTICE)


def test_an_upgrade_that_keeps_dates_and_sizes_compiles_again(package):
    run(package)
    before = (file := package / "caller.py").stat()
    file.write_text(CALLER.replace("* 0 + number", "* 0 - number"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run(package) == ("-1", NOTICE)


@pytest.mark.linux  # The cache folder is Linux's.
def test_a_read_only_install(package):
    (package / "__pycache__").touch()  # Not even root can write into a file.
    assert [run(package), run(package)] == [("1", NOTICE), ("1", "")]
    assert run(package, XDG_CACHE_HOME=str(package / "__pycache__")) == ("1", NOTICE)


DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeros in the machine code": lambda content: content[:200] + bytes(512) + content[712:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_is_replaced(package, damage):
    run(package)
    files = list(package.glob("__pycache__/*"))
    assert len(files) >= 2
    for file in files:
        file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert [run(package), run(package)] == [("1", NOTICE), ("1", "")]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on the size of files")
def test_a_cache_without_room(package):
    """Under this limit a file can be made but not filled, as on a full disk."""
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert run(package, first=limit) == ("1", NOTICE)
    assert not list(package.glob("__pycache__/*"))
    assert [run(package), run(package)] == [("1", NOTICE), ("1", "")]


def test_cache_files_that_can_be_neither_read_nor_replaced(package):
    run(package)
    for file in list(package.glob("__pycache__/*")):
        file.unlink(), file.mkdir()
    assert run(package) == ("1", NOTICE)


def test_bounds_checks_are_not_lost_to_the_cache(package):
    run(package)
    assert "IndexError" in run(package, size=1, NUMBA_BOUNDSCHECK="1")[1]


def test_the_state_words_decide_all_that_a_generator_draws():
    first, second = (np.random.Generator(np.random.SFC64(seed)) for seed in (1, 2))
    words = [state_words(rng.bit_generator) for rng in (first, second)]
    first.random(dtype=np.float32), second.random(2, np.float32)
    words[1][:4], words[0][4], words[1][4] = words[0][:4], 0, 0
    assert first.random(9, np.float32).tolist() == second.random(9, np.float32).tolist()
    assert first.bit_generator.state["state"]["state"].view("i8").tolist() == words[0][:4].tolist()


def test_a_kernel_lets_another_thread_run():
    """With no forced switches, the other thread can run only while the GIL is released."""
    tree, slots, ticks = Tree(2**20, float), np.random.default_rng(0).permutation(2**20), []
    tree.leaves[:], stop, interval = 1, threading.Event(), sys.getswitchinterval()

    def tick():
        while not stop.is_set():
            ticks.append(time.sleep(0.001))

    (thread := threading.Thread(target=tick)).start()
    sys.setswitchinterval(100)
    try:
        before = len(ticks)
        sys.modules[Tree.__module__]._recompute(tree.leaves, tree._nodes, tree._starts, slots)
        during = len(ticks) - before
    finally:
        sys.setswitchinterval(interval)
        stop.set(), thread.join()
    assert during > 0 and tree.total == 2**20

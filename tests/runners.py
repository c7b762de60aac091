"""Runs the examples in Markdown pages, gallery scripts and docstrings, and compares their output.

A page's ``python`` fence must print what the ``text`` fence right after it holds, or nothing if
there is none. A gallery cell must print its ``# >`` comments. Nothing is cached.
"""

import contextlib
import doctest
import io
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from markdown_it import MarkdownIt
from matplotlib import pyplot
from sphinx_gallery.py_source_parser import split_code_and_text_blocks
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage

import trajsampling as ts

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SCRIPTS = sorted((ROOT / "gallery").rglob("*.py"))
ENVIRONMENT = {"RL_LOGGING_LEVEL": "WARNING", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
DIRECTIVES = "toctree image eval-rst window-explorer distribution-explorer benchmark".split()


def fences(page):
    """(python cells as (code, expected) pairs, shell commands). Any other code is an error."""
    cells, commands, previous = [], [], None
    for token in MarkdownIt().parse(page.read_text()):
        kind = token.info.strip() if token.type == "fence" else token.type
        if kind == "python":
            cells.append((token.content, ""))
        elif kind == "text" and previous == "python":
            cells[-1] = cells[-1][0], token.content
        elif kind == "sh":
            commands += [line.split("#")[0].strip() for line in token.content.splitlines()]
        elif token.type in ("fence", "code_block"):
            known = kind.startswith(tuple(f"{{{name}}}" for name in DIRECTIVES))
            assert known and not shows_code(token.content), (
                f"{page}: no test runs this {kind!r} block"
            )
        previous = kind
    return cells, commands


def shows_code(rst):
    lines = [line.strip() for line in rst.splitlines()]
    literal = any(line.endswith("::") and not line.startswith("..") for line in lines)
    return literal or any(
        line.startswith((">>>", ".. code", ".. literalinclude")) for line in lines
    )


def cells_of(script):
    cells = []
    for block in split_code_and_text_blocks(script)[1]:
        if block.type == "code":
            expected = [line[4:] for line in block.content.splitlines() if line.startswith("# >")]
            cells.append((block.content, "\n".join(expected)))
        else:
            assert not shows_code(block.content), f"{script}: no test runs code in a text cell"
    return cells


def compare(printed, expected, code):
    printed, expected = (
        [line.rstrip() for line in t.strip().splitlines()] for t in (printed, expected)
    )
    assert printed == expected, f"This code printed something else:\n{code}"


def execute(code, namespace):
    """What a reader would see: both streams, and warnings other than deprecations."""
    output = io.StringIO()
    with (
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *rest: print("Warning:", message)
        exec(compile(code, "<example>", "exec"), namespace)
    pyplot.close("all")
    return output.getvalue()


def run_cells(cells):
    namespace = {"__name__": "__main__"}
    for code, expected in cells:
        compare(execute(code, namespace), expected, code)


def execute_alone(code, python=sys.executable):
    """Paste the code into an empty file, in an empty folder, and run that."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "example.py").write_text(code)
        done = subprocess.run(
            [python, "example.py"],
            cwd=folder,
            env=os.environ | ENVIRONMENT,
            capture_output=True,
            text=True,
            timeout=600,
        )
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_alone(cells):
    for code, expected in cells:
        compare(execute_alone(code), expected, code)


def docstring_tests(module):
    names = {
        "ts": ts,
        "torch": torch,
        "TensorDict": TensorDict,
        "LazyTensorStorage": LazyTensorStorage,
    }
    return [test for test in doctest.DocTestFinder().find(module, globs=names) if test.examples]


def run_docstring(test):
    assert not any(example.options for example in test.examples), "no doctest directives"
    report = io.StringIO()
    failed = doctest.DocTestRunner().run(test, out=report.write, clear_globs=False).failed
    pyplot.close("all")
    assert not failed, report.getvalue()

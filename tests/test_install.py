"""Installs into a fresh environment. This downloads torch, so only `make test-install` runs it."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from . import runners

pytestmark = pytest.mark.install


def run(*command, cwd):
    subprocess.run([str(word) for word in command], cwd=cwd, check=True)


def test_the_readmes_example_runs_on_the_required_dependencies_alone(tmp_path):
    clone, python = tmp_path / "clone", tmp_path / "env/bin/python"
    run("git", "clone", runners.ROOT, clone, cwd=tmp_path)
    run(sys.executable, "-m", "venv", tmp_path / "env", cwd=tmp_path)
    run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, clone, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    assert "trajsampling/py.typed" in zipfile.ZipFile(wheel).namelist()
    code, expected = runners.fences(clone / "README.md")[0][0]
    for source in (wheel, f"git+{clone.as_uri()}", "."):
        run(python, "-m", "pip", "install", "--quiet", source, cwd=clone)
        runners.compare(runners.execute_alone(code, python), expected, code)
        run(python, "-m", "pip", "uninstall", "--yes", "trajsampling", cwd=tmp_path)
    shutil.rmtree(tmp_path / "env")

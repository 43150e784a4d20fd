import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


def run_make(*arguments):
    env = {"PATH": os.environ["PATH"]}
    return subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, env=env, capture_output=True, text=True)


@pytest.fixture
def old_python(tmp_path):
    """Return an interpreter that reports version 3.14, at the path that it would have in a virtual environment."""
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 14, 8)")
    path = tmp_path / "bin" / "python"
    path.parent.mkdir()
    path.write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path} exec {sys.executable} "$@"\n')
    path.chmod(0o755)
    return path


def test_an_older_python_is_refused_in_one_line(tmp_path, old_python):
    result = run_make("demo", f"PYTHON={old_python}", f"VENV={tmp_path}/new")
    (line,) = (result.stdout + result.stderr).splitlines()
    assert result.returncode == 2 and "needs Python 3.15" in line and "PYTHON=python3.15" in line
    assert run_make("demo", f"PYTHON={sys.executable}", f"VENV={tmp_path}/new").returncode == 0


def test_an_older_virtual_environment_is_refused_and_can_be_cleaned(tmp_path, old_python):
    (tmp_path / "pyvenv.cfg").touch()
    result = run_make("test", f"PYTHON={sys.executable}", f"VENV={tmp_path}")
    (line,) = (result.stdout + result.stderr).splitlines()
    assert result.returncode == 2 and "needs Python 3.15" in line and "make clean" in line
    assert run_make("clean", f"VENV={tmp_path}").returncode == 0

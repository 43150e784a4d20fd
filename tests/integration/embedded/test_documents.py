"""The `sh` blocks of a page run in order, as one script. Blocks that must not run are fenced as `shell` or `text`."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.harness import Home

ROOT = Path(__file__).parents[3]


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def run_script(home, *argv):
    result = subprocess.run(["sh", *argv], cwd=home.work, env=home.env, input="", capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md", "docs/filters.md"])
def test_documented_commands_succeed(page):
    blocks = read_code_blocks(page, "sh")
    assert blocks
    with Home() as home:
        shutil.copytree(ROOT / "examples", home.work / "examples")
        assert run_script(home, "-exc", "".join(blocks)).stdout
        if page == "README.md":
            (example,) = read_code_blocks(page, "python")
            assert run_script(home, "-c", 'python -c "$0"', example).stdout == "Finished\n"


def test_demo_counts_primes_through_both_filters():
    with Home() as home:
        home.env["TMPDIR"] = str(home.work)
        output = run_script(home, ROOT / "examples/demo/run.sh").stdout
        assert "There are 1270607 primes" in output
        assert "number-theory" in output
        assert "warming up" in output
        assert not home.list_processes()


def test_every_command_is_in_the_reference():
    from gridgate.cli.commands import gridgate

    page = (ROOT / "docs/commands.md").read_text()
    assert [name for name in gridgate.list_commands(None) if not re.search(rf"`{name}\b", page)] == []

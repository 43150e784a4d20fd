"""Python builds differ in which system calls `os` provides. gridgate uses none of the optional ones."""

from tests.harness import Home

REMOVE_OPTIONAL_FUNCTIONS = """
import os

for name in ("pidfd_open", "posix_spawn", "posix_spawnp", "memfd_create"):
    vars(os).pop(name, None)
"""


def test_a_sweep_passes_a_program_filter_without_optional_functions():
    settings = {"filters": {"submission": ["f"], "activation": ["f"]}, "filter": {"f": {"program": ["true"]}}}
    with Home(settings, {"site/sitecustomize.py": REMOVE_OPTIONAL_FUNCTIONS}) as home:
        home.env["PYTHONPATH"] = str(home.home / "site")
        assert sorted(home.run_cli("run", "--sweep", "1-3", "--", "echo {}", code=0).stdout.split()) == ["1", "2", "3"]

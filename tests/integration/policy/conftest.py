from contextlib import ExitStack

import pytest

from gridgate.policy.engine import PolicyEngine
from gridgate.policy.policy import load_policy
from gridgate.policy.shared_state import MemoryState
from gridgate.settings import load_settings
from tests.harness import Home


@pytest.fixture
def make_engine(marks):
    """Return a factory for a PolicyEngine with a temporary home directory.

    `filters` maps each name to a shell script or to a settings section. A script's filter appends its name to `marks`
    when it is called, and "revert NAME" when it is reverted.
    """
    with ExitStack() as stack:

        def create_engine(filters, submission=(), activation=(), templates=None, files=None, timeout=30, **settings):
            files, sections = dict(files or {}), {}
            for name, definition in filters.items():
                sections[name] = definition
                if isinstance(definition, str):
                    files[f"filters/{name}"] = f"#!/bin/sh\n{marks.build_write_command(name)}\n{definition}\n"
                    sections[name] = {
                        "program": [name],
                        "revert": ["sh", "-c", marks.build_write_command(f"revert {name}")],
                    }
            for name, items in (templates or {}).items():
                tags = "".join(
                    f'<TemplateItem PropertyName="{item}" Default="" ValueRange="{values}"/>'
                    for item, values in items.items()
                )
                files[f"templates/{name}.xml"] = f'<JobTemplate Name="{name}">{tags}</JobTemplate>'
            chains = {
                "submission": submission,
                "activation": activation,
                "submission_timeout": timeout,
                "activation_timeout": timeout,
            }
            home = stack.enter_context(Home({"filters": chains, "filter": sections, **settings}, files))
            loaded_settings = load_settings(home.home)
            engine = PolicyEngine(load_policy(loaded_settings), loaded_settings, MemoryState())
            stack.callback(engine.close)
            engine.home = home
            return engine

        yield create_engine

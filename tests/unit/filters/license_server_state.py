"""Creates the state of a fake licence server."""

import json
import sys
from pathlib import Path


def create_license_server(directory, total, *users):
    """Create a server with `total` tokens, one checked out by each of `users`. Return the prefix of its commands."""
    state_path = directory / "server.json"
    state_path.write_text(json.dumps({"total": total, "users": users}))
    return [sys.executable, "-S", str(Path(__file__).with_name("fake_license_server.py")), str(state_path)]

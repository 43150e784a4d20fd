"""Runs Flower on the control app: `python -m gridgate.tasks.flower`."""

import logging
import os

from gridgate.web.flower import get_flower_credentials

from .app import settings, start_role_logging
from .control import app

_MAX_TASKS_IN_MEMORY = 10_000


def main() -> None:
    start_role_logging("flower")
    # This logger reports each connection to the broker, and therefore the end of an outage.
    logging.getLogger("kombu.mixins").setLevel(logging.INFO)
    # Flower's API can send tasks, so it always has a password. Unlike arguments, the environment is private.
    os.environ["FLOWER_BASIC_AUTH"] = ":".join(get_flower_credentials(settings))
    app.start(
        [
            "flower",
            f"--address={settings.flower.address}",
            f"--port={settings.flower.port}",
            f"--max_tasks={_MAX_TASKS_IN_MEMORY}",
            "--logging=none",  # Leave the logging configuration as it is.
        ]
    )


if __name__ == "__main__":
    main()

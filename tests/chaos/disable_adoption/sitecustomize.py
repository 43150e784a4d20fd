"""Disables adoption in node workers, so that a restarted worker sends every open assignment to the shim again."""

import sys

if "gridgate.tasks.node" in sys.orig_argv:
    from gridgate.shim.client import ShimClient

    ShimClient.adopt = lambda self, serials: []

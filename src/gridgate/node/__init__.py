"""The node worker: it takes assignments from Redis, passes them to the shim, and reports their results."""

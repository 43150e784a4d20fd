"""The shim: the process on a node that starts commands and outlives the worker. It imports neither Celery nor Redis."""

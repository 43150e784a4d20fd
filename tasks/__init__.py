"""The Celery apps of the control worker and the node worker, their tasks, and the beat schedule."""

"""The control worker: the submit, schedule and activate stages, and the periodic tasks. It has no state of its own."""

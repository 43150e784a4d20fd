"""An activation filter that holds jobs while `path` has less than `least_gb` gigabytes free."""

import shutil
import time

from gridgate import Filter, Verdict


class ScratchSpace(Filter):
    def __init__(self, path, least_gb=10):
        self.path = path
        self.min_free_gb = least_gb

    def filter_activation(self, job, context):
        free_gb = shutil.disk_usage(self.path).free / 1e9
        if free_gb < self.min_free_gb:
            return Verdict.hold(f"{self.path} has only {free_gb:.1f} GB free.", until=time.time() + 60)
        return Verdict.start()

"""Python filters of the fixture's cluster. They use only the documented filter API."""

import os
import time
from pathlib import Path

from gridgate import Filter, Reject, Verdict


class Counter(Filter):
    """Numbers the jobs named `counted*` from a counter in the filter's store, and rejects the job `rejected`."""

    licenses_checked = ()

    def filter_submission(self, job, context):
        if job.name == "rejected":
            raise Reject("The job name is not allowed.")
        if job.name.startswith("counted"):
            job.env["SEQUENCE_NUMBER"] = str(context.store.add("sequence_number"))
            return job
        return None


class CallLogger(Filter):
    """Appends each call to `work/calls`. A file in `work/faults` makes a call block or raise."""

    licenses_checked = ()

    def log_call(self, action, job, context):
        work_directory = Path(os.environ["GRIDGATE_HOME"]).with_name("work")
        with (work_directory / "calls").open("a") as log:
            log.write(f"{job.name} {action} {context.run}\n")
        if (work_directory / "faults" / f"raise-{job.name}").exists():
            raise RuntimeError("injected fault")
        while (work_directory / "faults" / f"block-{job.name}-{action}").exists():
            time.sleep(0.05)

    def filter_submission(self, job, context):
        self.log_call("submission", job, context)

    def revert_submission(self, job, context):
        self.log_call("revert_submission", job, context)

    def filter_activation(self, job, context):
        self.log_call("activation", job, context)
        return Verdict.start()

    def revert_activation(self, job, context):
        self.log_call("revert_activation", job, context)

    def release(self, job, context):
        self.log_call("release", job, context)

"""Builds and evaluates single requests for the policy tests."""

import os
import pwd

from gridgate import Job, Task
from gridgate.policy.evaluation import ActivationRequest, SubmissionRequest

CURRENT_USER = pwd.getpwuid(os.getuid()).pw_name
JOB_ID = 7


def make_job(**fields):
    return Job(**{"id": JOB_ID, "owner": CURRENT_USER, "state": "Submitted", "tasks": [Task("x")]} | fields)


def evaluate_submission(engine, **job_fields):
    return engine.evaluate_submissions([SubmissionRequest(make_job(**job_fields), evaluation_id=1)])[0]


def evaluate_activation(engine, template="Default", **request_fields):
    job = make_job(state="Queued", template=template)
    return engine.evaluate_activations([ActivationRequest(job, evaluation_id=1, **request_fields)])[0]


def build_edit_command(attributes):
    """Return a shell command for a program filter that adds the XML `attributes` to the job."""
    return f"sed -i 's/<Job /<Job {attributes} /' \"$1\""

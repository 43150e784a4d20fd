import pytest

from gridgate import Reject
from gridgate.filters.require import Require
from tests.unit.filters.driver import make_job


def test_rewrite_rules_apply_before_the_checks():
    rules = Require(
        ["project", "properties.Cost"], {"project": ["lab-*"]}, {"project": {"old": "lab-1"}, "runtime": {"": "2h"}}
    )
    edited_job = rules.filter_submission(make_job(1, project="OLD", properties={"cost": "7"}), None)
    assert edited_job.project == "lab-1"
    assert edited_job.runtime == 7200
    assert rules.filter_submission(edited_job, None) is None
    for fields, message in [
        ({}, "value for project"),
        ({"project": "lab-2"}, "Cost"),
        ({"project": "x", "properties": {"Cost": "1"}}, "one of lab"),
    ]:
        with pytest.raises(Reject, match=message):
            rules.filter_submission(make_job(1, **fields), None)

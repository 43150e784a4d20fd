"""The policy's digest, which control workers compare with the one in Redis."""

from gridgate.policy.policy import load_policy
from gridgate.settings import load_settings
from tests.harness import Home

SETTINGS = {
    "filters": {"submission": ["check"], "activation": ["licenses"], "activation_timeout": 20},
    "filter": {
        "check": {"program": ["check.sh", "--strict"], "revert": ["true"], "release": ["true"], "enforce": False},
        "licenses": {"python": "licenses", "options": {"tokens": {"solver": 4}}},
    },
    "access": {"users": ["ann"], "templates": {"Render": {"groups": ["artists"]}}},
}
FILES = {
    "filters/check.sh": "#!/bin/sh\nexit 0\n",
    "filters/site_filters.py": "class SiteFilter: ...\n",
    "templates/Render.xml": """<JobTemplate Name="Render" Description="Frames">
      <TemplateItem PropertyName="MaxCores" Default="8" MinVal="1" MaxVal="64" />
      <TemplateItem PropertyName="NodeGroups" Default="render" ValueRange="" RequiredValues="render" />
      <TemplateItem PropertyName="ActivationFilters" Default="" ValueRange="usage" />
    </JobTemplate>""",
}
# Computed by release 0.1.0 from SETTINGS and FILES. It also covers the packaged config/Default.xml.
RELEASED_DIGEST = "9887745e4b5107500bd29ee425513f15a6e122a20e1d050e09f834299a365d8f"


def compute_digest(files):
    with Home(SETTINGS, files) as home:
        return load_policy(load_settings(home.home)).digest


def test_digest_equals_that_of_the_release():
    assert compute_digest(FILES) == RELEASED_DIGEST


def test_digest_ignores_the_home_path_and_unrelated_files():
    assert compute_digest(FILES | {"filters/notes.log": "x"}) == compute_digest(FILES)


def test_digest_changes_with_programs_sources_and_templates():
    changes = [
        {},
        {"filters/check.sh": "#!/bin/sh\nexit 2\n"},
        {"filters/other.py": ""},
        {"templates/Other.xml": '<JobTemplate Name="Other"/>'},
    ]
    assert len({compute_digest(FILES | change) for change in changes}) == len(changes)

import re

import msgspec
import pytest

from gridgate import Job, Task
from gridgate.errors import InvalidInput, Refused
from gridgate.formats.template_xml import read_template, write_template
from gridgate.model.template import apply_template, inherit_defaults


def create_template(*items, name="T"):
    tags = "".join(f"<TemplateItem PropertyName={item}/>" for item in items)
    return read_template(f'<JobTemplate Name="{name}">{tags}</JobTemplate>'.encode())


RESTRICTIVE_ITEMS = (
    '"MaxCores" Default="4" MinVal="1" MaxVal="8"',
    '"RuntimeSeconds" Default="600" MinVal="1" MaxVal="3600"',
    '"Priority" Default="BelowNormal" ValueRange="Lowest,BelowNormal,Normal"',
    '"Project" Default="lab" ValueRange="lab,shop"',
    '"IsExclusive" Default="False" ValueRange="False"',
    '"NodeGroups" Default="cpu" ValueRange="cpu,big" RequiredValues="cpu"',
    '"SoftwareLicense" Default="" ValueRange="solver:1"',
    '"ActivationFilters" Default="" ValueRange="one,two"',
)


def test_defaults_apply_to_unset_fields_and_calculated_sizes_are_clamped():
    job = apply_template(create_template(*RESTRICTIVE_ITEMS), Job(tasks=[Task("x")], project="SHOP"))
    assert (job.runtime, job.priority, job.project, job.node_groups, job.min_units, job.max_units) == (
        600,
        1000,
        "SHOP",
        ["cpu"],
        None,
        8,
    )


def test_without_auto_calculation_the_default_size_applies():
    assert (
        apply_template(
            create_template(*RESTRICTIVE_ITEMS, '"AutoCalculateMax" Default="False" ValueRange=""'),
            Job(tasks=[Task("x")]),
        ).max_units
        == 4
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_units": 9}, "MaxCores from 1 to 8, not 9"),
        ({"min_units": 9}, "MaxCores from 1 to 8, not 9"),
        ({"tasks": [Task("x", min_units=9)]}, "MaxCores from 1 to 8, not 9"),
        ({"runtime": 3601}, "RuntimeSeconds from 1 to 3600"),
        ({"priority": 2001}, "from 0 to 2000"),
        ({"project": "home"}, "Project lab, shop, not 'home'"),
        ({"exclusive": True}, "IsExclusive False"),
        ({"tasks": [Task("x", exclusive=True)]}, "IsExclusive False"),
        ({"node_groups": ["big"]}, "requires NodeGroups to include cpu"),
        ({"licenses": {"solver": 2}}, "not 'solver:2'"),
    ],
)
def test_constraint_violation_is_refused_and_not_clamped(fields, message):
    with pytest.raises(Refused, match=re.escape(message)):
        apply_template(create_template(*RESTRICTIVE_ITEMS), Job(**{"tasks": [Task("x")]} | fields))


def test_omitted_items_are_inherited_from_the_default_template():
    child = inherit_defaults(
        create_template('"Project" Default="own" ValueRange=""'), create_template(*RESTRICTIVE_ITEMS, name="Default")
    )
    job = apply_template(child, Job(tasks=[Task("x")]))
    assert (job.template, job.project, job.runtime, child.activation_filters) == ("T", "own", 600, ["one", "two"])


def test_encoded_item_keeps_the_stored_field_names():
    item = create_template('"MaxCores" Default="4" MinVal="1" MaxVal="8"').items["MaxCores"]
    assert msgspec.json.encode(item) == b'{"default":4,"least":1,"most":8}'


def test_xml_round_trip_preserves_all_fields():
    assert read_template(write_template(create_template(*RESTRICTIVE_ITEMS))) == create_template(*RESTRICTIVE_ITEMS)


@pytest.mark.parametrize(
    ("items", "message"),
    [
        (['"MaxCore" Default="1"'], "Did you mean MaxCores?"),
        (['"MaxCores" Default="1"'], "needs MinVal and MaxVal"),
        (['"MaxCores" Default="9" MinVal="1" MaxVal="8"'], "Default is outside its own limits"),
        (
            ['"MinCores" Default="5" MinVal="1" MaxVal="8"', RESTRICTIVE_ITEMS[0]],
            "MinCores asks for more than MaxCores",
        ),
        (['"UnitType" Default="Rack"'], "none of Core"),
        (['"Project" ValueRang="a"'], "Did you mean ValueRange?"),
        (['"Pool" Default="gold"'], "does not support"),
        ([RESTRICTIVE_ITEMS[0], RESTRICTIVE_ITEMS[0]], "appears twice"),
    ],
)
def test_invalid_template_error_names_the_cause(items, message):
    with pytest.raises(InvalidInput, match=re.escape(message)):
        create_template(*items)


def test_template_name_rejects_path_traversal():
    with pytest.raises(InvalidInput, match="cannot name a template"):
        create_template(name="../x")

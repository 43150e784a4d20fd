import pytest

from gridgate.filters.require import Require
from gridgate.filters.usage import Usage
from gridgate.filters.window import Window


@pytest.mark.parametrize(
    ("create_filter", "message"),
    [
        (lambda: Require(["projct"]), "Did you mean project"),
        (lambda: Window("weekends", "UTC"), "not a window"),
        (lambda: Window("Sat", "Mars/Olympus"), "no time zone"),
        (lambda: Usage(accounts={"ann": {"max_job": 1}}), "max_job"),
    ],
)
def test_invalid_option_raises_value_error(create_filter, message):
    with pytest.raises(ValueError, match=message):
        create_filter()

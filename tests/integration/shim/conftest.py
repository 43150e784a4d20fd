import pytest

from tests.harness import Home
from tests.integration.shim.driver import ShimDriver


@pytest.fixture
def shim():
    with Home() as home:
        driver = ShimDriver(home)
        yield driver
        driver.client.close()

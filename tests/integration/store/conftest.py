from functools import partial

import pytest

from tests.integration.store.simulator import SimulatedCluster


@pytest.fixture
def make_simulator(redis_url, tmp_path):
    return partial(SimulatedCluster, redis_url, tmp_path)


@pytest.fixture
def simulator(make_simulator):
    """One node with 4 cores, and the activation filter `f` on the Default template."""
    simulator = make_simulator("f")
    simulator.add_node(4)
    return simulator

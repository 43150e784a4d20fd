"""Cluster fixtures. Their usage is documented in tests/harness/__init__.py."""

import signal
from contextlib import ExitStack

import pytest
from pytest_celery import CeleryTestBroker, CeleryTestWorker, CeleryWorkerCluster

from tests.harness import Cluster, Home, Marks
from tests.harness.containers import ProcessContainer

# A shell starts a background job with SIGINT ignored. The processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def make_cluster():
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Cluster(*args, **options))


@pytest.fixture
def local_cluster(make_cluster):
    """The processes behind `cluster` and `celery_setup`. Override it in a module to change the settings of both."""
    return make_cluster()


@pytest.fixture
def cluster(local_cluster, celery_setup):
    assert celery_setup.ready()
    return local_cluster


@pytest.fixture(scope="session")
def shared_cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def redis_url():
    with Cluster(nodes={}, controls=0, beat=False) as cluster:
        yield cluster.url


@pytest.fixture
def marks(tmp_path):
    return Marks(tmp_path / "marks")


@pytest.fixture
def celery_broker(local_cluster):
    return CeleryTestBroker(ProcessContainer(local_cluster.redis, local_cluster.url))


@pytest.fixture
def celery_backend_cluster():
    """gridgate uses no result backend."""


@pytest.fixture
def celery_worker_cluster(local_cluster, celery_setup_app):
    """Return the control workers, followed by the node workers."""
    roles = [*local_cluster.controls, *local_cluster.nodes.values()]
    return CeleryWorkerCluster(
        *(CeleryTestWorker(ProcessContainer(role, local_cluster.url), celery_setup_app) for role in roles)
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Add the logs of every open Home to the report of a failed test."""
    report = yield
    if report.failed:
        report.sections += [(f"logs of {home.root}", home.read_logs()) for home in Home.existing]
    return report

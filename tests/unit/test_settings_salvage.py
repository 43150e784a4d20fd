"""Settings with an error: clients use the valid sections, and never guess the cluster."""

import os

import pytest

from gridgate import Client
from gridgate.errors import InvalidInput
from gridgate.settings import load_client_settings

REDIS_SECTION = '[redis]\nurl = "unix:///site.sock"\nprefix = "site"\n'


@pytest.fixture
def load_from_content(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GRIDGATE_")]:
        monkeypatch.delenv(name)

    def load_from_content(content):
        (tmp_path / "gridgate.toml").write_bytes(content.encode(errors="surrogateescape"))
        return load_client_settings(tmp_path)

    return load_from_content


@pytest.mark.parametrize(
    ("text", "section", "message"),
    [
        ("[node]\ncoers = 2\n", "node", "coers"),
        ("[node]\ncores = 0  # on the Redis host\n", "node", "node.cores"),
        ('[node]\nname = "a\n', "node", "line"),
        ('[node]\nname = "\udcff"\n', "node", "UTF-8"),
        ("[node\ncores = 2\n", "node", "line"),
        ("[node]\ncores = 1\n[node]\ncores = 2\n", "node", "twice"),
        ("[monitorng]\ncount = 1\n", "monitoring", "monitorng"),
        ("[filter.x]\nenforce = true\n", "filter", "either"),
    ],
)
def test_an_error_affects_only_its_section(load_from_content, text, section, message):
    for content in (text + REDIS_SECTION, REDIS_SECTION + text):
        settings = load_from_content(content + "[web]\nport = 1\n")
        assert (settings.redis_url, settings.redis.prefix, settings.web.port) == ("unix:///site.sock", "site", 1)
        assert message in settings.error
        with pytest.raises(InvalidInput, match=message):
            getattr(settings, section)


@pytest.mark.parametrize("line", ["allow_volatile = ture", "alow_volatile = true", "allow_volatil = true"])
def test_an_error_in_allow_volatile_does_not_hide_the_cluster(load_from_content, line):
    assert load_from_content(REDIS_SECTION + line).redis_url == "unix:///site.sock"


@pytest.mark.parametrize(
    "content",
    [
        '[redis]\nulr = "redis://a"',
        '[redis]\nprefx = "a"',
        '[redis]\nurl = "redis://a',
        '[redis]\nurl = "a:6379"',
        '[redis]\nurl = "redis://\udcff"',
        '[redsi]\nprefx = "a"',
        '[broker]\naddress = "unix:///a"',
        '[redis\nprefix = "a"',
        'redis]\nprefix = "a"',
        'prefix = "a"',
        'redis.prefix = "a"\nredis.url = ',
        '[node]\nurl = "redis://a"',
        '[redis]\nprefix = "a"\n[redis]\nprefix = "b"',
    ],
)
def test_a_client_refuses_an_error_that_may_concern_the_cluster(load_from_content, content):
    settings = load_from_content(content)
    with pytest.raises(InvalidInput):
        Client(settings=settings)
    with pytest.raises(InvalidInput):
        Client("unix:///other.sock", settings=settings)
    assert not Client("http://127.0.0.1:1", settings=settings).embedded


def test_variables_apply_and_fail_by_section(load_from_content, monkeypatch):
    monkeypatch.setenv("GRIDGATE_NODE_CORES", "many")
    monkeypatch.setenv("GRIDGATE_REDIS_PREFIX", "other")
    settings = load_from_content(REDIS_SECTION)
    assert (settings.redis_url, settings.redis.prefix) == ("unix:///site.sock", "other")
    assert settings.section_errors.keys() == {"node"}


def test_an_unreadable_file_selects_no_cluster(tmp_path):
    (tmp_path / "gridgate.toml").mkdir()
    with pytest.raises(InvalidInput, match="Cannot read"):
        Client(settings=load_client_settings(tmp_path))

import os
import re
import tomllib
from importlib import resources

import pytest
from msgspec.structs import fields, replace

from gridgate.errors import InvalidInput
from gridgate.settings import Settings, load_settings


@pytest.fixture
def load_from_content(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GRIDGATE_")]:
        monkeypatch.delenv(name)

    def load_from_content(content, **env):
        (tmp_path / "gridgate.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        for name, value in env.items():
            monkeypatch.setenv(f"GRIDGATE_{name}", value)
        return load_settings(tmp_path)

    return load_from_content


def read_uncommented_default_file():
    content = (resources.files("gridgate.config") / "gridgate.toml").read_text()
    return re.sub(r"(?m)^# (\w+ = )", r"\1", content)


def test_default_file_values_equal_the_defaults(load_from_content, tmp_path):
    assert load_from_content(read_uncommented_default_file()) == Settings(home=tmp_path)


def test_default_file_lists_every_setting_with_a_constant_default():
    sections = [section for section in fields(Settings) if section.name not in ("home", "filter")]
    all_keys = {f"{section.name}.{field.name}" for section in sections for field in fields(section.type)}
    tables = tomllib.loads(read_uncommented_default_file())
    listed_keys = {f"{name}.{key}" for name, table in tables.items() for key in table}
    # The node's defaults depend on the host, and access.templates is a table of tables.
    assert all_keys - listed_keys == {"node.name", "node.cores", "node.memory", "access.templates"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_accepts_bom_crlf_and_any_letter_case(load_from_content, encoding):
    settings = load_from_content(
        '[Scheduler]\r\nMode = "Balanced"\r\ndefault-hold-duration = "1h30m"\r\n'.encode(encoding)
    )
    assert (settings.scheduler.mode, settings.scheduler.default_hold_duration) == ("balanced", 5400)


def test_the_environment_overrides_one_key(load_from_content):
    node = load_from_content(
        "[node]\ncores = 3\ngpus = 1", NODE_CORES="8", NODE_GROUPS="a, b", NODE_SHARED_ACCOUNT="true", URL="x"
    ).node
    assert node == replace(node, cores=8, gpus=1, groups=["a", "b"], shared_account=True)


@pytest.mark.parametrize(
    ("content", "env", "message"),
    [
        ("[node]\ncore = 1", {}, "no setting 'node.core'. Did you mean cores?"),
        ("[node]\ncores = 0", {}, "node.cores is invalid"),
        ("[node]\n\ncores = ", {}, "gridgate.toml is not valid TOML"),
        ("node = 1", {}, "node must be a table"),
        (b"\n# caf\xe9\n", {}, "line 2: this is not UTF-8"),
        (b"\xef\xbb\xbf\n#\xe9\n", {}, "line 2: this is not UTF-8"),
        ('[scheduler]\nmode = "fast"', {}, "Choose from queued, balanced"),
        ("[scheduler]\ndefault_hold_duration = 59", {}, "default_hold_duration is invalid"),
        ('[filter.f]\npython = "a:B"\nprogram = ["x"]', {}, "either `program` or `python`"),
        ('[filter.f]\npyton = "a:B"', {}, "'filter.f.pyton'. Did you mean python?"),
        ("", {"MONITORING_INTERVAL": "soon"}, "GRIDGATE_MONITORING_INTERVAL: monitoring.interval is invalid"),
        ("", {"NODE_CORS": "1"}, "GRIDGATE_NODE_CORS: there is no setting"),
        ('[redis]\nurl = "host:6379"', {}, "redis.url must begin with"),
    ],
)
def test_errors_name_the_cause(load_from_content, content, env, message):
    with pytest.raises(InvalidInput, match=re.escape(message)):
        load_from_content(content, **env)


@pytest.mark.parametrize("directory_name", ["x" * 150, "my home?"])
def test_redis_socket_path_is_short_and_url_safe_for_any_home(tmp_path, directory_name):
    assert re.fullmatch(r"[\w/.-]{1,100}", str(Settings(home=tmp_path / directory_name).redis_socket))

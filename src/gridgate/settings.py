"""The settings and their defaults: `gridgate.toml` in the home directory, overridden by `GRIDGATE_<SECTION>_<KEY>`.

The encoded form of `ChainSettings`, `FilterSettings` and `AccessSettings` is stored in run/policy.json, and is part of
the policy's digest.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal
lazy import hashlib

from msgspec import Meta, Struct, field

from gridgate.errors import InvalidInput
from gridgate.files import write_file_atomically
from gridgate.host_resources import count_usable_cores, get_usable_memory_mb
from gridgate.model.job_constants import HIGHEST_PRIORITY, NORMAL_PRIORITY
from gridgate.model.states import SubjobState
from gridgate.settings_file import read_sections, read_settings_file
lazy from gridgate.settings_salvage import salvage_sections

_DAY_SECONDS = 86400
_FILE_NAME = "gridgate.toml"
_COPY_PATH = "run/last-valid.toml"

SUPERVISED_VARIABLE = "GRIDGATE_SUPERVISED"
"""Set in the environment of the embedded cluster's roles."""

Seconds = Annotated[float, Meta(gt=0, le=10 * 365 * _DAY_SECONDS, description="duration")]
"""A number, or text such as `15m`."""
Port = Annotated[int, Meta(ge=1, le=65535)]
Count = Annotated[int, Meta(ge=0)]
RerunPolicy = Literal["proven", "never", "always"]


class Section(Struct, forbid_unknown_fields=True):
    pass


class RedisSettings(Section):
    url: str = ""
    prefix: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]+$")] = "gridgate"
    allow_volatile: bool = False


class NodeSettings(Section):
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")] = field(
        default_factory=lambda: os.uname().nodename
    )
    cores: Annotated[int, Meta(ge=1, le=65536)] = field(default_factory=count_usable_cores)
    sockets: Annotated[int, Meta(ge=1)] = 1
    gpus: Count = 0
    memory: Count = field(default_factory=get_usable_memory_mb)
    groups: list[str] = []
    shared_account: bool = False
    cancel_grace: Seconds = 5


class SchedulerSettings(Section):
    mode: Literal["queued", "balanced"] = "queued"
    order: Literal["submitted", "small-first"] = "submitted"
    backfill: bool = True
    default_hold_duration: Annotated[float, Meta(ge=60, le=7 * _DAY_SECONDS, description="duration")] = 900
    reevaluate_interval: Seconds = 5


class ChainSettings(Section):
    submission: list[str] = []
    activation: list[str] = []
    submission_timeout: Seconds = 15
    activation_timeout: Seconds = 15


class FilterSettings(Section):
    program: list[str] = []
    revert: list[str] = []
    release: list[str] = []
    python: str = ""
    options: dict[str, Any] = {}
    enforce: bool = True


class AccessList(Section):
    """An access list. If both fields are empty, every user is allowed."""

    users: list[str] = []
    groups: list[str] = []


class AccessSettings(AccessList):
    max_priority: Annotated[int, Meta(ge=0, le=HIGHEST_PRIORITY)] = NORMAL_PRIORITY
    """Does not apply to administrators."""
    templates: dict[str, AccessList] = {}


class MonitoringSettings(Section):
    count: Count = 720
    interval: Seconds = 5
    forced_rerun: RerunPolicy = "proven"
    node_failure_rerun: RerunPolicy = "proven"
    node_timeout: Seconds = 90
    give_up_after: Seconds = 1800


class RerunSettings(Section):
    states: list[SubjobState] = field(
        default_factory=lambda: [SubjobState.ERROR, SubjobState.CANCEL, SubjobState.NOEXEC, SubjobState.UNKNOWN]
    )


class RetentionSettings(Section):
    ended_jobs: Seconds = 30 * _DAY_SECONDS
    subjob_output: Count = 1 << 20
    """The bytes of each stream that are stored in Redis. The rest stays on the node."""
    job_output: Count = 16 << 20


class WebSettings(Section):
    address: str = "127.0.0.1"
    port: Port = 8470
    certificate: str = ""
    """With `key`, the PEM files for HTTPS."""
    key: str = ""


class FlowerSettings(Section):
    address: str = "127.0.0.1"
    port: Port = 5555


class Settings(Struct, kw_only=True):
    home: Path
    redis: RedisSettings = field(default_factory=RedisSettings)
    node: NodeSettings = field(default_factory=NodeSettings)
    scheduler: SchedulerSettings = field(default_factory=SchedulerSettings)
    filters: ChainSettings = field(default_factory=ChainSettings)
    filter: dict[str, FilterSettings] = {}
    access: AccessSettings = field(default_factory=AccessSettings)
    monitoring: MonitoringSettings = field(default_factory=MonitoringSettings)
    rerun: RerunSettings = field(default_factory=RerunSettings)
    retention: RetentionSettings = field(default_factory=RetentionSettings)
    web: WebSettings = field(default_factory=WebSettings)
    flower: FlowerSettings = field(default_factory=FlowerSettings)

    @property
    def embedded(self) -> bool:
        return not self.redis.url

    @property
    def redis_url(self) -> str:
        """The server's URL, in redis-py's format."""
        return self.redis.url or f"unix://{self.redis_socket}"

    @property
    def redis_socket(self) -> Path:
        """The embedded server's socket: in the home directory, unless that path is too long or not URL-safe."""
        path = self.home / "run" / "redis.sock"
        if re.fullmatch(r"[A-Za-z0-9/_.-]{1,100}", str(path)):
            return path

        directory = Path(f"/tmp/gridgate-{os.geteuid()}")
        directory.mkdir(mode=0o700, exist_ok=True)
        status = directory.lstat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise InvalidInput(
                f"{directory} is not private to you, so it cannot hold Redis's socket. Use a shorter GRIDGATE_HOME."
            )
        return directory / f"{hashlib.sha256(os.fsencode(self.home)).hexdigest()[:24]}.sock"

    @property
    def spool(self) -> Path:
        return self.home / "spool" / self.node.name


class PartialSettings(Settings, kw_only=True):
    """Settings that contain an error. Reading a section that it may concern raises InvalidInput."""

    error: str
    section_errors: dict[str, str]

    def __getattribute__(self, name: str) -> Any:
        if message := object.__getattribute__(self, "section_errors").get(name):
            raise InvalidInput(message)
        return object.__getattribute__(self, name)


def _check_redis_section(settings: Settings, _path: Path) -> None:
    if settings.redis.url and not settings.redis.url.startswith(("redis://", "rediss://", "unix://")):
        raise InvalidInput("redis.url must begin with redis://, rediss:// or unix://.")


def _check_filter_section(settings: Settings, path: Path) -> None:
    for name, section in settings.filter.items():
        location = f"{path}: [filter.{name}]"
        if not re.fullmatch(r"[\w.-]+", name):
            raise InvalidInput(f"{location} needs a name of letters, digits and _ . -")
        if bool(section.program) == bool(section.python):
            raise InvalidInput(f"{location} needs either `program` or `python`.")
        if (section.program and section.options) or (section.python and (section.revert or section.release)):
            raise InvalidInput(f"{location}: `options` go with `python`; `revert` and `release` go with `program`.")


_SECTION_CHECKS = frozendict(redis=_check_redis_section, filter=_check_filter_section)


def _resolve_home(home: Path | None) -> Path:
    data_directory = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share")
    configured_home = home or os.environ.get("GRIDGATE_HOME") or data_directory / "gridgate"
    return Path(os.path.abspath(os.path.expanduser(configured_home)))


def _load_file(home: Path, path: Path) -> Settings:
    settings = Settings(home=home, **read_sections(Settings, path))
    for check_section in _SECTION_CHECKS.values():
        check_section(settings, path)
    return settings


def load_settings(home: Path | None = None) -> Settings:
    """Load the settings of `home`, which defaults to $GRIDGATE_HOME, then $XDG_DATA_HOME/gridgate."""
    home = _resolve_home(home)
    return _load_file(home, home / _FILE_NAME)


def load_client_settings(home: Path | None = None) -> Settings:
    """Like `load_settings`, but return PartialSettings in place of raising an error."""
    home = _resolve_home(home)
    try:
        return load_settings(home)
    except InvalidInput as error:
        sections, section_errors = salvage_sections(Settings, home / _FILE_NAME, str(error))
        settings = PartialSettings(home=home, error=str(error), section_errors=section_errors, **sections)
    for name, check_section in _SECTION_CHECKS.items():
        try:
            check_section(settings, home / _FILE_NAME)
        except InvalidInput as error:
            section_errors[name] = str(error)
    return settings


def save_valid_settings(home: Path) -> None:
    """Copy the settings file for `load_last_valid_settings`, or raise InvalidInput if it is invalid."""
    content = read_settings_file(home / _FILE_NAME)
    load_settings(home)
    write_file_atomically(home / _COPY_PATH, content)


def load_last_valid_settings() -> Settings:
    """Like `load_client_settings`, but after an error prefer the file as it was at the last `up` or `reload`."""
    settings = load_client_settings()
    if isinstance(settings, PartialSettings) and (settings.home / _COPY_PATH).exists():
        with suppress(InvalidInput):
            return _load_file(settings.home, settings.home / _COPY_PATH)
    return settings


def load_role_settings() -> Settings:
    """Load the settings of a role. An error in the file does not keep the embedded cluster from restarting one."""
    return load_last_valid_settings() if SUPERVISED_VARIABLE in os.environ else load_settings()

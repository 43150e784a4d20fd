"""Spawns a command in a new session, with the credentials of the job's owner. See also launcher.py."""

import errno
import os
import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from gridgate.files import close_descriptor
from gridgate.shim.accounts import Account
from gridgate.shim.job_paths import check_executable_path, enter_directory, redirect_streams
from gridgate.shim.mounts import MountTable
from gridgate.shim.protocol import Assignment, Launch

NOT_LAUNCHED_EXIT_CODE = 127
_ENV_PROGRAM = "/usr/bin/env"
_NODE_ERRNOS = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class LaunchError(Exception):
    """The job's specification prevents the launch. An error of the node, such as lack of memory, is an OSError."""


def describe_launch_failure(error: Exception) -> str:
    return str(error) if isinstance(error, LaunchError) else f"unexpected {type(error).__name__}: {error}"


def write_launch_failure(stderr_descriptor: int, reason: str) -> None:
    os.write(stderr_descriptor, f"gridgate: cannot launch: {reason}\n".encode(errors="replace"))


def can_env_change_directory() -> bool:
    """Return whether env(1) has the option -C, as that of GNU coreutils does."""
    try:
        return not subprocess.call([_ENV_PROGRAM, "-C", "/", _ENV_PROGRAM], env={}, stderr=subprocess.DEVNULL)
    except OSError:
        return False


def _list_shell_paths(shell: str, search_path: str) -> tuple[str, ...]:
    if "/" in shell:
        return (shell,)
    directories = f"{search_path}:{os.defpath}".split(":")
    return tuple(f"{directory}/{shell}" for directory in directories if directory.startswith("/"))


class Spawner:
    """Spawns the launches of one assignment."""

    def __init__(self, assignment: Assignment, account: Account) -> None:
        self._assignment, self._account = assignment, account
        self._account_name, self._home_directory = os.fsdecode(account.name), os.fsdecode(account.home_directory)
        self._shell_paths = _list_shell_paths(assignment.shell, assignment.env.get("PATH", ""))
        self._shell = ""
        """The shell's path, found at the first launch."""
        self._local_workdir: str | None = None
        """The latest `workdir` that `may_block` has found to be local, along with the shell."""
        self.verified_paths: tuple[str, str] | None = None
        """The `workdir` and the shell's path with which a launch process has succeeded."""
        self._env = {
            "HOME": self._home_directory,
            "USER": self._account_name,
            "LOGNAME": self._account_name,
        } | assignment.env

    def may_block(self, launch: Launch, mounts: MountTable) -> bool:
        """Return whether the working directory, the shell or a redirection of `launch` may block indefinitely."""
        directory = self._get_directory(launch)
        if launch.workdir != self._local_workdir:
            mounts.refresh()
            shell_paths = self._shell_paths
            if "/" in self._assignment.shell:
                shell_paths = (os.path.join(directory, self._assignment.shell),)
            if mounts.may_search_block((f"{directory}/.",)) or mounts.may_search_block(shell_paths):
                return True
            self._local_workdir = launch.workdir
        paths = filter(None, (launch.stdin, launch.stdout, launch.stderr))
        return any(mounts.may_open_block(os.path.join(directory, path)) for path in paths)

    def spawn_command(self, launch: Launch, capture_descriptors: list[int], marker_env: dict[str, str]) -> int:
        """Return the command's pid. `capture_descriptors` are its three streams unless `launch` redirects them."""
        with self._prepare_launch(launch, capture_descriptors, block=False) as streams:
            return self._spawn_process([self._shell], launch, streams, marker_env)

    def spawn_through_env(
        self, launch: Launch, capture_descriptors: list[int], marker_env: dict[str, str]
    ) -> int | None:
        """Spawn env(1), which enters the directory and executes the shell. Return None if `launch` needs more."""
        workdir, shell = self.verified_paths or (None, "")
        # env would take a path with "=" for a variable.
        if launch.workdir != workdir or "=" in shell or launch.stdin or launch.stdout or launch.stderr:
            return None
        with self._convert_errors():
            self._set_capture_owner(capture_descriptors)
            program = [_ENV_PROGRAM, "-C", self._get_directory(launch), "--", shell]
            return self._spawn_process(program, launch, capture_descriptors, marker_env)

    def _spawn_process(self, program: list[str], launch: Launch, streams: list[int], marker_env: dict[str, str]) -> int:
        account = self._account
        process = subprocess.Popen(
            [*program, "-c", launch.command],
            env=self._env | launch.env | marker_env,
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            user=None if account.groups is None else account.uid,
            group=None if account.groups is None else account.gid,
            extra_groups=account.groups,
            start_new_session=True,
            # Each descriptor of the shim is close-on-exec. Builds without close_range would list /proc/self/fd in each
            # child, which costs a short command a tenth of its time.
            close_fds=False,
        )
        process.returncode = 0  # The shim's loop reaps the process, so Popen's finalizer must not.
        return process.pid

    def execute_command(
        self,
        launch: Launch,
        capture_descriptors: list[int],
        marker_env: dict[str, str],
        report_shell: Callable[[str], None],
    ) -> None:
        """Replace this process by the command. All of `capture_descriptors` must be above 2."""
        with self._prepare_launch(launch, capture_descriptors, block=True) as streams:
            report_shell(self._shell)
            for number, descriptor in enumerate(streams):
                os.dup2(descriptor, number)
            self._account.set_real_ids()
            for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
                signal.signal(signal_number, signal.SIG_DFL)
            os.execve(self._shell, [self._shell, "-c", launch.command], self._env | launch.env | marker_env)

    def _get_directory(self, launch: Launch) -> str:
        return launch.workdir if launch.workdir.startswith("/") else f"{self._home_directory}/{launch.workdir}"

    def _find_shell(self) -> str:
        for path in self._shell_paths:
            if "/" in self._assignment.shell or os.access(path, os.X_OK, effective_ids=True):
                return check_executable_path(path)
        raise LaunchError(f"the shell {self._assignment.shell!r} is not on the PATH")

    def _set_capture_owner(self, capture_descriptors: list[int]) -> None:
        """Let the command open /dev/stdout and /dev/stderr."""
        if self._account.groups is not None:
            for descriptor in capture_descriptors[1:]:
                os.fchown(descriptor, self._account.uid, self._account.gid)

    @contextmanager
    def _prepare_launch(self, launch: Launch, capture_descriptors: list[int], *, block: bool) -> Iterator[list[int]]:
        """Enter the working directory, and yield the command's streams."""
        streams = capture_descriptors.copy()
        opened_descriptors: list[int] = []
        try:
            with self._convert_errors():
                self._set_capture_owner(capture_descriptors)
                # Not Popen's `cwd`, which the child enters before it drops root's privileges.
                with nullcontext() if self._account.groups is None else self._account.set_effective_ids():
                    enter_directory(self._get_directory(launch))
                    self._shell = self._shell or self._find_shell()
                    redirect_streams(launch, streams, opened_descriptors, block=block)
                yield streams
        finally:
            os.chdir("/")
            for descriptor in opened_descriptors:
                close_descriptor(descriptor)

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        """Raise LaunchError for the errors that the job causes."""
        try:
            yield
        except OSError as error:
            if error.errno in _NODE_ERRNOS:
                raise
            subject = error.filename or f"account {self._account_name}"
            raise LaunchError(f"{subject}: {error.strerror}") from None
        except ValueError as error:
            raise LaunchError(error) from None

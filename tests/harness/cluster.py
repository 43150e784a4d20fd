"""A test cluster whose processes can be killed, paused and restarted individually."""

from contextlib import suppress
from functools import cached_property

import psutil
import redis

from gridgate import Client, Job, Task
from gridgate.errors import Unavailable
from gridgate.settings import load_settings
from tests.harness.home import GRIDGATE, Home
from tests.harness.process import Role
from tests.harness.waiting import wait_until


class Cluster(Home):
    """Redis, control workers, beat and nodes, each a process of `gridgate serve`.

    `nodes` maps node names to core counts. With `url`, the cluster uses that Redis instead of starting one.
    """

    def __init__(self, settings=None, files=None, *, nodes=None, controls=1, beat=True, env=None, url=None):
        super().__init__(settings, files, env)
        self._initial_roles = ({"node1": 4} if nodes is None else nodes, controls, beat)
        self.roles, self.controls, self.nodes = [], [], {}
        self.redis = self.beat = None
        self._has_own_redis = url is None
        self.url = url or f"unix://{self.home / 'run' / 'redis.sock'}"
        # With the URL set, no command starts an embedded cluster while a test has stopped Redis.
        self.env["GRIDGATE_REDIS_URL"] = self.url

    def __enter__(self):
        return self.start()

    def start(self):
        nodes, control_count, has_beat = self._initial_roles
        try:
            if self._has_own_redis:
                self.redis = self.serve("redis")
                self.wait_for_redis()
            for _ in range(control_count):
                self.add_control()
            self.beat = self.serve("beat") if has_beat else None
            for name, cores in nodes.items():
                self.add_node(name, cores, wait=False)
            self.wait_ready()
        except BaseException as error:
            error.add_note(self.read_logs())
            self.close()
            raise
        return self

    def serve(self, role, *args, name=None, env=None, prefix=()):
        """Start `role` and return its Role. `prefix` is a wrapper command, such as `ip netns exec NAME`."""
        name, env = name or role, self.env | (env or {})
        if role == "redis":
            del env["GRIDGATE_REDIS_URL"]
        argv = [*prefix, *GRIDGATE, "serve", role, *map(str, args)]
        self.roles.append(Role(name, argv, env, self.home / "logs" / f"{name}.log", self.root).start())
        return self.roles[-1]

    def add_control(self, env=None):
        self.controls.append(self.serve("control", name=f"control{len(self.controls) + 1}", env=env))
        return self.controls[-1]

    def add_node(self, name, cores=2, *, env=None, url=None, prefix=(), wait=True):
        """Start a node. `env` overrides settings, and `url` overrides the Redis URL, for example with a proxy's."""
        env = {"GRIDGATE_REDIS_URL": url or self.url, **(env or {})}
        args = ("--name", name, "--cores", cores)
        self.nodes[name] = self.serve("node", *args, name=f"node-{name}", env=env, prefix=prefix)
        if wait:
            self.wait_ready()
        return self.nodes[name]

    @property
    def control(self):
        return self.controls[0]

    @property
    def node(self):
        return next(iter(self.nodes.values()))

    def get_spool_path(self, node=None):
        return self.home / "spool" / (node or next(iter(self.nodes)))

    def find_shim(self, node=None):
        """Return the shim of `node` (default: the first node) as a `psutil.Process`, or None.

        Its parent is the reaper.
        """
        spool = self.get_spool_path(node)
        with suppress(FileNotFoundError, ValueError, psutil.Error):
            process = psutil.Process(int((spool / "keeper.lock").read_text()))
            if {"gridgate.shim", str(spool)} <= set(process.cmdline()):
                return process
        return None

    def find_reaper(self, node=None):
        """Return the reaper of `node`'s shim as a `psutil.Process`, or None if either is dead."""
        with suppress(psutil.Error):
            parent = (shim := self.find_shim(node)) and shim.parent()
            arguments = parent.cmdline() if parent else []
            if str(self.get_spool_path(node)) in arguments and any(each.endswith("reaper.py") for each in arguments):
                return parent
        return None

    @cached_property
    def client(self):
        return Client(self.url, settings=load_settings(self.home))

    @property
    def service(self):
        return self.client.service

    def submit(self, command, *, sweep=None, each=None, key=None, **job_fields):
        """Submit a job with one task, whose working directory is `self.work`, and return its handle."""
        task = Task(command, sweep=sweep, each=each, workdir=str(self.work))
        return self.client.submit(Job(tasks=[task], **job_fields), key)

    def wait_for_redis(self):
        def responds_to_ping():
            with suppress(redis.ConnectionError), redis.Redis.from_url(self.url, retry=None) as server:
                return server.ping()

        wait_until(responds_to_ping)

    def wait_ready(self):
        """Wait until the live control workers and nodes have registered. A killed one counts until it times out."""
        expected = [role for role in (*self.controls, *self.nodes.values()) if role.alive]

        def is_ready():
            for role in expected:
                assert role.alive, f"{role.name} has exited:\n{role.read_logs()}"
            with suppress(Unavailable):
                registered_nodes = {node.name for node in self.service.nodes() if node.state != "unreachable"}
                live_nodes = {name for name, role in self.nodes.items() if role.alive}
                live_control_count = sum(role.alive for role in self.controls)
                return self.service.status().control_workers >= live_control_count and live_nodes <= registered_nodes

        wait_until(is_ready, description="the cluster to be ready", interval=0.05)

    def close(self):
        # Home.close runs first, because it finds the roles' descendants only while the roles are alive.
        super().close()
        for role in self.roles:
            role.kill()

"""Real PostgreSQL and real Ray, inside the namespace that scripts/isolated.sh makes."""

import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import nearkin
from nearkin_server.cli.launch import COMMAND
from tests import support


def check_isolation():
    is_up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    assert is_up == {"lo"}, "run this through scripts/isolated.sh"
    assert os.environ["RAY_AUTH_MODE"] == "token"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class PostgresServer:
    def __init__(self, primary=None):
        """Given a primary, it is a standby that streams from that one."""
        self._folder, self.port = Path(tempfile.mkdtemp()), free_port()
        self._user = {"user": "nobody"} if os.geteuid() == 0 else {}  # it refuses to run as root
        if self._user:
            shutil.chown(self._folder, "nobody")
        self._programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
        if primary:
            source = f"host=127.0.0.1 port={primary.port} user=nearkin"
            self._run("pg_basebackup", "--no-sync", "-c", "fast", "-R", "-d", source)
        else:
            self._run("initdb", "--no-sync", "-U", "nearkin", "-A", "trust", "-E", "UTF8")
        self.start()

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k '' -N 200"
        self._run("pg_ctl", "start", "-l", self._folder / "log", "-o", options)

    def stop(self):
        self._run("pg_ctl", "stop", "-m", "immediate")

    def promote(self):
        self._run("pg_ctl", "promote")

    def close(self):
        self.stop()
        shutil.rmtree(self._folder)

    def new_database(self):
        import psycopg

        dsn, name = f"host=127.0.0.1 port={self.port} user=nearkin", "d" + uuid.uuid4().hex
        with psycopg.connect(dsn, dbname="postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{dsn} dbname={name}"

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", self._folder / "data", *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd="/", **self._user)


class Rig:
    """A Ray cluster of a head and `hosts` workers."""

    def __init__(self, dsn, store, hosts):
        self.dsn, self.store, self._hosts = dsn, str(store), hosts
        self.start_ray()

    def start_ray(self, tries=3):
        """Ray gives each host a fixed 30 s to start, which a busy machine can overrun."""
        from ray.cluster_utils import Cluster

        check_isolation()
        self.ray, earlier = Cluster(), set(psutil.Process().children(recursive=True))
        try:
            self._start_hosts()
        except Exception as error:  # Ray raises this very class.
            # The late host is unknown to `self.ray`, and must not join the next try.
            for process in set(psutil.Process().children(recursive=True)) - earlier:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.ray.shutdown()
            if tries == 1 or "timed out" not in str(error).lower():
                raise
            self.start_ray(tries - 1)

    def _start_hosts(self):
        quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
        quick |= {"health_check_failure_threshold": 3}
        head = self._host(0) | {"include_dashboard": False, "_system_config": quick}
        self.ray.add_node(**head)
        for _ in range(self._hosts):
            self.add_host()

    def add_host(self):
        self.ray.add_node(**self._host(1))

    def up(self, nodes, *flags):
        place = ["--ray", self.ray.address, "--dsn", self.dsn, "--store", self.store]
        self.command("cluster", "up", *place, "--nodes", nodes, "--port", 0, *flags)

    def down(self):
        self.command("cluster", "down", "--ray", self.ray.address)

    def members(self):
        from nearkin_server.cluster import control

        return control.status(self.dsn)

    def addresses(self):
        return [member.address for member in self.members()]

    def client(self, **options):
        return nearkin.Client(self.addresses(), **options)

    def lose_host(self, member):
        """Kill the Ray node under a member, and the member with it."""
        raylet = psutil.Process(member.pid).ppid()
        [host] = [
            h for h in self.ray.worker_nodes if h.all_processes["raylet"][0].process.pid == raylet
        ]
        os.kill(member.pid, signal.SIGKILL)
        self.ray.remove_node(host, allow_graceful=False)

    def wait_for_replacement(self, member):
        support.eventually(lambda: self.members()[member.number].pid != member.pid)
        return self.members()[member.number]

    def lose_ray(self):
        ours = psutil.Process().children(recursive=True)
        pids = {member.pid for member in self.members()}
        for process in ours:
            if process.pid in pids:
                process.kill()
        self.ray.shutdown()

    @staticmethod
    def command(*arguments):
        command = [*COMMAND, *map(str, arguments), "--json"]
        return json.loads(subprocess.check_output(command, timeout=300))

    @staticmethod
    def _host(cpus):
        return {
            "num_cpus": cpus,
            "num_gpus": 0,
            "resources": {"TPU": 0},
            "object_store_memory": 10**8,
        }


@contextmanager
def running(postgres, store, hosts):
    rig = Rig(postgres.new_database(), store, hosts)
    try:
        yield rig
    finally:
        rig.lose_ray()


class Sharded:
    """A client whose collections get 3 shards and 2 replicas."""

    def __init__(self, client):
        self._client = client

    def create_collection(self, *arguments, **settings):
        return self._client.create_collection(*arguments, **{"shards": 3, "replicas": 2} | settings)

    def __getattr__(self, name):
        return getattr(self._client, name)

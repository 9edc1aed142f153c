"""Monitoring, and running out of memory or disk."""

import json
import re
import resource
from http.client import HTTPConnection

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import nearkin
from nearkin import ResourceExhausted
from nearkin_server.cli.launch import ServerProcess
from nearkin_server.memory import system_limit
from nearkin_server.service.monitoring import Monitor
from tests import support


def fetch(port, path):
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("GET", path)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def test_metrics_probes_and_the_log(tmp_path):
    flags = ["--metrics-port", "0", "--log-format", "json", "--slow-seconds", "0"]
    with ServerProcess(tmp_path, *flags) as server, nearkin.Client(server.address) as db:
        port, shop = json.loads(server.lines[0])["metrics_port"], db.create_collection('a"b', 1)
        shop.add([[1], [2]])
        shop.search([1])
        with pytest.raises(nearkin.InvalidArgument):
            shop.search([1, 2])
        samples = {
            (sample.name, *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(fetch(port, "/metrics")[1])
            for sample in family.samples
        }
        assert [fetch(port, path)[0] for path in ("/livez", "/readyz", "/")] == [200, 200, 404]
    assert samples["nearkin_calls_total", "INVALID_ARGUMENT", "Search"] == 1
    assert samples["nearkin_call_seconds_count", "Search"] == 2
    assert samples["nearkin_batch_calls_count",] == 1
    assert samples["nearkin_collection_rows", 'a"b'] == 2
    assert samples["nearkin_collection_measured_recall", 'a"b'] == 1
    last = json.loads(server.lines[-1])
    assert (last["message"], last["method"], last["collection"]) == ("slow call", "Search", 'a"b')


def test_a_server_that_is_starting_is_alive_but_not_ready():
    with Monitor().serving("127.0.0.1", 0) as port:
        assert [fetch(port, path)[0] for path in ("/livez", "/readyz")] == [200, 503]


def test_over_the_memory_budget_writes_stop_and_reads_go_on(tmp_path):
    with nearkin.open(tmp_path) as db:
        db.create_collection("shop", 1).add([[1], [2]])
    with (
        ServerProcess(tmp_path, "--memory", "1MiB") as server,
        nearkin.Client(server.address) as db,
    ):
        shop = db.collection("shop")
        with pytest.raises(ResourceExhausted, match="memory budget"):
            shop.add([3])
        assert (shop.delete([0]), shop.search([1]).ids.tolist()) == (1, [[1]])


def test_the_budget_comes_from_the_tightest_cgroup(tmp_path):
    for name, text in {
        "proc/self/cgroup": "0::/pod/app\n",
        "sys/fs/cgroup/pod/memory.max": "123456789\n",
        "sys/fs/cgroup/pod/app/memory.max": "max\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert system_limit(tmp_path) == 123456789


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_write_that_the_disk_refuses_fails_alone(tmp_path):
    block, unlimited = np.ones((2000, 256), np.float32), resource.RLIM_INFINITY
    server = ServerProcess(tmp_path)
    with server, nearkin.Client(server.address) as db:
        shop = db.create_collection("shop", 256, index="flat")
        shop.add(block)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1000, unlimited))
        with pytest.raises(ResourceExhausted, match="disk full"):
            shop.add(block)
        assert re.search("too large|disk", support.eventually(lambda: shop.info().background_error))
        assert (shop.count(), shop.search(block[0]).ids[0, 0]) == (2000, 0)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
        assert shop.add(block)[0] == 2000
        support.eventually(lambda: not shop.info().background_error)
        server.stop(kill=True)
    with nearkin.open(tmp_path) as db:
        assert db.collection("shop").count() == 4000

"""The method table, the keys of batches, and the cores that the pools are sized for."""

import math

import pytest
from google.protobuf.descriptor_pb2 import MethodOptions

from nearkin.core.rpc import SERVICE
from nearkin_server import cgroups
from nearkin_server.service.batching import Call, batch_key
from nearkin_server.service.methods import METHODS


def test_the_method_table_agrees_with_the_contract():
    writes = {
        method.name: method.GetOptions().idempotency_level != MethodOptions.NO_SIDE_EFFECTS
        for method in SERVICE.methods
        if not method.server_streaming
    }
    assert {name: method.writes for name, method in METHODS.items()} == writes
    assert not any(method.writes and method.shape for method in METHODS.values())


def key_of(method="Search", queries=(), **fields):
    queries = {"packed": bytes(8), "rows": 1, "dim": 2} | dict(queries)
    request = METHODS[method].request(**{"collection": "shop", "queries": queries} | fields)
    call = Call(METHODS[method], request.SerializeToString(), None)
    call.parse()
    return batch_key(call)


def test_calls_share_a_key_only_if_they_differ_in_nothing_but_their_queries():
    assert key_of(k=3) == key_of(k=3, queries={"packed": b"\1" * 16, "rows": 2})
    variants = [
        {},
        {"method": "Classify"},
        {"collection": "other"},
        {"k": 0},
        {"k": 1},
        {"exact": True},
        {"fields": ["a"]},
        {"fields": ["a", "b"]},
        {"queries": {"rows": 2, "dim": 1}},
        {"queries": {"packed": bytes(16), "dtype": "DTYPE_FLOAT64"}},
        {"queries": {"feature_names": ["x", "y"]}},
        {"queries": {"feature_names": ["y", "x"]}},
    ]
    keys = [key_of(**variant) for variant in variants * 2]
    assert len(set(keys)) == len(variants)


@pytest.mark.parametrize(
    "fields",
    [
        {"exclude": {"ids": {"ints": [1]}}},
        {"queries": {"packed": b"", "rows": 0}},
        {"exclude": {"counts": [0]}},
        {"method": "Within"},
    ],
)
def test_calls_that_cannot_be_joined_share_no_key(fields):
    assert key_of(**fields) != key_of(**fields)


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/system.slice/a.service", {"system.slice/a.service/cpu.max": "150000 100000"}, 1.5),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 0.5),
        ("0::/a", {"b/cpu.max": "50000 100000"}, math.inf),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "30", "cpu/a/cpu.cfs_period_us": "10"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "10"}, math.inf),
    ],
)
def test_the_cpu_quota_is_that_of_the_tightest_cgroup(tmp_path, membership, files, quota):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroups.cpu_quota(tmp_path) == quota

"""Jobs, as two servers that share a database see them."""

import threading

import pytest

from nearkin import AlreadyExists, FailedPrecondition, InvalidArgument
from nearkin_server.collection import jobs
from nearkin_server.storage import requests
from nearkin_server.storage.requests import Request


@pytest.fixture
def servers(database, monkeypatch):
    monkeypatch.setattr(jobs, "_BEAT_SECONDS", 0.01)
    database.create_tables(requests.TABLES)
    return jobs.Jobs(database), jobs.Jobs(database)


def until(server, id, key, value):
    return any(server.wait(id, 0.01).get(key) == value for _ in range(3000))


def test_another_server_follows_a_job_and_does_not_repeat_it(servers):
    (first, second), may_end, runs = servers, threading.Event(), []

    def work(progress):
        runs.append(progress("Half", 0.5))
        may_end.wait(30)
        return {"answer": 42}

    first.start(Request("a", "same"), work)
    second.start(Request("a", "same"), work)
    with pytest.raises(InvalidArgument, match="different request"):
        second.start(Request("a", "other"), work)
    assert until(second, "a", "stage", "Half") and second.is_running("a")
    may_end.set()
    assert until(second, "a", "result", {"answer": 42})
    assert len(runs) == 1 and not second.is_running("a")
    first.close()


def test_an_error_reaches_the_other_server(servers):
    def work(progress):
        raise AlreadyExists("it is taken")

    servers[0].start(Request("a", ""), work)
    with pytest.raises(AlreadyExists, match="it is taken"):
        until(servers[1], "a", "result", True)
    servers[0].close()


def test_a_job_that_has_gone_silent_has_died(servers, database, monkeypatch):
    with database.transaction("jobs") as execute:
        requests.record(execute, "jobs", [requests.Reply(Request("a", ""), {"stage": "Half"})])
    assert servers[1].is_running("a")
    monkeypatch.setattr(jobs, "_SILENT_SECONDS", -1)
    assert not servers[1].is_running("a")
    with pytest.raises(FailedPrecondition, match="stopped"):
        servers[1].wait("a", 0)

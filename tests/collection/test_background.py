import threading
from contextlib import closing

from nearkin.core import limits
from nearkin_server.lazy import cached_property
from nearkin_server.memory import MemoryBudget
from nearkin_server.shard.optimizer import active_set, policy
from nearkin_server.shard.optimizer.optimizer import Optimizer
from nearkin_server.shard.optimizer.scheduler import Scheduler
from tests import support


class Faulty:
    """Fails the first times that it is asked for a check."""

    def __init__(self):
        self.asked, self.checked = 0, threading.Event()
        self.next_merge = self.next_autotune = lambda: None
        self.run, self.is_idle = lambda job: job(), lambda: False

    def next_check(self):
        self.asked += 1
        if self.asked <= 3:
            raise RuntimeError("no luck")
        return None if self.checked.is_set() else self.checked.set


def test_a_failure_to_choose_a_job_is_logged_once_and_ends_no_thread(caplog):
    with closing(Scheduler(MemoryBudget())) as background:
        background.add(client := Faulty())
        support.eventually(client.checked.is_set)
    assert caplog.text.count("RuntimeError: no luck") == 1


def test_each_poll_asks_few_idle_members_and_each_gets_its_turn(monkeypatch):
    monkeypatch.setattr(active_set, "POLL_SECONDS", 0)
    asked, busy = [], {7}
    members = active_set.ActiveSet(lambda member: asked.append(member) or member not in busy)
    for member in range(limits.COLLECTIONS):
        members.add(member)
    assert members.active() == [7]
    busy = {7, 50, 999}
    for _ in range(10):
        asked.clear()
        active = members.active()
        assert len(asked) <= 100 + len(busy)
    assert set(active) == busy
    members.remove(50)
    members.activate(50)
    busy = {50, 600, 999}
    members.activate(600)
    assert set(members.active()) == {600, 999}


def test_an_idle_collection_is_asked_for_no_jobs_until_it_is_written_to(local, monkeypatch):
    monkeypatch.setattr(policy, "LOAD_PAUSE", 0)
    shop, verdicts, asked = local.create_collection("shop", 2), [], []
    is_idle, next_check = Optimizer.is_idle, Optimizer.next_check

    def judge(self):
        verdict = is_idle(self)
        if self._name == "quiet":
            verdicts.append(verdict)
        return verdict

    def ask(self):
        asked.append(self._name)
        return next_check(self)

    monkeypatch.setattr(Optimizer, "is_idle", judge)
    monkeypatch.setattr(Optimizer, "next_check", ask)
    quiet = local.create_collection("quiet", 2)
    support.eventually(lambda: verdicts.count(True) >= 2)
    asked.clear()
    shop.add([[1, 2]])
    support.eventually(lambda: asked.count("shop") >= 2)
    assert "quiet" not in asked
    quiet.add([[1, 2]])
    support.eventually(lambda: "quiet" in asked)


def test_computing_a_cached_property_blocks_no_other_instance():
    together = threading.Barrier(2)

    class Slow:
        @cached_property
        def value(self):
            return together.wait(10)

    first, second = Slow(), Slow()
    thread = threading.Thread(target=lambda: first.value)
    thread.start()
    value = second.value
    thread.join()
    assert {first.value, second.value} == {0, 1}
    assert second.value == value

import threading
from contextlib import closing

from nearkin_server.lazy import cached_property
from nearkin_server.memory import MemoryBudget
from nearkin_server.shard.optimizer.scheduler import Scheduler
from tests import support


class Faulty:
    """Fails the first times that it is asked for a check."""

    def __init__(self):
        self.asked, self.checked = 0, threading.Event()
        self.next_merge = self.next_autotune = lambda: None
        self.run = lambda job: job()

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

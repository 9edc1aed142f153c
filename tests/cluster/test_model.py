"""The model, on shards."""

from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

from tests.model import SETTINGS, Model


def test_a_cluster_agrees_with_a_plain_model(db):
    class OnShards(Model):
        def __init__(self):
            super().__init__()
            self.db, self.name = db, None

        def teardown(self):
            if self.name:
                db.drop_collection(self.name)

    run_state_machine_as_test(OnShards, settings=settings(SETTINGS, max_examples=6))

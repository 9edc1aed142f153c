"""The model, on one directory that is reopened as it goes, cleanly and as a kill leaves it."""

import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import rule, run_state_machine_as_test

import nearkin
from nearkin_server.shard import apply
from tests.model import SETTINGS, Model


class Reopening(Model):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.directory = self.root / "0"
        self.db = nearkin.open(self.directory)

    def teardown(self):
        self.db.close()
        shutil.rmtree(self.root)

    @rule(cleanly=st.booleans())
    def reopen(self, cleanly):
        if not cleanly:  # A copy that is taken while the engine is open has a log to replay.
            [collection] = self.db._transport.engine.resolve(self.name)
            self.shop.wait_until_indexed()
            copy = self.root / str(int(self.directory.name) + 1)
            with collection.shard.manifest_lock, collection.log.database.transaction():
                self.directory = shutil.copytree(self.directory, copy)
        self.db.close()
        self.db = nearkin.open(self.directory)


@pytest.mark.parametrize("tail_rows", [4, 1024])
def test_the_engine_agrees_with_a_plain_model(monkeypatch, tail_rows):
    monkeypatch.setattr(apply, "TAIL_ROWS", tail_rows)
    run_state_machine_as_test(Reopening, settings=settings(SETTINGS, max_examples=12))

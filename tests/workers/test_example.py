"""The example of a web app runs, under gunicorn."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.transport.test_operations import fetch

FOLDER = Path(__file__).parents[2] / "examples/web"


@contextmanager
def running(*arguments, **options):
    with subprocess.Popen([sys.executable, *map(str, arguments)], cwd=FOLDER, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def test_gunicorn_workers_recommend_while_another_process_swaps_models(tmp_path):
    env = os.environ | {"WINES": str(tmp_path / "wines"), "HOME": str(tmp_path)}
    with (
        socket.create_server(("127.0.0.1", 0)) as listening,
        running("train.py", env["WINES"], 0.05, stdout=subprocess.PIPE, text=True) as trainer,
        ThreadPoolExecutor(4) as callers,
    ):
        port, descriptor = listening.getsockname()[1], listening.fileno()
        command = ["-m", "gunicorn", "--workers=2", "--preload", f"--bind=fd://{descriptor}"]
        assert trainer.stdout.readline()
        with running(*command, "app:application", env=env, pass_fds=[descriptor]):
            workers, models = set(), set()
            for swapped_in in trainer.stdout:
                for status, body in callers.map(fetch, [port] * 4, ["/?liked=0&liked=73"] * 4):
                    assert status == 200, body
                    answer = json.loads(body)
                    [model] = {wine["model"] for wine in answer["wines"]}
                    assert len(answer["wines"]) == 4
                    assert model >= swapped_in.strip()
                    workers.add(answer["worker"])
                    models.add(model)
                if len(workers) == 2 and len(models) >= 5:
                    break
            else:
                raise AssertionError("the trainer has ended")
            assert fetch(port, "/?liked=many")[0] == 400

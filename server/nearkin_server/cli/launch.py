"""A `nearkin serve` process on a free loopback port, for the demo, the tests and the benchmarks."""

import re
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from nearkin.errors import Unavailable

COMMAND = (sys.executable, "-P", "-m", "nearkin_server.cli.main")


class ServerProcess:
    """A server that is ready once this is made, and is stopped at the end of a `with` block.

    A thread of its own collects what the server logs.
    """

    def __init__(
        self,
        data: Path,
        *flags: str,
        port: int = 0,
        command: Sequence[str] = COMMAND,
        env: Mapping[str, str] | None = None,
    ) -> None:
        arguments = [*command, "serve", "--data", str(data), "--port", str(port)]
        arguments += ["--workers", "1", *flags]  # Of two equal flags, the later one counts.
        self.process = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env=env)
        #: What it has logged.
        self.lines: list[str] = []
        assert self.process.stderr
        for line in self.process.stderr:
            self.lines.append(line)
            if ready := re.search(r"ready on ([^\s\"]+):(\d+)", line):
                self.address, self.port = f"{ready[1]}:{ready[2]}", int(ready[2])
                url = re.search(r"https?://[^\s\"]+", line)
                #: Its HTTP address, if the flags have `--http-port`.
                self.url = url[0] if url else ""
                break
        else:
            self.process.communicate()
            raise Unavailable(f"the server did not start: {''.join(self.lines).strip()}")
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def stop(self, kill: bool = False) -> int:
        """End the process, and return its exit status."""
        self.process.send_signal(signal.SIGKILL if kill else signal.SIGTERM)
        status = self.process.wait()
        self._reader.join()
        return status

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _read(self) -> None:
        assert self.process.stderr
        with self.process.stderr as log:
            for line in log:
                self.lines.append(line)

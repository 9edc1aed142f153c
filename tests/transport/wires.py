"""HTTP written by hand and read by the standard library, and an nginx to put in between."""

import http.client
import json
import shutil
import socket
import subprocess
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import urlsplit

from nearkin.core.rpc import path
from tests import support

NGINX = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port} {protocol};
        location / {{ {directive}; }}
    }}
}}
"""


@contextmanager
def nginx(directory, directive, protocol=""):
    """The address of an nginx that has one directive, and otherwise its defaults."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = NGINX.format(port=port, protocol=protocol, directive=directive)
    (directory / "nginx.conf").write_text(settings)
    program = shutil.which("nginx") or "/usr/sbin/nginx"
    arguments = ["-p", directory, "-c", "nginx.conf", "-e", directory / "error.log"]
    with subprocess.Popen([program, *arguments]) as process:
        try:
            support.eventually((directory / "nginx.pid").exists, 10)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


class Answer(NamedTuple):
    status: int
    headers: dict
    body: bytes


def request(method, body=b"{}", verb="POST", **headers):
    """The bytes of a request. A header that is None is left out."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    usual = {"host": "localhost", "content_type": "application/json", "content_length": len(body)}
    lines = [f"{verb} {path(method)} HTTP/1.1"]
    for name, value in (usual | headers).items():
        if value is not None:
            lines.append(f"{name.replace('_', '-')}: {value}")
    return "\r\n".join([*lines, "", ""]).encode() + body


def post(url, method, **parts):
    with Caller(url) as caller:
        caller.send(request(method, **parts))
        return caller.answer()


class Caller:
    """One connection."""

    def __init__(self, url):
        parts = urlsplit(url)
        self.socket = socket.create_connection((parts.hostname, parts.port), timeout=30)
        self.send = self.socket.sendall

    def makefile(self, mode):
        """What `HTTPResponse` reads. A buffer would take the start of the next answer too."""
        return self.socket.makefile(mode, buffering=0)

    def answer(self):
        with http.client.HTTPResponse(self) as response:
            response.begin()
            headers = {name.lower(): value for name, value in response.getheaders()}
            if response.chunked:
                response.fp = self.socket.makefile("rb")
            return Answer(
                response.status, headers, b"".join(iter(lambda: response.read(65536), b""))
            )

    def bytes_until_dropped(self):
        total = 0
        try:
            while data := self.socket.recv(1 << 20):
                total += len(data)
        except ConnectionResetError:
            pass
        return total

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

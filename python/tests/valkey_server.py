"""A real Valkey server."""

import os
import socket
import subprocess
from contextlib import contextmanager

from minio_server import free_port
from processes import eventually

PASSWORD = "dummy-hush"


@contextmanager
def valkey(home):
    """The host and port of a server that wants the password, and its process."""
    program, log = os.environ.get("TAILCUT_TEST_VALKEY", "valkey-server"), home / "valkey.log"
    port = free_port()
    options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--requirepass", PASSWORD]
    with log.open("w") as output, subprocess.Popen([program, *options], stdout=output) as server:
        try:
            eventually(lambda: "Ready to accept connections" in log.read_text())
            yield f"127.0.0.1:{port}", server
        finally:
            server.kill()


def values_in(group):
    host, port = group.split(":")
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(f"AUTH {PASSWORD}\r\nKEYS *[0-9]\r\n".encode())
        with connection.makefile() as replies:
            replies.readline()
            return int(replies.readline()[1:])

"""A relay that caps each connection's rate, as an object store does. It copies no byte itself."""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

PIECE = 1 << 20
# A sleep ends late, and a connection may make up so much of that.
SLACK = 0.005


def relay(source: socket.socket, sink: socket.socket, rate: float) -> None:
    out, into = os.pipe()
    fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, PIECE)
    due = 0.0
    with suppress(OSError):
        while left := os.splice(source.fileno(), into, PIECE):
            due = max(due, time.monotonic() - SLACK) + left / rate
            time.sleep(max(0, due - time.monotonic()))
            while left:
                left -= os.splice(out, sink.fileno(), left)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
    os.close(out)
    os.close(into)


def connect(client: socket.socket, port: int | None, rate: float) -> None:
    with client, socket.create_connection(("127.0.0.1", port or 80)) as server:
        for end in client, server:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        back = threading.Thread(target=relay, args=(server, client, rate), daemon=True)
        back.start()
        relay(client, server, rate)
        back.join()


@contextmanager
def capped(endpoint: str, rate: float) -> Iterator[str]:
    """The endpoint of a relay to `endpoint`, which carries `rate` bytes a second a connection."""

    def accept() -> None:
        with suppress(OSError):
            while True:
                arguments = listener.accept()[0], urlsplit(endpoint).port, rate
                threading.Thread(target=connect, args=arguments, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"

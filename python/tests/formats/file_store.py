"""A loopback store that serves a folder as an S3 bucket, with ranges, a delay and a log of reads.

It runs in a process of its own and sends with `sendfile`, so that it is not what a client waits
for. The shard benchmark uses it too.
"""

import http.client
import json
import os
import random
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape


class Read(NamedTuple):
    key: str
    start: int
    size: int


class FileStore:
    """Serves `root`. Each request waits between the two `latency` bounds, in seconds."""

    def __init__(self, root: Path, latency: tuple[float, float] = (0, 0)) -> None:
        self.root = root
        with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
            self.port: int = listener.getsockname()[1]
            self._process = subprocess.Popen(
                [sys.executable, __file__, *map(str, (listener.fileno(), root, *latency))],
                pass_fds=[listener.fileno()],
                stdin=subprocess.PIPE,
            )
        self.endpoint = f"http://127.0.0.1:{self.port}"

    def __enter__(self) -> "FileStore":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()

    def url(self, path: Path) -> str:
        return f"s3://bucket/{path.relative_to(self.root)}"

    def http_path(self, path: Path) -> str:
        return f"/bucket/{path.relative_to(self.root)}"

    def take_reads(self) -> list[Read]:
        """The reads of objects since the last call, with the bytes that each asked for."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request("POST", "/")
        reads = json.load(connection.getresponse())
        connection.close()
        return [Read(*read) for read in reads]


def _etag(path: Path) -> str:
    status = path.stat()
    return f'"{status.st_mtime_ns:x}-{status.st_size:x}"'


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    root: Path
    latency: tuple[float, float]
    reads: list[Read]

    def handle(self) -> None:
        # A client hangs up on the loser of a hedge.
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        pass

    def do_POST(self) -> None:
        taken = self.reads[:]
        del self.reads[: len(taken)]
        self._reply(200, json.dumps(taken))

    def do_GET(self) -> None:
        time.sleep(random.uniform(*self.latency))
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        if "list-type" in query:
            self._list(query)
        else:
            self._send(unquote(url.path).removeprefix("/bucket/"))

    do_HEAD = do_GET

    def _head(self, status: int, length: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(length), **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def _reply(self, status: int, text: str = "") -> None:
        self._head(status, len(text.encode()), {})
        self.wfile.write(text.encode())

    def _list(self, query: dict[str, str]) -> None:
        prefix = query.get("prefix", "")
        paths = (self.root / prefix.rpartition("/")[0]).rglob("*")
        files = {str(path.relative_to(self.root)): path for path in paths if path.is_file()}
        entries = "".join(
            f"<Contents><Key>{escape(key)}</Key><Size>{path.stat().st_size}</Size>"
            f"<ETag>{_etag(path)}</ETag><LastModified>2026-01-01T00:00:00Z</LastModified>"
            "</Contents>"
            for key, path in sorted(files.items())
            if key.startswith(prefix) and key > query.get("start-after", "")
        )
        self._reply(200, f"<ListBucketResult>{entries}</ListBucketResult>")

    def _send(self, key: str) -> None:
        path = self.root / key
        if not os.path.isfile(path):
            self.reads.append(Read(key, 0, 0))
            return self._reply(404)
        size, etag = path.stat().st_size, _etag(path)
        if self.headers.get("If-Match", etag) != etag:
            return self._reply(412)
        headers = {"ETag": etag, "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        status, start, stop = 200, 0, size
        if wanted := self.headers.get("Range"):
            first, _, last = wanted.removeprefix("bytes=").partition("-")
            start = int(first) if first else max(0, size - int(last))
            stop = min(size, int(last) + 1) if first and last else size
            if start >= size:
                return self._reply(416)
            status, headers["Content-Range"] = 206, f"bytes {start}-{stop - 1}/{size}"
        if self.command == "GET":
            self.reads.append(Read(key, start, stop - start))
        self._head(status, stop - start, headers)
        if self.command == "GET" and stop > start:
            with path.open("rb") as file:
                self.connection.sendfile(file, start, stop - start)


def _serve(descriptor: str, root: str, least: str, most: str) -> None:
    _Handler.root, _Handler.latency, _Handler.reads = Path(root), (float(least), float(most)), []
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = socket.socket(fileno=int(descriptor))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    # Standard input closes when whoever started this ends, even by a kill.
    sys.stdin.read()


if __name__ == "__main__":
    _serve(*sys.argv[1:])

"""A loopback S3 store with faults, in a process of its own.

Objects under `files/` are computed, and the rest are the files of a folder.
"""

import asyncio
import http.client
import json
import mmap
import random
import resource
import socket
import subprocess
import sys
import time
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote

import uvloop
from samples import SHARDS, key, payload

WORKLOADS = ("healthy", "tail", "sick", "brownout")
LATENCY = (0.03, 0.05)
TAIL_SHARE, TAIL = 0.01, (1, 2)
SICK_SHARE, SICK_SECONDS = 0.002, 5
BROWNOUT_FROM, BROWNOUT_FACTOR = 15, 20
_PAGE = 1000


class Bucket:
    """Answers at once until it is told of a workload."""

    def __init__(self, folder: Path, count: int, size: int) -> None:
        with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
            self.port: int = listener.getsockname()[1]
            self._process = subprocess.Popen(
                [sys.executable, __file__, *map(str, (listener.fileno(), folder, count, size))],
                pass_fds=[listener.fileno()],
                stdin=subprocess.PIPE,
            )
        self.endpoint = f"http://127.0.0.1:{self.port}"

    def __enter__(self) -> "Bucket":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()

    def begin(self, workload: str | None, seed: int = 0) -> dict[str, int]:
        """Starts a workload, and returns the requests and bytes of the one before."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.putrequest("POST", f"/?workload={workload or ''}&seed={seed}")
        connection.endheaders()
        counts = json.load(connection.getresponse())
        connection.close()
        return dict(counts)


class Faults:
    """Chance depends on the seed, the request and how often it came, so loaders meet the same."""

    def __init__(self, workload: str = "", seed: int = 0) -> None:
        self.workload, self.seed, self.began = workload, seed, time.monotonic()
        self.asked: Counter[str] = Counter()
        self.sent = 0

    def delay(self, name: str, start: int) -> float:
        self.asked[request := f"{name} {start}"] += 1
        if not self.workload:
            return 0
        if self.workload == "sick" and name in _sick(self.seed):
            return SICK_SECONDS
        draw = random.Random(f"{self.seed} {request} {self.asked[request]}")
        if self.workload == "tail" and draw.random() < TAIL_SHARE:
            return draw.uniform(*TAIL)
        slow = self.workload == "brownout" and time.monotonic() > self.began + BROWNOUT_FROM
        return draw.uniform(*LATENCY) * (BROWNOUT_FACTOR if slow else 1)


@cache
def _sick(seed: int) -> set[str]:
    """Some files, and the same one shard in each format."""
    draw = random.Random(seed)
    files = draw.sample(range(_count), max(1, round(_count * SICK_SHARE)))
    shard, names = draw.randrange(SHARDS), {f"files/{key(index)}" for index in files}
    for format in ("tar", "mds", "litdata"):
        paths = [path for path in (_folder / format).glob("*") if path.suffix != ".json"]
        paths.sort(key=lambda path: (len(path.name), path.name))
        names.update(f"{format}/{path.name}" for path in paths[shard : shard + 1])
    return names


@cache
def _mapped(name: str) -> memoryview:
    with (_folder / name).open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _content(name: str) -> memoryview | None:
    folder, _, leaf = name.partition("/")
    if folder == "files":
        known = leaf.isdigit() and int(leaf) < _count
        return memoryview(payload(int(leaf), _size)) if known else None
    return _mapped(name) if (_folder / name).is_file() else None


def _listing(query: dict[str, str]) -> bytes:
    folder = query.get("prefix", "").partition("/")[0]
    if folder == "files":
        entries = [(key(index), _size) for index in range(_count)]
    else:
        entries = sorted((path.name, path.stat().st_size) for path in (_folder / folder).glob("*"))
    start = int(query.get("continuation-token", 0))
    text = "".join(
        f'<Contents><Key>{folder}/{name}</Key><Size>{size}</Size><ETag>"1"</ETag>'
        "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
        for name, size in entries[start : start + _PAGE]
    )
    if start + _PAGE < len(entries):
        text += f"<NextContinuationToken>{start + _PAGE}</NextContinuationToken>"
        text += "<IsTruncated>true</IsTruncated>"
    return f"<ListBucketResult>{text}</ListBucketResult>".encode()


class _Connection(asyncio.Protocol):
    faults = Faults()

    def connection_made(self, transport: Any) -> None:
        self.transport, self.heard = transport, b""

    def data_received(self, data: bytes) -> None:
        *heads, self.heard = (self.heard + data).split(b"\r\n\r\n")
        for head in heads:
            self.hear(head.decode())

    def hear(self, head: str) -> None:
        method, target, _ = head.split(" ", 2)
        path, _, query = target.partition("?")
        faults = self.faults
        if method == "POST":
            asked = dict(parse_qsl(query))
            _Connection.faults = Faults(asked.get("workload", ""), int(asked["seed"]))
            counts = {"requests": faults.asked.total(), "bytes": faults.sent}
            return self.reply(200, json.dumps(counts).encode())
        if "list-type" in query:
            return self.reply(200, _listing(dict(parse_qsl(query))))
        name = unquote(path).removeprefix("/bucket/")
        wanted = head.lower().partition("\r\nrange: bytes=")[2].partition("\r")[0]
        delay = faults.delay(name, int(wanted.partition("-")[0] or 0))
        asyncio.get_running_loop().call_later(delay, self.answer, method, name, wanted)

    def answer(self, method: str, name: str, wanted: str) -> None:
        if self.transport.is_closing():
            return
        if (whole := _content(name)) is None:
            return self.reply(404, b"")
        first, _, last = wanted.partition("-")
        start, size = int(first or 0), len(whole)
        body = whole[start : int(last) + 1 if last else size]
        span = f"Content-Range: bytes {start}-{start + len(body) - 1}/{size}\r\n" if wanted else ""
        self.faults.sent += len(body) * (method == "GET")
        self.reply(206 if wanted else 200, body, span, method == "GET")

    def reply(
        self, status: int, body: bytes | memoryview, more: str = "", send: bool = True
    ) -> None:
        head = (
            f'HTTP/1.1 {status} Status\r\nContent-Length: {len(body)}\r\nETag: "1"\r\n'
            f"Last-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n{more}\r\n"
        )
        self.transport.writelines([head.encode(), body] if send else [head.encode()])


async def _serve(descriptor: int) -> None:
    listener = socket.socket(fileno=descriptor)
    await asyncio.get_running_loop().create_server(_Connection, sock=listener, backlog=4096)
    # Standard input closes when whoever started this ends, even by a kill.
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    _folder, _count, _size = Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
    _most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(_most, 1 << 16), _most))
    uvloop.run(_serve(int(sys.argv[1])))
